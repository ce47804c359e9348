# `default`, plus a frozen DINOv2 on each box's crop.
extends: default
terms:
  encoder: { neighbour: 4, direction: 4, contrast: 2 }
encoder:
  name: facebook/dinov2-small
  revision: ed25f3a31f01632728cabb09d1542f84ab7b0056
  crop_size: 98
