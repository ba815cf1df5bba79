"""Semi-global matching of two grey views whose rows line up.

OpenCV's StereoSGBM compares brightness, which fails between spectra, and takes no costs of ours.
"""

import cv2
import numpy as np

_CENSUS_RADIUS, _WINDOW = 2, 3
_BITS = ((2 * _CENSUS_RADIUS + 1) ** 2 - 1) * _WINDOW**2
# Penalties for a step of one pixel and for a jump. A jump is cheaper across an edge of about this contrast.
_STEP, _JUMP, _CONTRAST = int(0.3 * _BITS), int(2.5 * _BITS), 25
# A pattern with dark and bright swapped matches too, at this extra cost.
_INVERSION = int(0.05 * _BITS)
# Patches of disparity below this share of the image are noise.
_SPECK = 6e-4


def match_both(
    left: np.ndarray, right: np.ndarray, low: int, high: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each view: disparities from `low` to `high`, and where the other view confirms them."""
    costs = _costs(left, right, low, high)
    of_right = np.full_like(costs, _BITS // 3)
    for level, (ours, theirs) in enumerate(_overlaps(left.shape[1], low, high)):
        of_right[:, level, theirs] = costs[:, level, ours]
    first, second = (
        _cheapest(_aggregate(own, view)) + low for own, view in ((costs, left), (of_right, right))
    )
    return [(first, _confirmed(first, second, -1)), (second, _confirmed(second, first, 1))]


def fill(disparity: np.ndarray, confirmed: np.ndarray) -> np.ndarray:
    """What one view alone sees lies behind something, so a gap takes the farther of its two ends."""
    width = disparity.shape[1]
    columns = np.arange(width)
    before = np.maximum.accumulate(np.where(confirmed, columns, -1), axis=1)
    after = np.minimum.accumulate(np.where(confirmed, columns, width)[:, ::-1], axis=1)[:, ::-1]
    padded = np.pad(disparity, ((0, 0), (1, 1)), constant_values=np.inf)
    filled = np.minimum(*(np.take_along_axis(padded, end + 1, axis=1) for end in (before, after)))
    rows = np.flatnonzero(confirmed.any(axis=1))
    return filled[rows[np.searchsorted(rows, np.arange(len(filled))).clip(max=len(rows) - 1)]]


def _overlaps(width: int, low: int, high: int) -> list[tuple[slice, slice]]:
    """For each disparity, the columns of the left view and of the right that show the same."""
    return [
        (slice(max(shift, 0), width + min(shift, 0)), slice(max(-shift, 0), width - max(shift, 0)))
        for shift in range(low, high + 1)
    ]


def _census(grey: np.ndarray) -> np.ndarray:
    """A bit for each neighbour that is brighter."""
    height, width = grey.shape
    padded, bits = np.pad(grey, _CENSUS_RADIUS, "edge"), np.zeros(grey.shape, np.uint32)
    for row, column in np.ndindex(2 * _CENSUS_RADIUS + 1, 2 * _CENSUS_RADIUS + 1):
        bits <<= 1
        bits |= padded[row : row + height, column : column + width] > grey
    return bits


def _costs(left: np.ndarray, right: np.ndarray, low: int, high: int) -> np.ndarray:
    """Rows × disparities × columns. Outside the other view, the cost is that of a poor match."""
    ours, theirs = _census(left), _census(right)
    costs = np.full((len(left), high - low + 1, left.shape[1]), _BITS // 3, np.int16)
    for level, (here, there) in enumerate(_overlaps(left.shape[1], low, high)):
        differing = np.bitwise_count(ours[:, here] ^ theirs[:, there])
        cost = cv2.boxFilter(differing, cv2.CV_16S, (_WINDOW, _WINDOW), normalize=False)
        np.minimum(cost, _BITS + _INVERSION - cost, out=costs[:, level, here])
    return costs


def _aggregate(costs: np.ndarray, grey: np.ndarray) -> np.ndarray:
    """The costs of the best paths from all four sides (Hirschmüller, 2008)."""
    total = _down_and_up(costs, grey)
    total += _turned(_down_and_up(_turned(costs), grey.T))
    return total


def _turned(volume: np.ndarray) -> np.ndarray:
    """Rows and columns swapped."""
    turned = np.empty(volume.shape[::-1], volume.dtype)
    for level in range(volume.shape[1]):
        cv2.transpose(volume[:, level], turned[:, level])
    return turned


def _down_and_up(costs: np.ndarray, grey: np.ndarray) -> np.ndarray:
    contrast = np.abs(np.diff(grey.astype(np.float32), axis=0))
    jumps = np.ascontiguousarray(_STEP + (_JUMP - _STEP) * np.exp(-contrast / _CONTRAST), np.int16)
    total = np.zeros_like(costs)
    for way in (slice(None), slice(None, None, -1)):
        path = costs[way][0].copy()
        total[way][0] += path
        for cost, jump, row in zip(costs[way][1:], jumps[way], total[way][1:], strict=True):
            path -= path.min(axis=0)
            reached = np.minimum(path, jump)
            path += _STEP
            np.minimum(reached[1:], path[:-1], out=reached[1:])
            np.minimum(reached[:-1], path[1:], out=reached[:-1])
            path = np.add(reached, cost, out=reached)
            row += path
    return total


def _cheapest(total: np.ndarray) -> np.ndarray:
    """The level of least cost, to a fraction of one by the parabola through its neighbours."""
    levels = total.shape[1]
    least = total.min(axis=1, keepdims=True)
    best = ((total == least) * np.arange(levels, dtype=np.int16)[:, None]).max(axis=1, keepdims=True)
    below, above = (
        np.take_along_axis(total, (best + step).clip(0, levels - 1), 1) - least for step in (-1, 1)
    )
    return (best + (below - above) / np.maximum(2 * (below + above), 1, dtype=np.float32))[:, 0].astype(
        np.float32
    )


def _confirmed(own: np.ndarray, other: np.ndarray, sign: int) -> np.ndarray:
    width = own.shape[1]
    partners = np.rint(np.arange(width) + sign * own).astype(np.intp)
    agrees = np.abs(own - np.take_along_axis(other, partners.clip(0, width - 1), axis=1)) <= 1
    none = np.iinfo(np.int16).min
    sixteenths = np.where(agrees & (partners >= 0) & (partners < width), 16 * own, none).astype(np.int16)
    cv2.filterSpeckles(sixteenths, none, round(_SPECK * own.size), 20)
    return sixteenths != none
