"""Divides test images into a Normal and a Difficult set, by the paper's proportions."""

from collections import Counter
from typing import Any

import numpy as np

from cmi.config.data import DataConfig
from cmi.data.formats import infer_label_formats
from cmi.data.images import decode_photo, read_picture
from cmi.data.layout import Layout
from cmi.data.problems import refuse_if_fatal
from cmi.errors import UserError
from cmi.files import digest
from cmi.labels.difficulty import hardest, read_traits
from cmi.labels.output import TILE, Output, on_all_cores
from cmi.tables import Table

SETS = ("Normal", "Difficult")
# The Normal set's share of the difficult pool, and of the rest.
_OF_THE_POOL, _OF_THE_REST = 0.3, 0.7


def draw_difficult(pool: np.ndarray, seed: int) -> np.ndarray:
    """Which images go to the Difficult set."""
    random, difficult = np.random.default_rng(seed), np.ones(len(pool), bool)
    for members, share in ((np.flatnonzero(pool), _OF_THE_POOL), (np.flatnonzero(~pool), _OF_THE_REST)):
        difficult[random.choice(members, round(share * len(members)), replace=False)] = False
    return difficult


def split(layout: Layout, seed: int, out: Output, config: DataConfig | None = None) -> dict[str, Any]:
    refuse_if_fatal(layout.problems)
    if len({found.roles for found in layout.sets}) > 1:
        raise UserError("Some sets have depth maps or left views that others lack. Split them one at a time.")
    samples = list(layout.samples)
    several = len(layout.sets) > 1
    names = [f"{set_name}/{name}" if several else name for set_name, name in layout.by_name()]
    problems = list(layout.problems)
    input_formats = infer_label_formats(layout, config or DataConfig())
    found = on_all_cores(
        lambda sample: read_traits(layout.roots, sample, problems, input_formats[sample]), samples
    )
    refuse_if_fatal(problems)
    pool = hardest(found)
    sets = [SETS[difficult] for difficult in draw_difficult(pool, seed).tolist()]
    out.claim(
        {"about": "Test images, divided by their contrast.", "seed": seed, "names": digest([names, sets])}
    )

    def copy(index: int) -> None:
        out.copy_sample(layout.roots, samples[index], f"test/{sets[index]}", names[index])

    def tiles(index: int) -> list[tuple[np.ndarray, str]]:
        photo = read_picture(
            layout.roots / str(samples[index].rgb), lambda data: decode_photo(data, max(TILE))
        )
        contrasts = f"{found[index].global_contrast:.2f}, {found[index].interior_contrast:.1f}"
        return [(photo.pixels, f"{sets[index]}{' pool' * int(pool[index])}: {contrasts}")]

    on_all_cores(copy, range(len(samples)))
    rows = [
        [name, own, "yes" if hard else "no", *figures]
        for name, own, hard, figures in zip(names, sets, pool, found, strict=True)
    ]
    headers = ["image", "set", "difficult pool", "global contrast", "interior contrast", "object size"]
    out.write_table("difficulty.csv", Table(headers, rows))
    out.draw(sorted(range(len(samples)), key=lambda index: (sets[index], pool[index])), tiles)
    counts = Counter(sets)
    return {"sets": {name: {"samples": counts[name]} for name in SETS}, "difficult_pool": int(pool.sum())}
