"""Weighted F-measure (Margolin et al., CVPR 2014). It needs every pixel, so it is on request."""

from itertools import product

import cv2
import numpy as np

TILE_SIDE = 1280
# A pixel's weight depends on its distance d to the object through 2^(-d/5), which is below 1e-9 beyond this.
_HALO = 160


def weighted_f_measure(
    prediction: np.ndarray, levels: np.ndarray, mask: np.ndarray, valid: np.ndarray | None = None
) -> float:
    """`levels` maps the 8-bit `prediction` to [0, 1]. Pixels where `valid` is 0 have no error.

    It is summed over tiles, since it takes about 50 bytes a pixel.
    """
    area = cv2.countNonZero(mask)
    if not area:
        return 0.0
    missed = spurious = 0.0
    for top, left in product(*(range(0, side, TILE_SIDE) for side in mask.shape)):
        padded = tuple(slice(max(start - _HALO, 0), start + TILE_SIDE + _HALO) for start in (top, left))
        core = tuple(slice(min(start, _HALO), min(start, _HALO) + TILE_SIDE) for start in (top, left))
        foreground = mask[padded] > 0
        error = np.abs(levels[prediction[padded]] - foreground)
        if valid is not None:
            error[valid[padded] == 0] = 0
        weighted, foreground = _weight_errors(error, foreground)[core], foreground[core]
        missed += weighted[foreground].sum()
        spurious += weighted[~foreground].sum()
    found = area - missed
    return float(2 * found / (area + found + spurious))


def _weight_errors(error: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    # SciPy is slow to import, and no other score needs it.
    from scipy.ndimage import distance_transform_edt

    if not foreground.any():
        return 2 * error
    distance, nearest = distance_transform_edt(~foreground, return_indices=True)
    # On the object an error is forgiven as far as its neighbours are right.
    smoothed = cv2.GaussianBlur(error[tuple(nearest)], (7, 7), 5, borderType=cv2.BORDER_CONSTANT)
    # Off the object an error counts up to double with distance.
    return np.where(foreground, np.minimum(error, smoothed), error * (2 - np.exp2(-distance / 5)))
