# For the generated scenes. It downloads nothing.
data:
  size: 64
  validation_fraction: 0.1
model:
  backbone: resnet10t
  pretrained: false
  aspp_growth: 16
  attention_pool: 4
loss:
  iou_weight: 1
train:
  epochs: 6
  batch_size: 16
  lr: 2.0e-3
  schedule: cosine
  warmup: 0.05
tasks:
  rgb_nir:
    data:
      size: 96
    rgb_nir:
      channels: 8
      stages: 4
      reach: 0.05
      smoothness_weight: 8
    train:
      epochs: 2
      batch_size: 4
