"""How hard an image is: its object is like its background, and unlike itself."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from cmi.data.input_format import InputFormat
from cmi.data.inspection import inspect
from cmi.data.layout import Roots, Sample
from cmi.data.preprocess import resize
from cmi.data.problems import Problem

# The paper's pool of difficult images.
HARD_SHARE = 1800 / 7600
_SIDE, _BINS = 128, 8


class Traits(NamedTuple):
    global_contrast: float
    """The chi-square distance between the object's and the background's colour histograms, 0 to 1."""
    interior_contrast: float
    """The entropy of the object's histogram, in bits."""
    size: float
    """The object's share of the image."""


def traits(photo: np.ndarray, mask: np.ndarray) -> Traits:
    small, inside = resize(photo, _SIDE), resize(mask, _SIDE) > 127
    on, off = (
        cv2.calcHist([small], [0, 1, 2], side.view(np.uint8), [_BINS] * 3, [0, 256] * 3).ravel()
        / max(side.sum(), 1)
        for side in (inside, ~inside)
    )
    distance = ((on - off) ** 2 / np.maximum(on + off, 1e-12)).sum() / 2
    entropy = (on[on > 0] * np.log2(1 / on[on > 0])).sum()
    return Traits(float(distance), float(entropy), np.count_nonzero(mask) / mask.size)


def read_traits(
    root: Roots, sample: Sample, problems: list[Problem], input_format: InputFormat | None = None
) -> Traits:
    decoded = inspect(root, Sample(sample.name, sample.rgb, None, sample.mask), _SIDE, problems, input_format)
    return traits(decoded.photo, decoded.parts["mask"]) if decoded else Traits(0, 0, 0)


def hardest(images: Sequence[Traits]) -> np.ndarray:
    """The pool of difficult images. The two contrasts have no common unit, so their ranks are added."""
    apart, within, _ = np.transpose(images)
    ease = np.searchsorted(np.sort(apart), apart) - np.searchsorted(np.sort(within), within)
    pool = np.zeros(len(images), bool)
    pool[np.argsort(ease, kind="stable")[: round(HARD_SHARE * len(images))]] = True
    return pool
