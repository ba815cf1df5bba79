"""Divides sets into the chunks of samples that become shards."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from cmi.config.data import Role
from cmi.data.layout import Layout, Sample, SampleSet
from cmi.data.names import SPLITS, Split

SAMPLES_PER_SHARD = 256


@dataclass(frozen=True)
class Chunk:
    shard: str
    set_name: str
    split: Split
    samples: list[Sample]
    roles: tuple[Role, ...]


def hash_to_unit_interval(name: str) -> float:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) / 2**64


def is_validation(name: str, fraction: float) -> bool:
    """Depends on the name alone, so an image stays on its side whatever else the set holds."""
    return hash_to_unit_interval(name) < fraction


def has_validation_set(layout: Layout) -> bool:
    return any(sample_set.split == "validation" for sample_set in layout.sets)


def get_stated_group(sample: Sample, pattern: str | None) -> str | None:
    """What `data.groups` captures or else matches in the name, or the group that the dataset gives."""
    if pattern and (match := re.search(pattern, sample.name)):
        return "/".join(match.groups("") or [match[0]]) or None
    # A subdirectory may be a class or a source as well as a clip, so the images decide about it.
    return None if sample.group == sample.name.rpartition("/")[0] else sample.group


def plan_chunks(layout: Layout, validation_fraction: float, group_pattern: str | None = None) -> list[Chunk]:
    """From names alone. Once the images are decoded, `cmi.data.groups` may move some to the other side."""
    fraction = 0 if has_validation_set(layout) else validation_fraction
    chunks: list[Chunk] = []
    for sample_set in layout.sets:
        sides: dict[Split, list[Sample]] = {split: [] for split in SPLITS}
        for sample in sample_set.samples:
            key = get_stated_group(sample, group_pattern) or sample.name
            held_out = sample_set.split == "train" and is_validation(key, fraction)
            sides["validation" if held_out else sample_set.split].append(sample)
        for split, samples in sides.items():
            chunks += make_chunks(sample_set, split, samples, chunks)
    return chunks


def make_chunks(
    sample_set: SampleSet, split: Split, samples: list[Sample], existing: Sequence[Chunk]
) -> list[Chunk]:
    """Their shards are numbered after those of `existing`."""
    first_number = sum(chunk.split == split for chunk in existing)
    return [
        Chunk(
            f"{split}-{number:05d}.tar",
            sample_set.name,
            split,
            samples[start : start + SAMPLES_PER_SHARD],
            sample_set.roles,
        )
        for number, start in enumerate(range(0, len(samples), SAMPLES_PER_SHARD), first_number)
    ]
