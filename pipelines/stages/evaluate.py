"""Scores a model on one split of the shards, set by set."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal

from cmi.data.names import Split
from cmi.data.shards import ShardReader
from cmi.data.training_images import SEEN_SPLITS
from cmi.errors import UserError
from cmi.files import read_json, write_json
from cmi.metrics.results import SetResult
from cmi.model_folder import TRAINING_FINGERPRINTS, model_digest, read_description
from cmi.remote import AnyPath
from pipelines import display
from pipelines.cluster import Cluster
from pipelines.hardware import Placement, Request, place_inference
from pipelines.sharing import shared_model
from pipelines.stages.overlap import find_trained_images
from pipelines.store import Record, Store

if TYPE_CHECKING:
    from cmi.evaluation import Scored

_DETAILS = "sets.json"


def evaluate(
    model: AnyPath,
    shards: AnyPath,
    split: Split,
    store: Store,
    cluster: Cluster,
    request: Request,
    weighted_f: bool = False,
    drop_modality: Literal["depth"] | None = None,
) -> Record:
    """The result has `metrics` by set, and `embedding` over all the sets' images.

    For test sets, `sets` lists the images that overlap the model's training data or lack depth, and
    `metrics_without_overlap` scores the images that do not overlap.
    """
    reader, config = ShardReader(shards, split), read_description(model)
    if drop_modality and config.second != drop_modality:
        raise UserError(
            f"--drop-modality {drop_modality}: the model's inputs are {' and '.join(config.inputs)}. "
            "Omit the option."
        )
    options = {"weighted_f": weighted_f, "boundary_iou": True, "drop_depth": drop_modality == "depth"}
    options = {} if config.task == "rgb_nir" else options
    depth_sizes = reader.column("depth_size") if config.second == "depth" else []
    without_depth = {index for index, size in enumerate(depth_sizes) if not size}

    def work(folder: AnyPath) -> dict[str, Any]:
        from cmi.training.tasks import task_of

        scoring = task_of(config).scoring
        placement = place_inference(request, cluster.nodes, len(reader))
        scored = []
        with (
            shared_model(model, store, cluster) as shared,
            display.progress("evaluate", len(reader)) as update,
        ):
            share = partial(_score_share, shared, shards, split, options, placement)
            if placement.workers == 1 and not cluster.address:
                images = share(0)
            else:
                parts = cluster.map(lambda rank: list(share(rank)), range(placement.workers), placement)
                images = (image for part in parts for image in part)
            for image in images:
                scored.append(image)
                update(advance=1)

        names = list(zip(reader.column("set"), reader.column("name"), strict=True))
        by_set = defaultdict(list)
        for image in sorted(scored, key=lambda image: image.index):
            by_set[names[image.index][0] if split == "test" else split].append(image)

        def summarise(images: list["Scored"]) -> SetResult:
            return scoring.set_result([names[image.index] for image in images], images)

        sets = {name: summarise(images) for name, images in by_set.items()}
        write_json(folder / _DETAILS, {name: asdict(result) for name, result in sets.items()})
        result: dict[str, Any] = {
            "metrics": {name: result.scores for name, result in sets.items()},
            "embedding": scoring.combine(scored)[1],
        }
        if split != "test":
            return result
        overlap = find_trained_images(model, shards, split, store, SEEN_SPLITS)
        result |= {"sets": {}, "metrics_without_overlap": {}}
        for name, set_images in by_set.items():
            seen = [names[image.index][1] for image in set_images if image.index in (overlap or ())]
            result["sets"][name] = {
                "train_overlap_count": None if overlap is None else len(seen),
                "train_overlap": seen,
                "without_depth": [
                    names[image.index][1] for image in set_images if image.index in without_depth
                ],
            }
            if overlap is not None and (
                unseen := [image for image in set_images if image.index not in overlap]
            ):
                result["metrics_without_overlap"][name] = summarise(unseen).scores
        return result

    inputs: dict[str, Any] = {
        "model": model_digest(model),
        "data": [split, reader.compute_content_digest()],
    } | options
    fingerprints = model / TRAINING_FINGERPRINTS
    inputs["training_images"] = (
        fingerprints.exists() and hashlib.sha256(fingerprints.read_bytes()).hexdigest()
    )
    return store.stage("evaluate", inputs, work)


def details(record: Record) -> dict[str, SetResult]:
    sets = read_json(record.folder / _DETAILS)
    return {name: SetResult(**result) for name, result in sets.items()}


def _score_share(
    model: AnyPath, shards: AnyPath, split: Split, options: dict[str, bool], placement: Placement, rank: int
) -> Iterator["Scored"]:
    import torch

    from cmi.inference import load_network
    from cmi.training.tasks import task_of
    from cmi.training.tuning import prepare_process

    prepare_process(torch.device(placement.device), placement.threads)
    network = load_network(model, placement.device)
    task = task_of(read_description(model))
    reader = task.reader(shards, split)
    index_batches = _plan_batches(reader.column("set"))[rank :: placement.workers]
    return task.scoring.score_batches(network, reader, index_batches, **options)


def _plan_batches(set_names: list[str]) -> list[range]:
    """No batch spans two sets, so that rounding in one set's scores does not depend on the other sets."""
    from cmi.evaluation import batches

    planned: list[range] = []
    for _, rows in groupby(set_names):
        offset = planned[-1].stop if planned else 0
        planned += [range(offset + batch.start, offset + batch.stop) for batch in batches(len(list(rows)))]
    return planned
