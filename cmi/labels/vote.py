"""Merges several people's masks by majority."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from cmi.data.folders import images_under
from cmi.data.images import encode_png, read_picture
from cmi.data.masks import decode_mask, get_foreground
from cmi.data.names import affixes
from cmi.data.pairing import Source, by_name, people
from cmi.errors import UserError
from cmi.files import digest
from cmi.labels.output import Output, on_all_cores
from cmi.remote import AnyPath
from cmi.tables import Table


def each_person(folders: Sequence[AnyPath]) -> list[AnyPath]:
    """A single folder holds a subfolder for each."""
    if len(folders) == 1:
        found = people([Source(("",), files=images_under(folders[0]))])
        folders = [folders[0] / source.path() for _, source in found if source.path() != "."]
    if len(set(folders)) != len(folders) or len(folders) < 2:
        raise UserError("Give a folder for each of two or more people, or one folder that holds those.")
    return list(folders)


def paths_by_name(folders: Sequence[AnyPath], words: Sequence[str]) -> dict[str, list[AnyPath]]:
    return {
        name: [folder / file for folder, file in zip(folders, files, strict=True)]
        for name, files in by_name(folders, words).items()
    }


def require_one_size(paths: Sequence[AnyPath], images: Sequence[np.ndarray]) -> None:
    for path, image in zip(paths, images, strict=True):
        if image.shape != images[0].shape:
            raise UserError(f"{path} has another size than {paths[0]}. Save them alike.")


def majority(masks: Sequence[np.ndarray]) -> np.ndarray:
    """What more than half have marked. A tie is background."""
    return 2 * np.count_nonzero(masks, axis=0) > len(masks)


def overlap(first: np.ndarray, second: np.ndarray) -> float:
    """Intersection over union. Two empty masks agree."""
    union = np.count_nonzero(first | second)
    return float(np.count_nonzero(first & second) / union) if union else 1.0


def vote(folders: Sequence[AnyPath], out: Output) -> dict[str, Any]:
    """An image with no common region gets no mask, and is listed."""
    persons = each_person(folders)
    files = paths_by_name(persons, affixes("votes"))
    out.claim({"about": f"The majority of {len(persons)} people's masks.", "names": digest(list(files))})

    def read(name: str) -> list[np.ndarray]:
        masks = [get_foreground(read_picture(path, decode_mask).pixels) > 0 for path in files[name]]
        require_one_size(files[name], masks)
        return masks

    def merge(name: str) -> tuple[bool, list[float]]:
        masks = read(name)
        common = majority(masks)
        if common.any():
            out.write(f"GT/{name}.png", encode_png(common * np.uint8(255)))
        else:
            (out.folder / f"GT/{name}.png").unlink(missing_ok=True)
        pairwise = float(np.mean([overlap(*two) for two in combinations(masks, 2)]))
        return bool(common.any()), [pairwise, *(overlap(mask, common) for mask in masks)]

    def tiles(name: str) -> list[tuple[np.ndarray, str]]:
        masks = read(name)
        captions = [*(person.name for person in persons), f"majority: {name}"]
        return list(zip((mask * np.uint8(255) for mask in [*masks, majority(masks)]), captions, strict=True))

    results = dict(zip(files, on_all_cores(merge, list(files)), strict=True))
    headers = [
        "image",
        "common region",
        "pairwise IoU",
        *(f"{one.name}: IoU with majority" for one in persons),
    ]
    rows = [[name, "yes" if kept else "no", *figures] for name, (kept, figures) in results.items()]
    out.write_table("agreement.csv", Table(headers, rows))
    out.draw(list(files), tiles, len(persons) + 1)
    agreement, *each = np.mean([figures for _, figures in results.values()], axis=0).tolist()
    return {
        "images": len(files),
        "agreement": agreement,
        "people": dict(zip(map(str, persons), each, strict=True)),
        "no_common_region": [name for name, (kept, _) in results.items() if not kept],
    }
