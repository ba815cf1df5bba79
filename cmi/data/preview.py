"""A contact sheet of samples as the network will get them."""

import cv2
import numpy as np

from cmi.config.data import DataConfig
from cmi.data.formats import DatasetFormats, infer_formats
from cmi.data.inspection import Decoded, inspect
from cmi.data.layout import LABELS, Layout
from cmi.data.pictures import as_tile, captioned, grid
from cmi.data.preprocess import resize, resize_strokes
from cmi.data.sampling import select_evenly
from cmi.errors import UserError

_TILE_SHAPE = (160, 160)
_SAMPLES_PER_ROW = 3
_SAMPLE_COUNT = 24
_VOID_COLOUR = (255, 140, 0)
_SCRIBBLE_COLOURS = np.array([_VOID_COLOUR, (255, 255, 255), (0, 0, 0)], np.uint8)


def draw_preview(layout: Layout, config: DataConfig, formats: DatasetFormats | None = None) -> np.ndarray:
    """RGB, depth with near bright, and the label with ignored pixels in orange, from every set."""
    formats = formats or infer_formats(layout, config)
    count_per_set = max(1, _SAMPLE_COUNT // max(1, len(layout.sets)))
    tiles = []
    for sample_set in select_evenly(layout.sets, 4 * _SAMPLE_COUNT):
        for sample in select_evenly(sample_set.samples, count_per_set):
            if decoded := inspect(layout.roots, sample, config.size, [], formats.sets[sample_set.name]):
                tiles += _draw_sample(decoded, sample_set.name, config.size)
    if not tiles:
        raise UserError(f"{layout.root} has no readable sample to preview.")
    row_length = 3 * _SAMPLES_PER_ROW
    return grid([tiles[start : start + row_length] for start in range(0, len(tiles), row_length)])


def _draw_sample(decoded: Decoded, set_name: str, size: int) -> list[np.ndarray]:
    parts = decoded.parts
    if view := next((role for role in ("left", "nir") if role in parts), None):
        second, second_caption = resize(parts[view], size), str(view)
    else:
        second, second_caption = decoded.normalise_depth(size), decoded.depth_encoding or "no depth"
    role = next((role for role in LABELS if role in parts), None)
    if role == "scribble":
        label = _SCRIBBLE_COLOURS[resize_strokes(parts[role], size)]
    elif role:
        label = cv2.cvtColor(resize(parts[role], size), cv2.COLOR_GRAY2RGB)
        if "valid" in parts:
            label[resize(parts["valid"], size) < 128] = _VOID_COLOUR
    else:
        label = np.full((size, size, 3), _VOID_COLOUR, np.uint8)
    images = resize(decoded.photo, size), second, label
    captions = decoded.sample.name, second_caption, f"{set_name}: {role or 'no label'}"
    return [
        captioned(as_tile(image, _TILE_SHAPE), text) for image, text in zip(images, captions, strict=True)
    ]
