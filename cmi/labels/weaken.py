"""Writes a copy of a data folder in which weak labels replace the training masks."""

import hashlib
from typing import Any, Literal

import cv2
import numpy as np

from cmi.config.data import DataConfig
from cmi.data.formats import infer_label_formats
from cmi.data.images import encode_png
from cmi.data.inspection import Decoded, inspect
from cmi.data.labelme import decode_labelme, encode_derived
from cmi.data.layout import Layout, Sample, SampleSet, is_extra
from cmi.data.names import DERIVED, folder_split
from cmi.data.pictures import as_tile
from cmi.data.problems import refuse_if_fatal
from cmi.errors import UserError
from cmi.files import digest
from cmi.labels.output import TILE, Output, on_all_cores, path_in_set
from cmi.labels.polygons import derive_polygons
from cmi.labels.scribbles import BACKGROUND, OBJECT, derive_scribble
from cmi.labels.vote import overlap

Kind = Literal["scribble", "polygon"]
_PREVIEW = 2 * max(TILE)


def weaken(
    layout: Layout, kind: Kind, seed: int, out: Output, config: DataConfig | None = None
) -> dict[str, Any]:
    """A label follows from its mask, its name and the seed. Other splits are copied as they are."""
    refuse_if_fatal(layout.problems)
    if not any(found.split == "train" for found in layout.sets):
        raise UserError(f"{layout.root} has no training set. Put one in a folder named train.")
    input_formats = infer_label_formats(layout, config or DataConfig())
    said = f"The training {kind}s are derived from full masks by cmi. No person drew them."
    out.claim({"about": said, "seed": seed, "names": digest(list(layout.by_name()))})
    problems = list(layout.problems)

    def derive(decoded: Decoded) -> tuple[bytes, np.ndarray, dict[str, float]]:
        """The label's file, its pixels and its figures."""
        mask, name = decoded.parts["mask"], decoded.sample.name
        random = np.random.default_rng([seed, *hashlib.sha256(name.encode()).digest()[:8]])
        if kind == "scribble":
            scribble = derive_scribble(mask, random)
            return encode_png(scribble), scribble, {"coverage": float(np.mean(scribble > 0))}
        polygons = derive_polygons(mask, random)
        photo = "../" * (1 + name.count("/")) + path_in_set("rgb", name, str(decoded.sample.rgb))
        data = encode_derived(polygons, mask.shape, photo)
        filled = decode_labelme(data).pixels
        return data, filled, {"corners": max(map(len, polygons), default=0), "iou": overlap(filled, mask)}

    def read(sample: Sample, size: int) -> Decoded | None:
        return inspect(
            layout.roots,
            Sample(sample.name, sample.rgb, None, sample.mask),
            size,
            problems,
            input_formats[sample],
        )

    def write(item: tuple[str, bool, Sample]) -> dict[str, float] | None:
        place, is_training, sample = item
        figures = None
        if is_training:
            if not (decoded := read(sample, 1)):
                return None
            data, _, figures = derive(decoded)
            out.write(
                f"{place}/{DERIVED}_{kind}s/{sample.name}.{'png' if kind == 'scribble' else 'json'}", data
            )
            inputs = {
                role: path for role, path in sample.files.items() if role != "mask" and not is_extra(role)
            }
            sample = Sample.of(sample.name, inputs)
        out.copy_sample(layout.roots, sample, place, sample.name)
        return figures

    def preview(sample: Sample) -> list[tuple[np.ndarray, str]]:
        decoded = read(sample, _PREVIEW)
        return (
            [(_overlaid(decoded.photo, derive(decoded)[1]), f"{DERIVED}: {sample.name}")] if decoded else []
        )

    items = [(_place(one), one.split == "train", sample) for one in layout.sets for sample in one.samples]
    figures = [found for found in on_all_cores(write, items) if found]
    refuse_if_fatal(problems)
    out.draw([sample for _, is_training, sample in items if is_training], preview)
    result: dict[str, Any] = {"kind": kind, "derived": len(figures), "copied": len(items) - len(figures)}
    for name in figures[0]:
        values = [found[name] for found in figures]
        result[name] = {"min": min(values), "mean": float(np.mean(values)), "max": max(values)}
    return result


def _place(found: SampleSet) -> str:
    """The set's folder in the copy. A test set keeps its name, as scores are known by it."""
    return found.name if folder_split(found.name) == found.split else f"{found.split}/{found.name}"


def _overlaid(photo: np.ndarray, label: np.ndarray) -> np.ndarray:
    tile = as_tile(photo, (2 * TILE[0], 2 * TILE[1]))
    for value, colour, opacity in (
        (OBJECT, (255, 0, 0), 2),
        (BACKGROUND, (0, 255, 255), 2),
        (255, (255, 0, 0), 0.5),
    ):
        cover = cv2.resize(
            (label == value).astype(np.float32), tile.shape[1::-1], interpolation=cv2.INTER_AREA
        )
        weight = np.minimum(opacity * cover, 1)
        tile = cv2.blendLinear(np.full_like(tile, colour), tile, weight, 1 - weight)
    return tile
