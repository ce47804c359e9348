# The paper's settings for YOLOv7 on the robot, from Table 4 of its supplement.
extends: paper-voc
flow:
  blocks: 2
  mean_distance: 0.1
  beta: 10
  sigma: 0.01
training:
  optimizer: adamax
  learning_rate: 0.00001
  batch_size: 128
  epochs: 200
variants:
  mog_ib: { flow: { beta: 1 }, training: { learning_rate: 0.0001 } }
  gaussian: { training: { learning_rate: 0.0001 } }
