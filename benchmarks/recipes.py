"""What each of `best`'s settings gains on validation images, at a small size.

python -m benchmarks.recipes DATA [steps] [time] [shortcuts]
"""

import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.trials import compare, sharded, train
from cmi.config import Config
from cmi.recipes import flatten, load_config, with_settings

FAST = str(Path(__file__).with_name("fast.yaml"))
SEEDS = (0, 1)
SCALED_DOWN = ["data.size=112", "data.validation_fraction=0.3", "train.epochs=2"]
SECONDS = 90
COLUMNS = {
    "val/s_measure": "S",
    "wrong_depth": "S with wrong depth",
    "steps": "steps",
    "seconds": "CPU seconds",
}
# From `paper` to `best`. Each row adds to the last.
KEPT = {
    "+ pooled keys, narrower DenseASPP": ["model.attention_pool", "model.aspp_growth"],
    "+ ConvNeXt-Atto for depth": ["model.depth_backbone"],
    "+ DINOv2 ViT-S for the photo": ["model.backbone"],
    "+ its first half frozen": ["model.frozen"],
    "+ warm-up, cosine decay, a faster decoder, batch 16": [
        f"train.{key}" for key in ("warmup", "schedule", "lr", "encoder_lr_scale", "batch_size")
    ],
    "+ boundary-weighted BCE and IoU: best": ["loss.iou_weight", "loss.boundary_weight"],
}
# Each on top of `best`.
TRIED = {
    "train.weight_decay": 0.05,
    "train.averaging": 0.1,
    "augment.depth_dropout": 0.2,
    "model.aspp_growth": 32,
}


def steps(shards: Path) -> dict[str, Config]:
    config, best = load_config("paper", SCALED_DOWN), load_config("best", SCALED_DOWN)
    rows, values = {"paper": config}, flatten(best.model_dump(mode="json"))
    for row, keys in KEPT.items():
        rows[row] = config = with_settings(config, {key: values[key] for key in keys})
    if config != best:
        sys.exit("KEPT no longer leads to `best`.")
    return rows | {
        f"best with {key}={value}": with_settings(best, {key: value}) for key, value in TRIED.items()
    }


def time(shards: Path) -> dict[str, Config]:
    """Each recipe's whole schedule, in as many steps as fit SECONDS."""
    rows = {}
    for name in ("paper", "best"):
        pace = train(load_config(name, [*SCALED_DOWN, "train.max_steps=20"]), shards)["seconds_a_step"]
        rows[name] = load_config(
            name, [*SCALED_DOWN, "train.epochs=99", f"train.max_steps={SECONDS // pace:.0f}"]
        )
    return rows


def shortcuts(shards: Path) -> dict[str, Config]:
    """`paper` with two shortcuts, to set beside the first row of `steps`."""
    return {"fast.yaml": load_config(FAST, SCALED_DOWN)}


TABLES: dict[str, Callable[[Path], dict[str, Config]]] = {
    "steps": steps,
    "time": time,
    "shortcuts": shortcuts,
}


def main(data: str, *tables: str) -> None:
    with sharded(data, load_config("paper", SCALED_DOWN).data) as shards:
        for table in tables or TABLES:
            print(compare(TABLES[table](shards), shards, SEEDS, COLUMNS), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
