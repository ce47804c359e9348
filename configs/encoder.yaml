# `default`, plus a frozen DINOv2 on each box's crop.
extends: default
terms:
  encoder: { flow: 8, neighbour: 8, contrast: 4 }
encoder:
  name: facebook/dinov2-small
  revision: ed25f3a31f01632728cabb09d1542f84ab7b0056
  crop_size: 98
