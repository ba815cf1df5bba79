"""Compares the forms of the MI term with no term at all, over seeds, on validation images only.

python -m benchmarks.mi_forms DATA [KEY=VALUE ...]
"""

import sys
from pathlib import Path
from typing import get_args

from benchmarks.trials import compare, sharded
from cmi.config.training import LossConfig
from cmi.recipes import load_config, with_settings

SEEDS = (0, 1, 2)
RECIPE = str(Path(__file__).with_name("small.yaml"))
COLUMNS = {
    "val/s_measure": "S",
    "val/mae": "MAE",
    "embedding/cosine": "cosine",
    "embedding/spread_rgb": "spread, RGB",
    "embedding/spread_depth": "spread, depth",
    "embedding/mutual_information": "MI (nats)",
}


def main(data: str, *settings: str) -> None:
    base = load_config(RECIPE, settings)
    forms = get_args(LossConfig.model_fields["mi_form"].annotation)
    rows = {"λ = 0": {"loss.mi_weight": 0, "loss.mi_form": "cosine"}} | {
        form: {"loss.mi_form": form} for form in forms
    }
    with sharded(data, base.data) as shards:
        configs = {row: with_settings(base, changes) for row, changes in rows.items()}
        print(compare(configs, shards, SEEDS, COLUMNS))


if __name__ == "__main__":
    main(*sys.argv[1:])
