# The most accurate for its time. docs/recipes.md has what each setting gains.
data:
  size: 336
model:
  backbone: vit_small_patch14_dinov2.lvd142m
  frozen: 0.5
  depth_backbone: convnext_atto.d2_in1k
  aspp_growth: 16
  attention_pool: 8
loss:
  iou_weight: 1
  boundary_weight: 5
train:
  epochs: 30
  batch_size: 16
  lr: 2.0e-3
  encoder_lr_scale: 0.02
  schedule: cosine
  warmup: 0.05
scribble:
  coherence_weight: 1
tasks:
  rgb_nir:
    data:
      size: 582
    rgb_nir:
      channels: 16
      stages: 5
      reach: 0.05
      smoothness_weight: 8
    train:
      epochs: 4
      lr: 1.0e-3
