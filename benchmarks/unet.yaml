# For benchmarks/unet.py, in about the CPU time of `quick`. Only the backbone of `model` is read.
data:
  size: 160
model:
  backbone: convnext_tiny.fb_in22k_ft_in1k
loss:
  iou_weight: 1
  boundary_weight: 5
train:
  epochs: 3
  batch_size: 8
  lr: 1.0e-3
  encoder_lr_scale: 0.1
  schedule: cosine
  warmup: 0.05
