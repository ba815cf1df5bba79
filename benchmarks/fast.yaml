# The paper's two ResNet-50s at 352 px, with the shortcuts that benchmarks/recipes.py finds harmless.
extends: paper
model:
  attention_pool: 8
  # Each ResNet's stem and first stage.
  frozen: 0.21
  depth_frozen: 0.21
