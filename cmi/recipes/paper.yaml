# The paper's network and schedule. These are also the defaults of every setting.
data:
  size: 352
model:
  backbone: resnet50.tv_in1k
  channels: 32
  latent_dim: 6
loss:
  mi_weight: 0.1
train:
  epochs: 100
  batch_size: 5
  lr: 5.0e-5
  schedule: step
tasks:
  rgb_nir: # Zhi et al., CVPR 2018
    data:
      size: 582
    train:
      epochs: 48
      batch_size: 16
      weight_decay: 1.0e-5
      schedule: thirds
