"""Orders an image's instances by how many people marked each."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from cmi.data.images import (
    BadImage,
    Picture,
    decode_regions,
    decode_scribble,
    encode_png,
    read_picture,
)
from cmi.data.masks import decode_mask, get_foreground
from cmi.data.names import affixes
from cmi.data.pictures import in_colour
from cmi.files import digest
from cmi.labels.output import Output, on_all_cores
from cmi.labels.scribbles import OBJECT
from cmi.labels.vote import each_person, paths_by_name, require_one_size
from cmi.remote import AnyPath
from cmi.tables import Table

RANKS = 5
# A mark counts for an instance that it half covers, or that has a quarter of it. Spill counts for nothing.
_OF_THE_INSTANCE, _OF_THE_MARK = 0.5, 0.25


def count_marks(instances: np.ndarray, marks: Sequence[np.ndarray]) -> dict[int, int]:
    """For each instance's number, the people who marked it, with a mask or with a stroke."""
    areas = np.bincount(instances.ravel())
    counts = np.zeros(len(areas), int)
    for marked in marks:
        pieces = np.asarray(cv2.connectedComponents(marked.view(np.uint8))[1][marked], np.int64)
        beneath = instances[marked]
        chosen = np.bincount(beneath, minlength=len(areas)) >= _OF_THE_INSTANCE * areas
        pairs, shared = np.unique(pieces * len(areas) + beneath, return_counts=True)
        piece, instance = np.divmod(pairs, len(areas))
        chosen[instance[shared >= _OF_THE_MARK * np.bincount(pieces)[piece]]] = True
        counts += chosen
    return {int(number): int(counts[number]) for number in np.flatnonzero(areas) if number}


def rank_of(marks: int, people: int) -> int | None:
    """From 0 to 4, the most salient. Of five people, it is one less than those who marked the instance."""
    return -(-RANKS * marks // people) - 1 if marks else None


def rank(instances: AnyPath, folders: Sequence[AnyPath], out: Output) -> dict[str, Any]:
    persons = each_person(folders)
    files = paths_by_name([instances, *persons], (*affixes("instances"), *affixes("scribble")))
    about = (
        "Ranks 0 to 4 as the grey levels 51 to 255. Black is background, or an instance that nobody marked."
    )
    out.claim({"about": about, "names": digest(list(files))})

    def ranked(name: str) -> tuple[np.ndarray, list[list[Any]]]:
        """The map, and a row for each instance."""
        regions = read_picture(files[name][0], decode_regions).pixels
        marks = [read_picture(path, _decode_marks).pixels > 0 for path in files[name][1:]]
        require_one_size(files[name], [regions, *marks])
        levels, rows = np.zeros(int(regions.max()) + 1, np.uint8), []
        for number, count in Counter(count_marks(regions, marks)).most_common():
            own = rank_of(count, len(persons))
            levels[number] = 0 if own is None else 255 // RANKS * (own + 1)
            rows.append([name, number, count, own])
        return levels[regions], rows

    def write(name: str) -> list[list[Any]]:
        levels, rows = ranked(name)
        out.write(f"ranks/{name}.png", encode_png(levels))
        return rows

    def tiles(name: str) -> list[tuple[np.ndarray, str]]:
        levels, rows = ranked(name)
        caption = f"{name}: " + " ".join("-" if row[-1] is None else str(row[-1]) for row in rows)
        return [(in_colour(levels) * (levels > 0)[..., None], caption)]

    rows = [row for own in on_all_cores(write, list(files)) for row in own]
    out.write_table("ranks.csv", Table(["image", "instance", "marked by", "rank"], rows))
    out.draw(list(files), tiles)
    counts = Counter(row[-1] for row in rows)
    return {
        "images": len(files),
        "ranks": {str(own): counts[own] for own in range(RANKS)},
        "unmarked": counts[None],
    }


def _decode_marks(data: bytes) -> Picture:
    """A scribble's strokes on the object, or a mask."""
    with suppress(BadImage):
        scribble = decode_scribble(data)
        return replace(scribble, pixels=scribble.pixels == OBJECT)
    mask = decode_mask(data)
    return replace(mask, pixels=get_foreground(mask.pixels))
