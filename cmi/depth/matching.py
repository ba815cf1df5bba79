"""Disparity from two colour views that nobody has calibrated or rectified."""

import math
from typing import Literal

import cv2
import numpy as np

from cmi.depth import dense
from cmi.depth.alignment import Alignment, Unmatched
from cmi.depth.files import fit

View = Literal["left", "right"]

# Larger views are matched at this many pixels, which bounds time and memory whatever their size.
WORKING_PIXELS = 640 * 360
SMALLEST_SIDE, MOST_ELONGATION = 48, 4
# Of the width, for either sign.
MOST_DISPARITY = 0.3
# Of the pixels.
LEAST_CONFIRMED = 0.25
_SURVEY_WIDTH = 160


def disparity(
    left: np.ndarray,
    right: np.ndarray,
    view: View = "left",
    level: bool = False,
    output_shape: tuple[int, int] | None = None,
) -> np.ndarray:
    """For each pixel of one RGB view, its column in the left view less that in the right, in its own pixels.

    A rotation between the cameras adds a slope from top to bottom, which `level` takes out.
    `output_shape` is the view's size in its file, if it was decoded at a reduced size.
    """
    is_right = view == "right"
    height, width = (right if is_right else left).shape[:2]
    if (
        min(*left.shape[:2], *right.shape[:2]) < SMALLEST_SIDE
        or max(height / width, width / height) > MOST_ELONGATION
    ):
        raise Unmatched(
            f"has a side below {SMALLEST_SIDE} px, or one over {MOST_ELONGATION} times the other."
        )
    if abs(math.log(left.shape[1] / left.shape[0] * right.shape[0] / right.shape[1])) > 0.02:
        raise Unmatched("has views of different proportions. Crop them alike.")
    scale = min(1, math.sqrt(WORKING_PIXELS / (height * width)))
    shape = round(height * scale), round(width * scale)
    greys = [cv2.cvtColor(fit(one, shape), cv2.COLOR_RGB2GRAY) for one in (left, right)]
    alignment = Alignment.of(*greys)
    first, second = alignment.straighten(greys[0], False), alignment.straighten(greys[1], True)
    found, confirmed = dense.match_both(first, second, *_range(first, second))[is_right]
    _require_confirmed(confirmed)
    found = alignment.restore(cv2.medianBlur(dense.fill(found, confirmed), 5), is_right)
    if level:
        found -= alignment.rotation * (np.arange(shape[0])[:, None] - shape[0] / 2)
    output_shape = output_shape or (height, width)
    return _enlarged(found, output_shape) * np.float32(output_shape[1] / shape[1])


def _range(left: np.ndarray, right: np.ndarray) -> tuple[int, int]:
    """From a search of all disparities in small views. Features alone would miss a plain object."""
    height, width = left.shape
    scale = min(1, _SURVEY_WIDTH / width)
    shape, reach = (round(height * scale), round(width * scale)), round(MOST_DISPARITY * width * scale)
    found, confirmed = dense.match_both(fit(left, shape), fit(right, shape), -reach, reach)[0]
    _require_confirmed(confirmed)
    low, high = np.percentile(found[confirmed], (0.2, 99.8))
    return math.floor((low - 2) / scale), math.ceil((high + 2) / scale)


def _require_confirmed(confirmed: np.ndarray) -> None:
    if (share := confirmed.mean()) < LEAST_CONFIRMED:
        raise Unmatched(f"has views that agree on only {share:.0%} of their pixels.")


def _enlarged(values: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Smoothly within a surface, and with no values in between at its edge."""
    smooth, blocky = (
        cv2.resize(values, shape[::-1], interpolation=how)
        for how in (cv2.INTER_LINEAR, cv2.INTER_NEAREST_EXACT)
    )
    return np.where(np.abs(smooth - blocky) < 0.5, smooth, blocky)
