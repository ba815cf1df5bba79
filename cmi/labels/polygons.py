"""Polygons derived from a full mask."""

import cv2
import numpy as np

MOST_CORNERS = 12
# Of the largest object's area. Nobody would outline a smaller speck.
_SPECK = 0.01
# How far a corner strays, as a share of its object's size.
_UNSTEADINESS = 0.005


def derive_polygons(mask: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    """The corners around each object, as x and y. Holes are filled, as a polygon has none."""
    outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    areas = [cv2.contourArea(outline) for outline in outlines]
    polygons, least = [], _SPECK * max(areas, default=0)
    for outline, area in zip(outlines, areas, strict=True):
        if area >= least:
            corners = cv2.approxPolyDP(outline, 0.002 * cv2.arcLength(outline, True), True)[:, 0]
            if len(corners) < 3:
                corners = cv2.boxPoints(cv2.minAreaRect(outline))
            corners = _simplify(corners.astype(np.float64))
            corners = corners + random.normal(0, _UNSTEADINESS * area**0.5, corners.shape)
            polygons.append(corners.clip(0, np.subtract(mask.shape[::-1], 1)).round(1))
    return polygons


def _simplify(corners: np.ndarray) -> np.ndarray:
    """Drop the corner whose loss changes the area least, until few enough are left."""
    while len(corners) > MOST_CORNERS:
        back, ahead = np.roll(corners, 1, axis=0) - corners, np.roll(corners, -1, axis=0) - corners
        areas = np.abs(back[:, 0] * ahead[:, 1] - back[:, 1] * ahead[:, 0])
        corners = np.delete(corners, areas.argmin(), axis=0)
    return corners
