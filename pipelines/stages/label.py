"""Has a teacher label the unlabelled images, so that they can join a training."""

from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cmi.config import Config
from cmi.data.input_format import FORMAT_FILE
from cmi.data.shards import (
    ShardReader,
    read_manifest,
    read_thumbnails,
    write_manifest,
    write_shard,
    write_thumbnails,
)
from cmi.data.split import SAMPLES_PER_SHARD
from cmi.errors import UserError
from cmi.files import copy_file
from cmi.model_folder import model_digest
from cmi.recipes import with_settings
from cmi.remote import AnyPath
from cmi.training.schedule import count_steps
from pipelines import display
from pipelines.hardware import Placement, place_inference
from pipelines.store import Record
from pipelines.workspace import Workspace


def teacher_config(config: Config, shards: AnyPath) -> Config:
    labelled, unlabelled = (len(ShardReader(shards, split)) for split in ("train", "unlabelled"))
    if config.train.epochs is None:
        step_count = count_steps(config.train, labelled + unlabelled)
        as_long = max(1, round(step_count * config.train.batch_size / max(labelled, 1)))
    else:
        as_long = round(config.train.epochs * (1 + unlabelled / max(labelled, 1)))
    return with_settings(config, {"train.epochs": config.teacher.epochs or as_long})


def label(teacher: AnyPath, shards: AnyPath, confidence: float, workspace: Workspace) -> Record:
    """The record's folder stands in for `shards`: its manifest lists theirs, and the model-labelled ones."""
    images, cluster = len(ShardReader(shards, "unlabelled")), workspace.cluster

    def work(folder: AnyPath) -> dict[str, Any]:
        placement = place_inference(workspace.request, cluster.nodes, images)
        chunks = [
            range(images)[start : start + SAMPLES_PER_SHARD] for start in range(0, images, SAMPLES_PER_SHARD)
        ]
        write = partial(_label_chunk, teacher, shards, folder, confidence, placement)
        on_ray = placement.workers > 1 or cluster.address
        tables = []
        with display.progress("label", images) as update:
            for chunk, rows in zip(
                chunks, cluster.map(write, chunks, placement) if on_ray else map(write, chunks), strict=True
            ):
                tables.append(rows)
                update(advance=len(chunk))
        given = read_manifest(shards).filter(pc.field("split") != "unlabelled")
        elsewhere = pa.repeat(f"{shards.parent.name}/{shards.name}", len(given))
        given = given.set_column(given.schema.get_field_index("folder"), "folder", elsewhere)
        write_thumbnails(
            folder, "train", read_thumbnails(shards, "train") + read_thumbnails(shards, "unlabelled")
        )
        if (shards / FORMAT_FILE).exists():
            copy_file(shards / FORMAT_FILE, folder / FORMAT_FILE)
        write_manifest(folder, [given, *tables])
        return {"images": images, "model_labelled": sum(map(len, tables))}

    record = workspace.store.stage("label", [model_digest(teacher), shards.name, confidence], work)
    if not (kept := record.result["model_labelled"]):
        raise UserError(
            "The teacher is sure of no unlabelled image. Raise teacher.epochs, lower teacher.confidence, "
            "or leave those images out with --role FOLDER=ignore."
        )
    display.note(f"The teacher is sure enough of {kept} of {images} images. Those train as model-labelled.")
    return record


def _label_chunk(
    teacher: AnyPath, shards: AnyPath, folder: AnyPath, confidence: float, placement: Placement, chunk: range
) -> pa.Table:
    import torch

    from cmi.inference import load_network
    from cmi.labels.teacher import model_labelled
    from cmi.training.tuning import prepare_process

    prepare_process(torch.device(placement.device), placement.threads)
    network, reader = load_network(teacher, placement.device), ShardReader(shards, "unlabelled")
    name = f"model-labelled-{chunk.start // SAMPLES_PER_SHARD:05d}.tar"
    return write_shard(folder, name, model_labelled(network, reader, chunk, confidence))
