"""What a training's folder holds. Apart from the rest, so that naming these needs no torch."""

CHECKPOINT_FORMAT = 1

CHECKPOINT = "checkpoint.safetensors"
ACCUMULATION = "accumulation.json"
MODEL = "result/model"
PICTURE = "result/predictions.png"
SUMMARY = "result/summary.json"
RESULTS = "result"
