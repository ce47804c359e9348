# Feng et al.'s method (cRSB_IB on the logits, scored by Eq. 7), on a schedule that needs no tuning and takes seconds.
view: logits
flow:
  architecture: glow
  blocks: 8
  layers: 2
  width: 64
  base: crsb
  loss: ib
  beta: 1
  sigma: 0.5
training:
  learning_rate: 0.003
  batch_size: 512
  epochs: 150
  steps: 1500
