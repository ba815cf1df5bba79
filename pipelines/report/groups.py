"""A report's images in groups, by difficulty and by the size of their object."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from cmi.data.masks import get_foreground
from cmi.labels.difficulty import Traits, hardest, traits
from cmi.machine import usable_cores
from cmi.metrics.results import HEADLINE, SetResult
from pipelines.report.samples import Key, Samples

SIZES = {"small object, under 10%": 0.0, "medium object": 0.1, "large object, 30% or more": 0.3}
GROUPS = ("normal", "difficult", *SIZES)
_MAX_THREADS = 8


def find_groups(samples: Samples) -> dict[Key, tuple[str, str]]:
    """Difficulty is judged over all sets together, so that a hard set has more difficult images."""

    def measure_traits(key: Key) -> Traits:
        example = samples.read_example(key)
        return traits(example.rgb, get_foreground(example.mask))

    keys = sorted(filter(samples.has_mask, samples.indices))
    with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
        measured = list(pool.map(measure_traits, keys))
    return {
        key: (GROUPS[int(hard)], [name for name, least in SIZES.items() if own.size >= least][-1])
        for key, own, hard in zip(keys, measured, hardest(measured) if measured else (), strict=True)
    }


def by_group(result: SetResult, groups: dict[Key, tuple[str, str]]) -> dict[str, list[Any]]:
    """For each group that has images: their count and their mean scores."""
    found = {}
    for group in GROUPS:
        members = np.array([group in groups.get((own, name), ()) for own, name in result.images])
        if members.any():
            means = [float(np.mean(result.by_image[key], where=members)) for key in HEADLINE]
            found[group] = [int(members.sum()), *means]
    return found
