"""Tells whether saved maps were made for the images whose names they bear. Many datasets number from 1."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from cmi.data.fingerprints import compute_fingerprint, correlate, make_thumbnail, parse_fingerprints
from cmi.data.preprocess import elongation

_SIDE = 16
_MIN_SOURCE_CORRELATION = 0.3
_MIN_MAP_DEVIATION, _MIN_MASK_CORRELATION = 0.1, 0.15
_MIN_COUNT_FOR_CONTENT, _MIN_COUNT_WITH_SHAPES = 20, 3


class PairSketch(NamedTuple):
    """What is kept of a map and its mask."""

    map_shape: tuple[int, ...]
    mask_shape: tuple[int, ...]
    thumbnails: np.ndarray


def compute_provenance(rgb: np.ndarray) -> bytes:
    """Identifies the image that a map was made from, also after resizing, noise or re-encoding."""
    return compute_fingerprint(make_thumbnail(rgb))


def is_same_source(first: bytes, second: bytes) -> bool:
    a, b = parse_fingerprints(first + second)
    return not (a.any() or b.any()) or correlate(a, b) >= _MIN_SOURCE_CORRELATION


def sketch_pair(prediction: np.ndarray, mask: np.ndarray) -> PairSketch:
    step = max(1, min(*prediction.shape, *mask.shape[:2]) // (4 * _SIDE))
    thumbnails = [
        cv2.resize(image[::step, ::step], (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
        for image in (prediction, np.atleast_3d(mask)[..., 0])
    ]
    return PairSketch(prediction.shape, mask.shape[:2], np.stack(thumbnails))


def find_mismatch(sketches: Sequence[PairSketch]) -> str | None:
    """Why the maps seem to be of other images. A weak method, noise and a fixed prior all pass."""
    if len(sketches) < _MIN_COUNT_WITH_SHAPES:
        return None
    # Subtracting the mean image removes the centre bias that all datasets share.
    thumbnails = np.stack([sketch.thumbnails for sketch in sketches]) / 255
    maps, masks = (thumbnails - thumbnails.mean(axis=0)).swapaxes(0, 1)
    if min(maps.std(), masks.std()) < _MIN_MAP_DEVIATION:
        return None
    correlation = float((maps * masks).mean() / (maps.std() * masks.std()))
    if len(sketches) >= _MIN_COUNT_FOR_CONTENT and abs(correlation) < _MIN_MASK_CORRELATION:
        return f"they match the masks no better than chance (correlation {correlation:.2f})"
    reshaped_count = sum(
        abs(elongation(one.map_shape) - elongation(one.mask_shape)) > 0.1 for one in sketches
    )
    has_own_sizes = len({sketch.map_shape for sketch in sketches}) > 1
    if has_own_sizes and reshaped_count > len(sketches) / 3 and correlation < 2 * _MIN_MASK_CORRELATION:
        return f"{reshaped_count} of {len(sketches)} differ from their masks in aspect ratio and in content"
    return None
