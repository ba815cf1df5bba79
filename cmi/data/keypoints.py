"""Counts the keypoints that two images share under one affine transform."""

from typing import NamedTuple

import cv2
import numpy as np

MIN_IMAGE_SIDE = 128
"""Smaller images have too little detail for keypoints."""
_SIDE, _MAX_KEYPOINTS, _MIN_KEYPOINTS = 192, 400, 60
_MAX_DISTANCE_RATIO, _MAX_ERROR_PIXELS = 0.8, 4


class Keypoints(NamedTuple):
    positions: np.ndarray
    descriptors: np.ndarray


def detect_keypoints(rgb: np.ndarray) -> Keypoints | None:
    """ORB features. None if the image is too small or too smooth for a failure to match to mean anything."""
    if min(rgb.shape[:2]) < MIN_IMAGE_SIDE:
        return None
    grey = cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    detector = cv2.ORB.create(_MAX_KEYPOINTS, nlevels=4, edgeThreshold=16, fastThreshold=7)
    keypoints, descriptors = detector.detectAndCompute(grey, None)
    if len(keypoints) < _MIN_KEYPOINTS:
        return None
    return Keypoints(np.asarray(cv2.KeyPoint.convert(keypoints)), descriptors)


def count_inliers(first: Keypoints, second: Keypoints) -> int:
    candidates = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(first.descriptors, second.descriptors, 2)
    # One match per target, or a transform that collapses the image to a point would explain them all.
    matches = {
        best.trainIdx: best.queryIdx
        for best, runner_up in candidates
        if best.distance < _MAX_DISTANCE_RATIO * runner_up.distance
    }
    if len(matches) < 6:
        return 0
    _, inliers = cv2.estimateAffine2D(
        first.positions[list(matches.values())],
        second.positions[list(matches)],
        ransacReprojThreshold=_MAX_ERROR_PIXELS,
        maxIters=500,
    )
    return 0 if inliers is None else int(inliers.sum())
