"""Trainings on one core each, without Ray, that see training and validation images only."""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import torch

from cmi.config import Config
from cmi.config.data import DataConfig, Role
from cmi.data.discover import discover
from cmi.data.layout import RGBD
from cmi.data.problems import refuse_if_fatal
from cmi.data.shards import Example, ShardReader
from cmi.data.survey import survey
from cmi.machine import usable_cores
from cmi.recipes import with_settings
from cmi.tables import Table
from cmi.training.loop import Training
from cmi.training.tasks import first_checkpoint, task_of
from cmi.training.team import Team
from cmi.training.tuning import prepare_process


class WrongDepth(ShardReader):
    """Each photo with another's depth map."""

    def __getitem__(self, index: int) -> Example:
        other = super().__getitem__((index + len(self) // 2) % len(self))
        return super().__getitem__(index)._replace(second=other.second)


@contextmanager
def sharded(data: str, config: DataConfig, roles: tuple[Role, ...] = RGBD) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        layout = discover(Path(data), splits=("train", "validation"), roles_needed=roles)
        refuse_if_fatal(survey(layout, config, Path(folder)).problems)
        yield Path(folder)


def train(config: Config, shards: Path) -> dict[str, float]:
    """Validates the last step only, so that no choice of epoch flatters it."""
    device = torch.device("cpu")
    prepare_process(device, 1)
    with tempfile.TemporaryDirectory() as folder:
        first_checkpoint(config).save(Path(folder, "checkpoint"))
        task = task_of(config)(config, shards)
        task.validation = []
        training = Training(task, Path(folder, "checkpoint"), device)
        started = time.thread_time()
        training.run()
        found = {"seconds": time.thread_time() - started, "steps": training.steps}
    found["seconds_a_step"] = config.train.batch_size / training.progress.history[-1][1]["images_per_second"]
    training.model.load_state_dict(training.best_weights)
    task, model = task_of(config)(config, shards), training.model.eval()
    found |= task.validate(model, Team())
    task.validation = WrongDepth(shards, "validation")
    return found | {"wrong_depth": task.validate(model, Team())["val/s_measure"]}


def compare(
    rows: Mapping[str, Config], shards: Path, seeds: Sequence[int], columns: Mapping[str, str]
) -> str:
    """A table of each column's mean and deviation over the seeds."""
    lines = []
    with ProcessPoolExecutor(usable_cores(), get_context("spawn")) as pool:
        pending = {
            row: [pool.submit(train, with_settings(config, {"seed": seed}), shards) for seed in seeds]
            for row, config in rows.items()
        }
        for row, runs in pending.items():
            lines.append([row, *(_spread([run.result()[column] for run in runs]) for column in columns)])
            print(*lines[-1], sep=" | ", file=sys.stderr, flush=True)
    return Table(["", *columns.values()], lines).markdown()


def _spread(values: list[float]) -> str:
    mean = statistics.fmean(values)
    return f"{mean:.0f}" if mean > 10 else f"{mean:.4f} ± {statistics.stdev(values):.4f}"
