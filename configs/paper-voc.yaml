# The paper's settings for Pascal-VOC-OS, from its supplement.
extends: paper
flow:
  blocks: 16
  layers: 4
  width: 64
  acceptance_layers: 3
  acceptance_width: 128
  dropout: 0.1
  truncation: 100
  epsilon: 0.05
  mean_distance: 10
  learn_mixture: false
  beta: 30
  sigma: 0.5
training:
  optimizer: adam
  learning_rate: 0.0001
  schedule: constant
  batch_size: 1024
  epochs: 400
  steps: 1000000
  patience: 1
variants:
  mog_ib: { flow: { beta: 50 } }
  crsb_cls: { training: { epochs: 200 } }
  rsb: { flow: { epsilon: 0.01 }, training: { epochs: 200 } }
