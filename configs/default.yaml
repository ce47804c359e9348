# The best that needs no second network. docs/method.md explains the terms, and docs/accuracy.md what each adds.
terms:
  logits: { gaussian: 1.5 }
  backbone: { flow: 1, contrast: 1, direction: 1 }
  mid: { flow: 1, neighbour: 3 }
learn: [backbone, mid]
subspace: 32
flow:
  blocks: 4
  layers: 2
  width: 64
  acceptance_layers: 2
  acceptance_width: 64
  z_error: 0.03
  beta: 1
  sigma: 0.2
training:
  batch_size: 256
  epochs: 25
  steps: 300
