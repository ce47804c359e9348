terms:
  logits: { flow: 1, gaussian: 1, contrast: 1 }
  backbone: { flow: 1, gaussian: 1, contrast: 1, neighbour: 1, direction: 1 }
  mid: { flow: 1, gaussian: 1, contrast: 1, neighbour: 1, direction: 1 }
learn: [backbone, mid]
flow:
  blocks: 4
  layers: 2
  width: 64
  acceptance_layers: 2
  acceptance_width: 64
  z_error: 0.01
  beta: 1
  sigma: 0.2
training:
  batch_size: 256
  epochs: 40
  steps: 800
