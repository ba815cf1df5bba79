"""Trains recipes and the U-Net over seeds, without Ray, and scores them on a dataset's test sets.

python -m benchmarks.accuracy DATA quick unet best:train.epochs=10,seed=5 --seeds 3

With --validation it reads no test image, which is the way to choose settings.
"""

import argparse
import math
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.speed.training import UNET, create_task
from cmi import evaluation
from cmi.config import Config
from cmi.data.discover import discover
from cmi.data.names import Split
from cmi.data.problems import refuse_if_fatal
from cmi.data.shards import ShardReader
from cmi.data.survey import survey
from cmi.machine import usable_cores
from cmi.recipes import load_config, with_settings
from cmi.tables import Table
from cmi.training.checkpoint import Checkpoint
from cmi.training.loop import Training
from cmi.training.tasks import first_checkpoint
from cmi.training.tuning import prepare_process

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DARK_GAIN, DARK_NOISE = 0.08, 12 / 255


@cache
def write_shards(data: Path, directory: Path, config_json: str, split: Split) -> Path:
    shards = Path(tempfile.mkdtemp(dir=directory))
    layout = discover(data, splits=("train", "validation", split))
    refuse_if_fatal(survey(layout, Config.model_validate_json(config_json).data, shards).problems)
    return shards


def train_model(recipe: str, config: Config, shards: Path) -> tuple[nn.Module, float]:
    """The best epoch's model, and the seconds that the loop took, validation included."""
    if recipe == UNET:
        from benchmarks.unet import UNet

        torch.manual_seed(config.seed)
        initial = Checkpoint(UNet(config.model.backbone, config.model.pretrained).state_dict())
    else:
        initial = first_checkpoint(config)
    checkpoint, started = shards.parent / "checkpoint", time.perf_counter()
    initial.save(checkpoint)
    task, loader_count = create_task(recipe, config, shards), 4 * (DEVICE.type == "cuda")
    training = Training(
        task, checkpoint, DEVICE, loaders=loader_count, compile_cache=shards.parent / "kernels"
    )
    training.run()
    training.model.load_state_dict(training.best_weights)
    return training.model.eval(), time.perf_counter() - started


def darken_input(model: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    rgb, *others = inputs
    return (DARK_GAIN * rgb + DARK_NOISE * torch.randn_like(rgb)).clamp(0, 1), *others


def score_model(model: nn.Module, reader: ShardReader, dark_set: str) -> dict[str, float]:
    set_names = reader.column("set")

    def score_sets(batches: list[range], **options: bool) -> dict[str, dict[str, float]]:
        by_set = defaultdict(list)
        for image in evaluation.score_batches(model, reader, batches, **options):
            by_set[set_names[image.index]].append(image)
        return {name: evaluation.combine(images)[0] for name, images in by_set.items()}

    def average(scores: dict[str, dict[str, float]], metric: str) -> float:
        return statistics.fmean(own[metric] for own in scores.values())

    batches = evaluation.batches(len(reader))
    scores = score_sets(batches, boundary_iou=True)
    row = {name: own["s_measure"] for name, own in scores.items()}
    row |= {"Mean S": average(scores, "s_measure"), "Boundary IoU": average(scores, "boundary_iou")}
    row["Mean S, no depth"] = average(score_sets(batches, drop_depth=True), "s_measure")
    dark_set = dark_set if dark_set in scores else set_names[0]
    torch.manual_seed(0)
    with model.register_forward_pre_hook(darken_input):
        dark = score_sets([batch for batch in batches if any(set_names[i] == dark_set for i in batch)])
    return row | {f"{dark_set}, dark": dark[dark_set]["s_measure"]}


def format_spread(values: list[float]) -> str:
    mean, deviation = statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else math.nan
    return f"{mean:.0f}" if mean > 1 else f"{mean:.4f} ± {deviation:.4f}".removesuffix(" ± nan")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("variants", nargs="+", metavar="RECIPE[:KEY=VALUE,...]")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--dark-set", default="NLPR", help="The set that is also scored with darkened RGB.")
    options = parser.parse_args()
    split: Split = "validation" if options.validation else "test"
    prepare_process(DEVICE, usable_cores())
    lines = []
    with tempfile.TemporaryDirectory() as directory:
        for variant in options.variants:
            name, _, settings = variant.partition(":")
            recipe = UNET if name == "unet" else name
            base = load_config(recipe, filter(None, settings.split(",")))
            shards = write_shards(
                options.data, Path(directory), base.model_dump_json(include={"data"}), split
            )
            rows = []
            for seed in range(base.seed, base.seed + options.seeds):
                model, seconds = train_model(recipe, with_settings(base, {"seed": seed}), shards)
                rows.append(
                    score_model(model, ShardReader(shards, split), options.dark_set) | {"Seconds": seconds}
                )
                print(
                    variant, seed, {key: round(value, 4) for key, value in rows[-1].items()}, file=sys.stderr
                )
            lines.append([variant, *(format_spread([row[column] for row in rows]) for column in rows[0])])
    print(Table(["", *rows[0]], lines).markdown())


if __name__ == "__main__":
    main()
