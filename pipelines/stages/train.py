"""Trains on shards, in one MLflow run however often it is interrupted."""

import json
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError, safe_open

from cmi import model_folder
from cmi.config import Config
from cmi.data.names import Split
from cmi.data.shards import ShardReader
from cmi.errors import UserError
from cmi.files import digest, local_copy, read_json, write_json
from cmi.remote import AnyPath
from cmi.training import files
from cmi.training.events import Report
from pipelines.display import describe_labels
from pipelines.fingerprint import compute_fingerprint
from pipelines.logs import LOGS
from pipelines.provenance import code_version
from pipelines.relay import relaying
from pipelines.store import CacheKey
from pipelines.tracking import Run, Tracker

LABELS_TAG = "cmi.labels"
INITIAL_MODEL_TAG = "cmi.initial_model"
IDENTITY = "training.json"
TRAINING_MODULES = ("cmi.training.folder", "cmi.training.tasks")
# These say how steps are executed and recorded. The data digest covers the effect of data.duplicates.
_SETTINGS_OUTSIDE_THE_KEY = (
    *(("train", name) for name in ("log_every", "checkpoint_minutes", "compile", "cuda_graph")),
    ("data", "duplicates"),
)

Launch = Callable[[AnyPath, Report], None]
"""Runs the loop on a training's folder."""


class Stopped(Exception):
    """A referee ended the training early."""


@dataclass(frozen=True)
class InitialModel:
    """The model whose weights a training starts from."""

    directory: AnyPath
    reference: str | None
    """The user's name for it, for MLflow. None for a teacher that started from no model of the user's."""


@dataclass(frozen=True)
class Trained:
    model: AnyPath
    shards: AnyPath
    run: Run
    best_step: int
    best: dict[str, float]
    """The point that was logged at the best step."""
    cached: bool
    labels: dict[str, dict[str, int]]
    """For training and for validation, how many samples have each kind of label."""


def create_training_key(
    config: Config, shards: AnyPath, start: InitialModel | None = None, **other_inputs: Any
) -> CacheKey:
    """All that decides what a training learns."""
    training, validation = ShardReader(shards, "train"), ShardReader(shards, "validation")
    if not training:
        raise UserError(
            "No image is left to train on. Add images, lower data.validation_fraction, "
            "or set data.duplicates=keep if they were left out as duplicates."
        )
    settings = config.of_the_model()
    for section, name in _SETTINGS_OUTSIDE_THE_KEY:
        settings[section].pop(name, None)
    inputs = other_inputs | {
        "formats": [files.CHECKPOINT_FORMAT, model_folder.FORMAT],
        "data": digest([training.digest(), validation.digest()]),
        "config": settings,
    }
    inputs |= {"start": model_folder.model_digest(start.directory)} if start else {}
    released_settings = [
        settings
        | {
            "data": settings["data"] | {"duplicates": duplicates},
            "train": settings["train"] | {"compile": mode},
        }
        for duplicates in ("drop", "keep")
        for mode in ("auto", True, False)
    ]
    # The data digest names the source files. The checksums cover the code that decoded them.
    code = [
        compute_fingerprint(TRAINING_MODULES),
        training.compute_content_digest(),
        validation.compute_content_digest(),
    ]
    released_inputs = [inputs | {"config": released} for released in released_settings]
    return CacheKey(inputs, digest(code), released_inputs, _read_checkpoint_step)


def _read_checkpoint_step(directory: AnyPath) -> int:
    """Zero if there is no readable checkpoint."""
    try:
        with local_copy(directory / files.CHECKPOINT) as path, safe_open(path, "numpy") as checkpoint:
            return json.loads(checkpoint.metadata()["progress"])["step"]
    except (FileNotFoundError, SafetensorError):
        return 0


def train(
    config: Config,
    shards: AnyPath,
    experiment: str,
    tracker: Tracker,
    launch: Launch,
    trial_tags: Mapping[str, str] | None = None,
    start: InitialModel | None = None,
) -> Trained:
    """A trial's tags make it a training of its own, apart from others with the same settings."""
    key = create_training_key(config, shards, start, **({"trial": trial_tags} if trial_tags else {}))

    splits: tuple[Split, ...] = () if config.task == "rgb_nir" else ("train", "validation")
    labels = {str(split): ShardReader(shards, split).labels for split in splits}

    def open_run(folder: AnyPath) -> Run:
        identity = read_json(folder / IDENTITY)
        return tracker.run(experiment, identity["id"], config, identity["tags"])

    def work(folder: AnyPath) -> None:
        tags = {"cmi.data_digest": key.inputs["data"], LABELS_TAG: describe_labels(labels)}
        tags |= {INITIAL_MODEL_TAG: start.reference} if start and start.reference else {}
        _begin(folder, config, tags | dict(trial_tags or {}), start.directory if start else None)
        run = open_run(folder)
        try:
            with run.active(), relaying(run) as report:
                launch(folder, report)
        finally:
            run.upload_logs(folder / LOGS)
        if not (folder / files.SUMMARY).exists():
            (folder / files.CHECKPOINT).unlink()
            raise Stopped

    record = tracker.store.stage("train", key, work, outputs=files.RESULTS)
    if trial_tags:
        # A trial that has ended is never resumed, and a search has many.
        (record.folder / files.CHECKPOINT).unlink(missing_ok=True)
    summary = read_json(record.folder / files.SUMMARY)
    best_step, history = summary["best_step"], dict(summary["history"])
    with tracker.store.lock(f"log-{record.folder.name}"):
        run = open_run(record.folder)
        # Also for a cached training, whose run this server may have missed in part or in whole.
        if not run.finished:
            run.log_points(history.items())
            scores = {f"best/{name}": value for name, value in history[best_step].items() if "val/" in name}
            run.log_results(scores | {"best/step": best_step}, best_step)
            with local_copy(record.folder / files.PICTURE) as picture:
                run.client.log_artifact(run.id, picture)
            run.client.set_terminated(run.id)
    return Trained(
        record.folder / files.MODEL, shards, run, best_step, history[best_step], record.cached, labels
    )


def _begin(folder: AnyPath, config: Config, tags: dict[str, str], start: AnyPath | None) -> None:
    """Give a new training its identity and its initial weights."""
    if not (folder / files.CHECKPOINT).exists():
        # torch takes seconds to import, which a cached run is spared.
        from cmi.training.tasks import first_checkpoint

        write_json(folder / IDENTITY, {"id": uuid.uuid4().hex, "tags": tags | code_version()})
        first_checkpoint(config, start).save(folder / files.CHECKPOINT)
