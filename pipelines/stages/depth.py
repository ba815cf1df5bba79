"""Depth maps for the sets that have two views and none, kept in the store."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from cmi.batch_prediction import Item
from cmi.data.layout import Layout, Sample, SampleSet
from cmi.depth.alignment import Unmatched
from cmi.depth.maps import METHOD, MODEL_INPUT_VIEW, as_png, match_files
from cmi.errors import UserError
from cmi.files import digest, file_sizes, whole_file
from cmi.machine import usable_cores
from cmi.remote import AnyPath
from pipelines import display
from pipelines.cluster import Cluster
from pipelines.hardware import Placement
from pipelines.sharing import is_shared
from pipelines.store import Record, Store

PAIRS_A_TASK = 4
# Up to here, threads finish before Ray would have started.
_WITHOUT_RAY = 64
_STAGE = "depth"
_BLANK = as_png(np.zeros((1, 1)))

Faults = dict[str, str]


def with_depth(layout: Layout, store: Store, cluster: Cluster) -> tuple[Layout, bool]:
    """The layout with made depth maps in place of left views, and whether all were there already."""
    sets, cached = [], True
    for found in layout.sets:
        if any(found is waiting for waiting in layout.awaiting_depth):
            record = _make(layout, found, store, cluster)
            cached &= record.cached
            display.warn(
                [f"{fault} Its depth map is blank." for fault in record.result],
                f"{record.folder} lists them.",
            )
            samples = [_with_map(sample, record) for sample in found.samples]
            found = replace(
                found, samples=samples, roles=tuple("depth" if r == "left" else r for r in found.roles)
            )
        sets.append(found)
    return replace(layout, sets=sets, made=store.root / _STAGE), cached


def on_cores(
    work: Callable[[list[Item]], Faults],
    chunks: Sequence[list[Item]],
    out: AnyPath,
    cluster: Cluster,
    workers: int | None = None,
) -> Iterable[Faults]:
    """A pair to a core: on Ray if there are many or workers are asked for, and otherwise in threads."""
    many = workers or sum(map(len, chunks)) > _WITHOUT_RAY
    shared = chunks and many and is_shared(chunks[0][0].rgb, cluster) and is_shared(out, cluster)
    # Only the cores that there are: a node that was started for this would be a GPU's.
    if cores := sum(node.cpus for node in cluster.alive().values()) if shared else 0:
        tasks = min(workers or cores, cores)
        yield from cluster.map(partial(_on_one_core, work), chunks, Placement(tasks, cpus=1, gpus=0))
        return
    threads = ThreadPoolExecutor(usable_cores())
    try:
        yield from threads.map(work, chunks)
    finally:
        threads.shutdown(cancel_futures=True)


def _on_one_core(work: Callable[[list[Item]], Faults], chunk: list[Item]) -> Faults:
    cv2.setNumThreads(1)
    return work(chunk)


def _file(sample: Sample) -> str:
    return f"{digest(sample.name)}.png"


def _with_map(sample: Sample, record: Record) -> Sample:
    files = {role: path for role, path in sample.files.items() if role != "left"}
    return Sample.of(
        sample.name, files | {"depth": f"/{record.folder.name}/{_file(sample)}"}, group=sample.group
    )


def _make(layout: Layout, found: SampleSet, store: Store, cluster: Cluster) -> Record:
    """The result lists the pairs that could not be matched."""

    def work(folder: AnyPath) -> list[str]:
        done = file_sizes(folder)
        items = [
            Item(_file(sample), layout.roots / str(sample.rgb), layout.roots / sample.files["left"])
            for sample in found.samples
            if done.get(_file(sample), 0) <= len(_BLANK)
        ]
        chunks = [items[start : start + PAIRS_A_TASK] for start in range(0, len(items), PAIRS_A_TASK)]
        unmatched: Faults = {}
        with display.progress(_STAGE, len(items)) as update:
            for chunk, faults in zip(
                chunks, on_cores(partial(_match, folder), chunks, store.root, cluster), strict=True
            ):
                unmatched |= faults
                update(advance=len(chunk))
        if 2 * len(unmatched) > len(found.samples):
            raise UserError(f"Most pairs of {found.name} cannot be matched. {min(unmatched.values())}")
        for name in unmatched:
            # Leaving the image out would change what a test set's scores are scores of.
            with whole_file(folder / name) as unfinished:
                unfinished.write_bytes(_BLANK)
        return sorted(unmatched.values())

    views = (sample.files[role] for sample in found.samples for role in ("rgb", "left"))
    names = [sample.name for sample in found.samples]
    return store.stage(_STAGE, {"method": METHOD, "files": digest([names, *layout.signatures(views)])}, work)


def _match(folder: AnyPath, items: list[Item]) -> Faults:
    unmatched = {}
    for item in items:
        assert item.second
        try:
            values = match_files(item.second, item.rgb, MODEL_INPUT_VIEW, level=True, full_size=False)
        except Unmatched as error:
            unmatched[item.name] = str(error)
        else:
            with whole_file(folder / item.name, durable=False) as unfinished:
                unfinished.write_bytes(as_png(values))
    return unmatched
