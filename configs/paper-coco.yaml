# The paper's settings for MS-COCO-OS, from Table 3 of its supplement.
extends: paper-voc
flow:
  blocks: 8
  width: 128
  epsilon: 0.01
  sigma: 0.1
training:
  optimizer: adamax
  batch_size: 512
  epochs: 200
variants:
  gaussian: { training: &large { batch_size: 1024 } }
  mog: { training: *large }
  rsb: { training: *large }
  mog_cls: { training: *large }
  mog_ib: { training: *large, flow: { sigma: 0.5 } }
  crsb_cls: { training: *large, flow: { epsilon: 0.05 } }
