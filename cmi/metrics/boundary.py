"""Boundary IoU (Cheng et al., CVPR 2021), which scores only the band inside each outline."""

import math

import cv2
import numpy as np

BAND_FRACTION = 0.02
"""Width of the band, as a fraction of the image diagonal."""


def compute_boundary_iou(prediction: np.ndarray, mask: np.ndarray, valid: np.ndarray | None = None) -> float:
    """Takes an 8-bit map, which is stretched and cut at 0.5, and a mask of 0 and 255. Both empty scores 1.

    Pixels where `valid` is 0 are void. They are not counted, and are background in both masks, so that
    what is predicted on them cannot move a band.
    """
    if prediction.shape != mask.shape:
        prediction = cv2.resize(prediction, mask.shape[::-1], interpolation=cv2.INTER_LINEAR)
    low, high = cv2.minMaxLoc(prediction, valid)[:2]
    if low == high:  # A constant map is not stretched.
        low, high = 0, 255
    foreground = cv2.threshold(prediction, math.ceil((low + high) / 2) - 1, 255, cv2.THRESH_BINARY)[1]
    if valid is not None:
        foreground, mask = cv2.bitwise_and(foreground, valid), cv2.bitwise_and(mask, valid)
    band_width = max(1, round(BAND_FRACTION * math.hypot(*mask.shape)))
    left, top, width, height = cv2.boundingRect(cv2.bitwise_or(foreground, mask))
    if not width:
        return 1.0
    box = np.s_[top : top + height, left : left + width]
    predicted_band, true_band = (_extract_band(one[box], band_width) for one in (foreground, mask))
    intersection = cv2.countNonZero(cv2.bitwise_and(predicted_band, true_band))
    return intersection / cv2.countNonZero(cv2.bitwise_or(predicted_band, true_band))


def _extract_band(region: np.ndarray, band_width: int) -> np.ndarray:
    """The region less its erosion by a square. The image border counts as outline, as in the paper's code."""
    kernel = np.ones((2 * band_width + 1,) * 2, np.uint8)
    return cv2.subtract(region, cv2.erode(region, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=0))
