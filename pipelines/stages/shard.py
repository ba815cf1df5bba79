"""Checks a data folder and writes its shards, a shard to a Ray task."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from cmi.config.data import DataConfig
from cmi.data import shards
from cmi.data.images import encode_png
from cmi.data.input_format import InputFormat
from cmi.data.layout import Layout
from cmi.data.preview import draw_preview
from cmi.data.problems import Problem, format_problems, refuse_if_fatal
from cmi.data.split import SAMPLES_PER_SHARD, Chunk
from cmi.data.survey import ChunkReport, Mapper, Survey, survey
from cmi.errors import UserError
from cmi.files import remove_folder
from cmi.machine import usable_cores
from cmi.model_folder import read_description, read_training_format
from cmi.outputs import write_output
from cmi.remote import AnyPath
from pipelines import display
from pipelines.cluster import Cluster
from pipelines.hardware import Placement
from pipelines.sharing import is_shared
from pipelines.store import Record, Store

if TYPE_CHECKING:
    from pipelines.workspace import Workspace

# Up to here, threads finish checking before Ray would have started.
CHECK_WITHOUT_RAY = 4000


def check(
    layout: Layout, config: DataConfig, cluster: Cluster, preview: AnyPath | None = None
) -> dict[str, Any]:
    """`preview` is where to write a contact sheet, which also helps to understand fatal problems."""
    result = survey(
        layout, config, mapper=_mapper("check", cluster, _tasks(layout, cluster, CHECK_WITHOUT_RAY))
    )
    summary = _summary(layout, result) | {"depth_to_make": [found.name for found in layout.awaiting_depth]}
    if preview:
        try:
            sheet = draw_preview(layout, config, result.formats)
        except UserError:
            refuse_if_fatal(result.problems)  # They are why no sample can be drawn.
            raise
        if not write_output(preview, encode_png(sheet)):
            raise UserError(f"--preview {preview} exists and cmi did not write it. Give another file name.")
        summary["preview"] = str(preview)
    return summary


def shard(
    layout: Layout,
    config: DataConfig,
    store: Store,
    cluster: Cluster,
    training_format: InputFormat | None = None,
) -> Record:
    """The record's folder holds the shards. Problems that are not fatal are shown every time."""

    def work(folder: AnyPath) -> dict[str, Any]:
        # The layout's own warnings are left out, since they can change while the shards stay valid.
        fatal = [problem for problem in layout.problems if problem.fatal]
        mapper = _mapper("shard", cluster, _tasks(layout, cluster, SAMPLES_PER_SHARD))
        found = survey(replace(layout, problems=fatal), config, folder, mapper, training_format)
        if any(problem.fatal for problem in found.problems):
            remove_folder(folder)
            refuse_if_fatal(found.problems)
        return _summary(layout, found)

    inputs = {
        "format": shards.FORMAT,
        "files": _signature(layout),
        "data": config.model_dump(mode="json"),
        "training_format": training_format and training_format.to_dict(),
    }
    record = store.stage("shard", inputs, work)
    problems = sorted(
        {
            *layout.problems,
            *(Problem(one["path"], one["kind"], one["message"]) for one in record.result["problems"]),
        }
    )
    for entry in format_problems(problems):
        display.note(entry)
    return replace(record, result=record.result | {"problems": list(map(_describe, problems))})


def shard_for_model(
    workspace: "Workspace", model: AnyPath, layout: Layout, config: DataConfig | None = None
) -> AnyPath:
    """Shards at a model's input size. Ambiguous files are read as its training set was."""
    workspace.require_shared_store()
    config = (config or DataConfig()).model_copy(update={"size": read_description(model).data.size})
    record = shard(layout, config, workspace.store, workspace.cluster, read_training_format(model))
    workspace.mark("shard", record.cached)
    return record.folder


def _tasks(layout: Layout, cluster: Cluster, without_ray: int) -> int:
    """Ray tasks to run at once, or zero to work here. No node is started for this: it would be a GPU's."""
    if sum(len(found.samples) for found in layout.sets) <= without_ray:
        return 0
    if not is_shared(layout.roots / next(_files(layout)), cluster):
        return 0
    return sum(node.cpus for node in cluster.alive().values())


def _files(layout: Layout) -> Iterator[str]:
    return (path for sample in layout.samples for path in sample.files.values())


def _mapper(label: str, cluster: Cluster, tasks: int) -> Mapper:
    def run(work: Callable[[Chunk], ChunkReport], chunks: Sequence[Chunk]) -> Iterator[ChunkReport]:
        if not chunks:
            return
        total = sum(len(chunk.samples) for chunk in chunks)
        with display.progress(label, total) as update, ThreadPoolExecutor(usable_cores()) as threads:
            reports = (
                cluster.map(work, chunks, Placement(tasks, cpus=1, gpus=0))
                if tasks
                else threads.map(work, chunks)
            )
            for chunk, report in zip(chunks, reports, strict=True):
                update(advance=len(chunk.samples))
                yield report

    return run


def _signature(layout: Layout) -> str:
    """Changes when any file does, without reading one."""
    sets = [(found.name, found.split, len(found.samples)) for found in layout.sets]
    fatal = [problem for problem in layout.problems if problem.fatal]
    signature = hashlib.sha256(ascii((str(layout.root), fatal, sets)).encode())
    for file in layout.signatures(_files(layout)):
        signature.update(file.encode())
    for sample in layout.samples:
        signature.update(ascii((sample.name, sample.group, sample.camera, list(sample.files))).encode())
    return signature.hexdigest()


def _summary(layout: Layout, found: Survey) -> dict[str, Any]:
    sets: dict[str, Any] = {
        one.name: {"samples": 0, "train": 0, "validation": 0, "test": 0, "shards": [], "without_depth": []}
        for one in layout.sets
    }
    for chunk in found.chunks:
        entry = sets[chunk.set_name]
        entry["samples"] += len(chunk.samples)
        entry[chunk.split] = entry.get(chunk.split, 0) + len(chunk.samples)
        entry["shards"].append(chunk.shard)
        if "depth" in chunk.roles:
            entry["without_depth"] += [sample.name for sample in chunk.samples if not sample.depth]
        if chunk.split == "test":
            entry["train_overlap_count"] = found.overlap_counts.get(chunk.set_name, 0)
    sets = {name: entry | found.formats.describe(name) for name, entry in sets.items()}
    return {"sets": sets, "problems": [_describe(problem) for problem in found.problems]}


def _describe(problem: Problem) -> dict[str, Any]:
    return asdict(problem) | {"fatal": problem.fatal}
