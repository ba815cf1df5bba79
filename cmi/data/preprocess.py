"""The one way from decoded images to the network's input, for training, scoring and prediction."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from cmi.config.data import DepthEncoding
from cmi.data.holes import fill_holes, find_measured_pixels, is_normalised
from cmi.data.images import BadImage, Picture, turn_upright

DEPTH_MAX = 65535
# Values beyond the 1st and 99th percentiles get at most this fraction of the range between them.
_TAIL_WIDTH = 0.2
# The nearest 75% and 90% of the pixels get at least these fractions of the range.
_MIN_RANGE_BY_QUANTILE = {0.75: 0.4, 0.9: 0.6}


@dataclass(frozen=True)
class Inputs:
    rgb: np.ndarray
    """size × size × 3, in 8 bits."""
    second: np.ndarray
    """Depth at that size, in 16 bits, stretched to the full range with near bright. Or the left view."""
    shape: tuple[int, int]
    """Height and width of the map to make."""


def resize(pixels: np.ndarray, size: int) -> np.ndarray:
    shrinks = min(pixels.shape[:2]) >= size
    return cv2.resize(pixels, (size, size), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def resize_strokes(scribble: np.ndarray, size: int) -> np.ndarray:
    """A pixel has a class if strokes of that class alone cross it, so none fades, spreads or mixes."""
    height, width = np.maximum(scribble.shape, size)
    scribble = cv2.resize(scribble, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    rows, columns = np.nonzero(scribble)
    small = np.zeros((size, size), np.uint8)
    cells = ((rows + 0.5) * size / height).astype(int), ((columns + 0.5) * size / width).astype(int)
    np.bitwise_or.at(small, cells, scribble[rows, columns])
    return small % 3


def elongation(shape: tuple[int, ...]) -> float:
    """Positive for a wide image, negative for a tall one."""
    return math.log(shape[1] / shape[0])


def align(companion: Picture, photo: Picture) -> np.ndarray:
    """A depth map or mask, turned the way its photo is.

    Tools that ignore EXIF make them for the photo as stored, which shows in their proportions.
    """
    own, photos = elongation(companion.shape), elongation(photo.shape)
    if own * photos >= 0 or min(abs(own), abs(photos)) < 0.02:
        return companion.pixels
    if photo.orientation >= 5 and companion.orientation == 1:
        return turn_upright(companion.pixels, photo.orientation)
    raise BadImage(
        f"is {companion.shape[1]}x{companion.shape[0]} and its RGB image {photo.shape[1]}x{photo.shape[0]} "
        f"(EXIF orientation {photo.orientation}), so one is rotated by 90 degrees. Save both upright."
    )


def resize_measured(depth: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Averages of measured pixels alone in float32, and a boolean mask of any pixels with too few."""
    measured = find_measured_pixels(depth)
    if measured is None:
        return resize(depth.astype(np.float32), size), None
    total = resize(cv2.copyTo(depth, measured).astype(np.float32), size)
    coverage = resize(measured.astype(np.float32), size)
    # Sparse maps, as from a lidar, would lose every measurement to a fixed threshold.
    min_coverage = max(min(0.5, float(coverage.mean()) / 2), 1e-4)
    missing = coverage < min_coverage
    total /= np.maximum(coverage, min_coverage, out=coverage)
    return total, missing if missing.any() else None


def normalise_depth(depth: np.ndarray, size: int, encoding: DepthEncoding = "distance") -> np.ndarray:
    """size x size in 16 bits, with near bright and holes filled.

    The result is invariant to the scale and offset of the values, so a sensor's millimetres and an 8-bit
    export of them give the same input. Taking the reciprocal of raw distances would break that.
    """
    values, missing = resize_measured(depth, size)
    if missing is not None and missing.all():
        return np.zeros((size, size), np.uint16)
    if encoding == "inverse_depth":
        np.negative(values, out=values)
    measured = values.ravel() if missing is None else values[~missing]
    minimum, maximum = float(measured.min()), float(measured.max())
    if maximum - minimum <= 1e-5 * max(abs(minimum), abs(maximum)):
        values.fill(1)
    else:
        # 17 divides none of the usual sizes, so the sample covers every column.
        ordered = np.sort(measured[:: 17 if measured.size > 16_384 else 1])
        if missing is not None:
            values[missing] = maximum
        # Raw disparity has the form of 1 / distance already.
        may_bend = encoding == "distance" or is_normalised(depth)
        _convert_to_nearness(values, ordered, maximum - minimum, may_bend)
    if missing is not None:
        values = fill_holes(values, missing)
    if values.min() == values.max():
        return np.zeros((size, size), np.uint16)
    return cv2.addWeighted(values, DEPTH_MAX, values, 0, 0, dtype=cv2.CV_16U)


def _convert_to_nearness(
    distance: np.ndarray, ordered: np.ndarray, full_range: float, may_bend: bool
) -> None:
    """A decreasing map to [0, 1], in place. `ordered` is a sorted sample of the measured distances."""

    def get_quantile(quantile: float) -> float:
        return float(ordered[round(quantile * (ordered.size - 1))])

    low = get_quantile(0.01)
    spread = max(get_quantile(0.99) - low, 1e-6 * full_range)
    # x / (x + bend * (1 - x)) is the form that 1 / distance takes after scaling, with bend = near / far.
    # Here `bend` comes from the histogram, and is 1 (linear) unless a far background takes most of the range.
    bend = 1.0
    for quantile, min_range in _MIN_RANGE_BY_QUANTILE.items():
        if may_bend and 1e-4 < (fraction := (get_quantile(quantile) - low) / spread) < min_range:
            bend = min(bend, fraction / (1 - fraction) * (1 - min_range) / min_range)

    values = distance.reshape(-1)
    values -= low
    values /= spread
    # Tails are compressed and not clipped, since a small object or a pothole may lie wholly in one.
    near, far = np.flatnonzero(values < 0), np.flatnonzero(values > 1)
    near_tail, far_tail = values[near] / bend, (values[far] - 1) * bend
    if bend != 1:
        values[near] = 0
        values /= values * (1 - bend) + bend
    values[near] = near_tail / (1 - near_tail / _TAIL_WIDTH)
    values[far] = 1 + far_tail / (1 + far_tail / _TAIL_WIDTH)
    nearest, farthest = values.min(), values.max()
    values -= farthest
    values /= nearest - farthest
