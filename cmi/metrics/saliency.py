"""MAE, S-measure, F-measure and E-measure, equal to PySODMetrics'.

All follow from how many pixels of each grey level lie on and off the object in each of
S-measure's four quadrants, so an image is read once and the rest is arithmetic on 2,048 counts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from cmi.metrics.boundary import compute_boundary_iou
from cmi.metrics.weighted_f import weighted_f_measure

EPS = float(np.spacing(1))
BETA_SQUARED = 0.3
CURVES = ("f", "e", "precision", "recall")
# Reproducing PySODMetrics' rounding in two degenerate cases takes a float64 copy of the map.
_MAX_EMULATED_PIXELS = 16_000_000
Quadrant = tuple[slice, slice]


@dataclass(frozen=True)
class ImageScores:
    values: dict[str, float]
    curves: np.ndarray
    """Those of CURVES, by threshold from 0 to 255."""


def score_image(
    prediction: np.ndarray, mask: np.ndarray, weighted_f: bool = False, boundary_iou: bool = False
) -> ImageScores:
    """Score an 8-bit map, at the mask's size, against a mask of 0 and 255.

    A second channel of `mask` is 0 on void pixels, whose predictions then affect no score.
    """
    mask, valid = _split_void(mask)
    if prediction.shape != mask.shape:
        prediction = cv2.resize(prediction, mask.shape[::-1], interpolation=cv2.INTER_LINEAR)
    quadrants = _quadrants(mask)
    by_quadrant = np.stack([_count(prediction, mask, valid, quadrant) for quadrant in quadrants])
    counts = by_quadrant.sum(axis=0)
    off, on = counts
    pixels = counts.sum()
    levels = _stretched_levels(off + on)

    mean = (off + on) @ levels / pixels
    if mask.size <= _MAX_EMULATED_PIXELS and np.abs(levels - 2 * mean).min() < 1e-9:
        # A level sits on the threshold, so rounding decides.
        mean = levels[prediction if valid is None else prediction[valid > 0]].mean()
    adaptive = counts[:, levels >= min(2 * mean, 1)].sum(axis=1, keepdims=True)
    bins = (levels * 255).astype(np.uint8)
    selected = np.stack([np.bincount(bins, side, 256)[::-1].cumsum()[::-1] for side in counts])
    # The adaptive threshold rides along as a 257th.
    false, true = np.concatenate([selected, adaptive], axis=1)
    f, e = _f_measure(true, false, on.sum()), _e_measure(true, false, on.sum(), pixels)

    if on.sum() in (0, pixels):
        s_measure = mean if on.any() else 1 - mean
    else:
        region = sum(
            part.sum() / pixels * _similarity(part, levels, quadrant, mask.shape)
            for part, quadrant in zip(by_quadrant, quadrants, strict=True)
            if part.any()
        )
        objectness = (_objectness(on, levels) + _objectness(off, 1 - levels)) / pixels
        s_measure = max(0, (objectness + region) / 2)

    mae = (off @ levels + on @ (1 - levels)) / pixels
    values = {"s_measure": s_measure, "mae": mae, "f_adaptive": f[256], "e_adaptive": e[256]}
    values |= {"f_mean": f[:256].mean(), "e_mean": e[:256].mean()}
    curves = np.stack([f, e, true / np.maximum(true + false, 1), true / max(on.sum(), 1)])[:, :256]
    if weighted_f:
        values["f_weighted"] = weighted_f_measure(prediction, levels, mask, valid)
    if boundary_iou:
        values["boundary_iou"] = compute_boundary_iou(prediction, mask, valid)
    return ImageScores({name: float(value) for name, value in values.items()}, curves)


def score_strokes(prediction: np.ndarray, strokes: np.ndarray) -> ImageScores:
    """Against a mask and the pixels on which it is known: the mean probability of the right class.

    Object and background count alike, however long their strokes are.
    """
    known = strokes[..., 1] > 0
    on, values = strokes[..., 0][known] > 0, prediction[known] / 255
    right = [side.mean() for side in (values[on], 1 - values[~on]) if side.size]
    return ImageScores({"stroke_accuracy": float(np.mean(right or [0.5]))}, np.zeros((len(CURVES), 256)))


def summarise(images: Sequence[ImageScores]) -> dict[str, float]:
    """A set's scores. Maximum F and E are those of the curve averaged over images."""
    scores: dict[str, float] = {"images": len(images)}
    scores |= {name: float(np.mean([image.values[name] for image in images])) for name in images[0].values}
    if "f_mean" not in scores:
        return scores
    curves = mean_curves(images)
    return scores | {"f_max": float(curves["f"].max()), "e_max": float(curves["e"].max())}


def mean_curves(images: Sequence[ImageScores]) -> dict[str, np.ndarray]:
    total = sum((image.curves for image in images), np.zeros((len(CURVES), 256)))
    return dict(zip(CURVES, total / len(images), strict=True))


def _split_void(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The object without its void pixels, and the valid pixels unless that is all or none of them."""
    if mask.ndim == 2:
        return mask, None
    foreground, valid = cv2.split(mask)
    return cv2.bitwise_and(foreground, valid), valid if 0 < cv2.countNonZero(valid) < valid.size else None


def _quadrants(mask: np.ndarray) -> list[Quadrant]:
    """Cut just past the object's centroid."""
    cuts = []
    for axis in (1, 0):
        weights = cv2.reduce(mask, axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel().astype(np.int64)
        cut = round(int(weights @ np.arange(len(weights))) / max(int(weights.sum()), 1)) + 1
        cuts.append((slice(0, cut), slice(cut, None)))
    return [(rows, columns) for rows in cuts[0] for columns in cuts[1]]


def _count(
    prediction: np.ndarray, mask: np.ndarray, valid: np.ndarray | None, quadrant: Quadrant
) -> np.ndarray:
    """2 × 256: the quadrant's valid pixels of each level off and on the object."""
    if mask[quadrant].size == 0:
        return np.zeros((2, 256))
    planes, counted = [mask[quadrant], prediction[quadrant]], None if valid is None else valid[quadrant]
    return cv2.calcHist(planes, [0, 1], counted, [2, 256], [0, 256, 0, 256]).astype(np.float64)


def _stretched_levels(histogram: np.ndarray) -> np.ndarray:
    """The value of each grey level once the map is stretched to [0, 1]."""
    levels = np.arange(256) / 255
    low, high = levels[np.flatnonzero(histogram)[[0, -1]]]
    return levels if low == high else ((levels - low) / (high - low)).clip(0, 1)


def _f_measure(true: np.ndarray, false: np.ndarray, area: float) -> np.ndarray:
    return (1 + BETA_SQUARED) * true / np.maximum(BETA_SQUARED * area + true + false, EPS)


def _e_measure(true: np.ndarray, false: np.ndarray, area: float, pixels: float) -> np.ndarray:
    chosen = true + false
    if area in (0, pixels):
        total = chosen if area else pixels - chosen
    else:
        total = np.zeros_like(true)
        rejected = pixels - area - false
        for predicted, actual, count in ((1, 1, true), (1, 0, false), (0, 1, area - true), (0, 0, rejected)):
            a, b = predicted - chosen / pixels, actual - area / pixels
            total += count * (2 * a * b / (a * a + b * b + EPS) + 1) ** 2 / 4
    return total / (pixels - 1 + EPS)


def _objectness(histogram: np.ndarray, values: np.ndarray) -> float:
    """How high and how even the values on one side of the mask are, times that side's area."""
    area = histogram.sum()
    mean = histogram @ values / area
    deviation = np.sqrt(histogram @ (values - mean) ** 2 / max(area - 1, 1))
    return area * 2 * mean / (mean**2 + 1 + deviation + EPS)


def _similarity(counts: np.ndarray, levels: np.ndarray, quadrant: Quadrant, shape: tuple[int, ...]) -> float:
    """Structural similarity of map and mask within one quadrant."""
    off, on = counts
    histogram, pixels = off + on, counts.sum()
    if np.count_nonzero(counts) == 1:
        # Both are flat, which scores 1. PySODMetrics gives 0 when the mean of the flat map
        # rounds away from its value, and published scores include that.
        value = levels[histogram.argmax()]
        if value in (0, 1) or math.prod(shape) > _MAX_EMULATED_PIXELS:
            return 1.0
        return float(np.full(shape, value)[quadrant].mean() == value)
    map_mean, mask_mean = histogram @ levels / pixels, on.sum() / pixels
    centred = levels - map_mean
    variances = histogram @ centred**2 + pixels * mask_mean * (1 - mask_mean)
    covariance = (on * (1 - mask_mean) - off * mask_mean) @ centred
    agreement = 4 * map_mean * mask_mean * covariance / (pixels - 1)
    return agreement / ((map_mean**2 + mask_mean**2) * variances / (pixels - 1) + EPS)
