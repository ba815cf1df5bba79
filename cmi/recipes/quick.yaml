# `best` in minutes on two CPU cores, for a thousand images.
extends: best
data:
  size: 168
  validation_fraction: 0.1
train:
  epochs: 3
  batch_size: 8
tasks:
  rgb_nir:
    data:
      size: 192
    rgb_nir:
      channels: 8
      stages: 4
    train:
      epochs: 4
      batch_size: 4
      lr: 2.0e-3
