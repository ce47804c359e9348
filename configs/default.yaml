# The best that needs no second network. docs/method.md explains the terms, and docs/accuracy.md what each adds.
terms:
  logits: { rivals: 1.5, margin: 1.5, likelihood: 0.3 }
  support: { level: 2 }
  backbone: { direction: 2 }
  mid: { neighbour: 0.5, direction: 0.5 }
  joint: { stand_in: 1.7 }
few_classes: { logits: 0.1, mid: 5, joint: 0.3 }
credit: 1
relief: 1.7
fallback:
  logits: { certainty: 1 }
rank: 64
flow:
  blocks: 1
  layers: 2
  width: 64
  acceptance_layers: 2
  acceptance_width: 64
  z_error: 0.03
  beta: 1
  sigma: 0.5
training:
  batch_size: 256
  epochs: 15
  steps: 120
