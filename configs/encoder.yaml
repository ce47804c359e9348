extends: default
terms:
  encoder: { flow: 1, gaussian: 1, contrast: 1, neighbour: 1, direction: 1 }
encoder:
  name: facebook/dinov2-small
  revision: ed25f3a31f01632728cabb09d1542f84ab7b0056
  crop_size: 98
