# Small enough that dozens of trainings fit two cores, with many images to validate on.
extends: demo
data:
  size: 96
  validation_fraction: 0.3
model:
  backbone: convnext_atto.d2_in1k
  pretrained: true
loss:
  iou_weight: 0
train:
  epochs: 3
  encoder_lr_scale: 0.15
