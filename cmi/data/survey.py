"""One pass over a dataset that checks every file and, if asked, writes the shards."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa

from cmi.concurrency import map_bounded
from cmi.config.data import DataConfig
from cmi.data import shards
from cmi.data.duplicates import THUMBNAIL_BYTES, reduce_thumbnail
from cmi.data.fingerprints import SIDE, compute_fingerprint
from cmi.data.formats import DatasetFormats, infer_formats
from cmi.data.input_format import InputFormat
from cmi.data.inspection import Decoded, inspect
from cmi.data.keypoints import MIN_IMAGE_SIDE
from cmi.data.layout import Layout, Roots, Sample
from cmi.data.leakage import Entry, assign_splits
from cmi.data.members import encode
from cmi.data.names import SPLITS, Split
from cmi.data.problems import Problem
from cmi.data.split import Chunk, make_chunks, plan_chunks
from cmi.machine import usable_cores
from cmi.remote import AnyPath

# Remote samples that one task has under way. Each is in memory at its full size.
_PREFETCH_COUNT = 8
_RECORD = np.dtype([("fingerprint", np.int8, (SIDE, SIDE)), ("thumbnail", np.uint8, THUMBNAIL_BYTES)])

SampleKey = tuple[str, str]
"""The name of a set and of a sample in it."""


@dataclass
class ChunkReport:
    problems: list[Problem] = field(default_factory=list)
    records: dict[int, bytes] = field(default_factory=dict)
    """A _RECORD for each usable sample, by its index in the chunk."""
    rows: pa.Table | None = None


@dataclass(frozen=True)
class Survey:
    chunks: list[Chunk]
    """The samples that are used."""
    problems: list[Problem]
    overlap_counts: dict[str, int]
    """By test set, the images that have a near-duplicate in a training or validation set."""
    formats: DatasetFormats


Mapper = Callable[[Callable[[Chunk], ChunkReport], Sequence[Chunk]], Iterable[ChunkReport]]


def survey(
    layout: Layout,
    config: DataConfig,
    out: AnyPath | None = None,
    mapper: Mapper = map,
    training_format: InputFormat | None = None,
) -> Survey:
    """Check `layout`. With `out`, write shards there, and a manifest unless a problem is fatal.

    Both happen in one pass because decoding is most of the cost of either. `training_format` is that of a
    model that will read the shards.
    """
    planned = plan_chunks(layout, config.validation_fraction, config.groups)
    formats = infer_formats(layout, config, training_format)
    problems = [*layout.problems, *formats.problems]
    writing = out and not any(problem.fatal for problem in problems)
    work = partial(_survey_chunk, layout.roots, formats.sets, config.size, out if writing else None)
    sets = {sample_set.name: sample_set for sample_set in layout.sets}
    entries, rows = [], {}
    # The records are kept in a file, since they would take more memory than all else.
    with tempfile.TemporaryFile() as file:
        for chunk, report in zip(planned, mapper(work, planned), strict=True):
            problems += report.problems
            rows[chunk.shard] = report.rows
            entries += [Entry(sets[chunk.set_name], chunk.samples[index]) for index in report.records]
            file.writelines(report.records.values())
        file.flush()
        records = np.asarray(np.memmap(file, _RECORD, "r")) if entries else np.zeros(0, _RECORD)

    load_rgb = partial(_load_rgb, layout.roots, formats.sets, config.size)
    assignment = assign_splits(layout, entries, records["fingerprint"], load_rgb, config)
    problems += assignment.problems
    indices = {(entry.sample_set.name, entry.sample.name): index for index, entry in enumerate(entries)}
    retained, added = _replan(
        layout, planned, {key: assignment.splits.get(index) for key, index in indices.items()}
    )
    chunks = [chunk for chunk in (*retained, *added) if chunk.samples]

    if out and not any(problem.fatal for problem in problems):
        rows |= _filter_shards(
            out, [new for old, new in zip(planned, retained, strict=True) if new != old], rows
        )
        for chunk, report in zip(added, mapper(work, added), strict=True):
            problems += report.problems
            rows[chunk.shard] = report.rows
        for split in SPLITS:
            order = [
                indices[c.set_name, sample.name] for c in chunks if c.split == split for sample in c.samples
            ]
            shards.write_thumbnails(out, split, (records["thumbnail"][index].tobytes() for index in order))
            shards.write_fingerprints(
                out, split, (records["fingerprint"][index].tobytes() for index in order)
            )
        formats.save(out)
        shards.write_manifest(out, rows.values())
    overlap_counts = Counter(entries[index].sample_set.name for index in assignment.overlap)
    return Survey(chunks, sorted(set(problems)), overlap_counts, formats)


def _survey_chunk(
    roots: Roots, formats: Mapping[str, InputFormat], size: int, out: AnyPath | None, chunk: Chunk
) -> ChunkReport:
    report = ChunkReport()
    decode = partial(
        inspect, roots, size=size, problems=report.problems, input_format=formats[chunk.set_name]
    )

    def decode_usable() -> Iterator[Decoded]:
        with ThreadPoolExecutor(_PREFETCH_COUNT) as pool:
            results = (
                map(decode, chunk.samples)
                if isinstance(roots.given, Path)
                else map_bounded(pool, decode, chunk.samples, _PREFETCH_COUNT)
            )
            for index, decoded in enumerate(results):
                if decoded:
                    thumbnail = np.frombuffer(decoded.thumbnail, np.uint8).reshape(SIDE, SIDE, 3)
                    report.records[index] = compute_fingerprint(thumbnail) + reduce_thumbnail(thumbnail)
                    yield decoded

    if out:
        report.rows = shards.write_shard(
            out, chunk.shard, (encode(one, chunk, size) for one in decode_usable())
        )
    else:
        for _ in decode_usable():
            pass
    return report


def _load_rgb(
    roots: Roots, formats: Mapping[str, InputFormat], size: int, entry: Entry, split: Split
) -> np.ndarray | None:
    """Encoded as in a shard, so that `cmi check` matches the same keypoints as an evaluation does."""
    sample_set, sample = entry
    if size < MIN_IMAGE_SIDE:
        return None
    decoded = inspect(roots, Sample(sample.name, sample.rgb, None, None), size, [], formats[sample_set.name])
    if decoded is None:
        return None
    chunk = Chunk("", sample_set.name, split, [], ("rgb",))
    [data] = encode(decoded, chunk, size).members.values()
    return shards.decode(data, cv2.IMREAD_COLOR_RGB)


def _replan(
    layout: Layout, planned: list[Chunk], splits: dict[SampleKey, Split | None]
) -> tuple[list[Chunk], list[Chunk]]:
    """The planned chunks less the samples that leave them, and new chunks for those that change split."""
    retained = []
    moved: dict[tuple[str, Split | None], list[Sample]] = defaultdict(list)
    for chunk in planned:
        required = set(chunk.roles) - {"depth"}
        by_split = defaultdict(list)
        for sample in chunk.samples:
            if sample.files.keys() >= required:
                by_split[splits.get((chunk.set_name, sample.name), chunk.split)].append(sample)
        retained.append(replace(chunk, samples=by_split.pop(chunk.split, [])))
        for split, samples in by_split.items():
            moved[chunk.set_name, split] += samples
    added: list[Chunk] = []
    for sample_set in layout.sets:
        for split in SPLITS:
            added += make_chunks(sample_set, split, moved[sample_set.name, split], [*planned, *added])
    return retained, added


def _filter_shards(out: AnyPath, chunks: list[Chunk], rows: dict[str, pa.Table]) -> dict[str, pa.Table]:
    def filter_chunk(chunk: Chunk) -> tuple[str, pa.Table]:
        names = {sample.name for sample in chunk.samples}
        return chunk.shard, shards.filter_shard(out, chunk.shard, rows[chunk.shard], names)

    with ThreadPoolExecutor(usable_cores()) as pool:
        return dict(pool.map(filter_chunk, chunks))
