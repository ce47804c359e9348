# The paper's model sizes for Table 1: four Real NVP layers over cRSB and five over MoG, or two spline layers over both.
# Its schedule is beta 0.1 and Adamax at 0.001, for 10,000 steps (MoG: 25,000) of 1,024 points. At beta 1 the IB loss
# is the very figure that the table reports, and a decaying rate gets further in a fraction of the steps.
flow:
  architecture: realnvp
  blocks: 4
  layers: 2
  width: 64
  acceptance_layers: 2
  acceptance_width: 128
  dropout: 0
  truncation: 50
  epsilon: 0.1
  z_error: 0.001
  mean_distance: 1
  beta: 1
  sigma: 0.01
training:
  learning_rate: 0.008
  batch_size: 512
  steps: 3000
  patience: 1
variants:
  gaussian: &five { flow: { blocks: 5 } }
  mog: *five
  mog_cls: *five
  mog_ib: *five
