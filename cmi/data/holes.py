"""Finds and fills the pixels of a depth map that have no measurement.

Only comparisons, reductions, pooling and resizing are used, so that an ONNX graph can hold every step.
"""

import cv2
import numpy as np

# The largest float16 and uint16, and a lower bound for renderers' background values such as 1e10.
_FLOAT16_MAX, _UINT16_MAX, _FAR_PLANE = 65504, 65535, 1e9
_NEIGHBOURS = np.ones((3, 3), np.uint8)
_FILL_WINDOW = np.ones((5, 5), np.uint8)
# A hole that contains a whole cell of a grid this coarse is sky or background out of range.
_COARSEST_GRID = 6


def is_normalised(depth: np.ndarray) -> bool:
    """Whether values are levels of a display range, as opposed to a sensor's units."""
    if depth.dtype == np.uint8:
        return True
    minimum, maximum = float(depth.min()), float(depth.max())
    if depth.dtype != np.uint16:
        return minimum == 0 and maximum in (1, 255)
    if maximum <= 255:
        return True
    if minimum > 1 or maximum < 65000:
        return False
    # A raw map has both extremes too if they mark holes, but no values close to them.
    return bool(((depth > 0) & (depth < 300)).any() and ((depth > 32768) & (depth < _UINT16_MAX)).any())


def find_measured_pixels(depth: np.ndarray) -> np.ndarray | None:
    """1 where a pixel is measured and 0 in holes. None if there are no holes."""
    if is_normalised(depth):
        if cv2.countNonZero(depth) == depth.size or _is_zero_a_level(depth):
            return None
        return (depth != 0).view(np.uint8)
    measured = (depth != 0) & (depth != _UINT16_MAX)
    if depth.dtype.kind == "f":
        measured &= (np.abs(depth) < _FAR_PLANE) & (depth != _FLOAT16_MAX)  # False for NaN.
    return None if measured.all() else measured.view(np.uint8)


def fill_holes(nearness: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Give each hole the farthest value around it. `nearness` is float32 in [0, 1].

    Holes lie in the shadow of near objects, so the background is the likely value, and a hole can never
    appear as an object. A min-pooling pyramid carries the farthest value across holes of any size.
    """
    no_value = np.float32(2)
    pyramid = [np.where(missing, no_value, nearness)]
    while len(pyramid[-1]) > _COARSEST_GRID and pyramid[-1].max() == no_value:
        pooled = cv2.erode(pyramid[-1], np.ones((2, 2), np.uint8), anchor=(0, 0))
        pyramid.append(np.ascontiguousarray(pooled[::2, ::2]))
    filled = pyramid.pop()
    filled[filled == no_value] = 0
    for level in reversed(pyramid):
        height, width = level.shape
        parents = cv2.resize(filled, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)[:height, :width]
        is_hole = level == no_value
        np.copyto(level, parents, where=is_hole)
        np.copyto(level, cv2.erode(level, _FILL_WINDOW), where=is_hole)
        filled = level
    return filled


def _is_zero_a_level(depth: np.ndarray) -> bool:
    """In a min-max normalised map zero is the end of the range, and its neighbours are close to it."""
    maximum = float(depth.max())
    levels = depth if depth.dtype == np.uint8 else cv2.convertScaleAbs(depth, alpha=255 / (maximum or 1))
    is_zero = (depth == 0).view(np.uint8)
    counts = cv2.calcHist([levels], [0], 1 - is_zero, [256], [0, 256]).ravel()
    used = np.flatnonzero(counts)
    if len(used) <= 1:
        return True  # Zero against one other level is the whole scene.
    # A map with few layers, as from a light field, has large steps everywhere.
    max_step = max(12, 2 * used[-1] / len(used)) if len(used) >= 6 else 12
    if used[0] > max_step:
        return False
    border = levels[cv2.dilate(is_zero, _NEIGHBOURS) > is_zero]
    mean = counts @ np.arange(256) / counts.sum()
    return bool(np.mean(border <= min(max(max_step, mean / 4), max(mean / 2, used[0]))) > 0.25)
