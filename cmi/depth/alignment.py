"""Finds how two uncalibrated views are out of line, from matched features."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from cmi.errors import UserError

FEWEST_MATCHES = 15
# Of the height. Features further apart than this are not taken for the same.
MOST_OFFSET = 0.15
_TRIES = 300


class Unmatched(UserError):
    """Says why a pair has no disparity; the caller knows which pair it is."""


def matched_features(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions, N × 2 in each grey view, of SIFT features that are clearly each other's."""
    sift, equalise = cv2.SIFT.create(2000, contrastThreshold=0.02), cv2.createCLAHE(2, (4, 4)).apply
    (points, ours), (others, theirs) = (sift.detectAndCompute(equalise(view), None) for view in (left, right))
    if min(len(points), len(others)) < 2:
        return np.zeros((0, 2)), np.zeros((0, 2))
    here, there = (np.array([point.pt for point in found]) for found in (points, others))
    allowed = np.abs(here[:, None, 1] - there[:, 1]) <= MOST_OFFSET * len(left)
    nearest = cv2.BFMatcher().knnMatch(ours, theirs, 2, allowed.view(np.uint8))
    clear = [two[0] for two in nearest if len(two) == 2 and two[0].distance < 0.8 * two[1].distance]
    # Many features that claim one partner, or one spot found at several angles, count once.
    pairs = {tuple(there[one.trainIdx]): here[one.queryIdx] for one in clear}
    return np.array(list(pairs.values())).reshape(-1, 2), np.array(list(pairs)).reshape(-1, 2)


@dataclass(frozen=True)
class Alignment:
    """Moves pixels up or down until a point has one row in both views. Its columns stay as they are."""

    shape: tuple[int, ...]
    bend: np.ndarray
    """The right view's extra offset, in pixels, for each of `_terms`."""
    slope: float
    """Of the baseline. Both views are sheared by it."""

    @classmethod
    def of(cls, left: np.ndarray, right: np.ndarray) -> Self:
        """From two grey views of one size."""
        here, there = matched_features(left, right)
        unmatched = Unmatched(
            "has too few features in common. The views may differ, be blank or be far out of line."
        )
        if len(here) < FEWEST_MATCHES:
            raise unmatched
        across, down = (there - here).T
        terms = np.stack([*_terms(there[:, 0], here[:, 1], left.shape), across / left.shape[1]], axis=1)
        trios = np.random.default_rng(0).integers(len(down), size=(_TRIES, 3))
        guesses = np.linalg.pinv(terms[trios, :3]) @ down[trios, None]
        errors = np.abs(terms[:, :3] @ guesses - down[:, None])[..., 0]
        error = errors[np.minimum(errors, 1.5).sum(axis=1).argmin()]
        # Unless the features insist, there is no keystone and the baseline is level.
        prior = np.diag([0, 0.01, 0.01, 1, 1, 0.02])
        for scale in (2, 1.5, 1, 0.7, 0.5, 0.5):
            weighted = terms.T / (1 + (error / scale) ** 2) ** 2
            fit = np.linalg.solve(weighted @ terms + prior, weighted @ down)
            error = np.abs(terms @ fit - down)
        if (error < 1).sum() < max(FEWEST_MATCHES, 0.25 * len(error)):
            raise unmatched
        return cls(left.shape, fit[:-1], fit[-1] / left.shape[1])

    @property
    def rotation(self) -> float:
        """Of the right view against the left, in radians, clockwise."""
        return 2 * self.bend[1] / self.shape[1]

    def straighten(self, pixels: np.ndarray, is_right: bool) -> np.ndarray:
        rows, columns = np.indices(self.shape, np.float32)
        sources = rows + self._offsets(columns, rows, is_right)
        return cv2.remap(pixels, columns, sources, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)

    def restore(self, values: np.ndarray, is_right: bool) -> np.ndarray:
        """A map of a straightened view, on that view as it was."""
        rows, columns = np.indices(self.shape, np.float32)
        roughly = rows - self._offsets(columns, rows, is_right)
        sources = rows - self._offsets(columns, roughly, is_right)
        return cv2.remap(values, columns, sources, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)

    def _offsets(self, columns: np.ndarray, rows: np.ndarray, is_right: bool) -> np.ndarray:
        offsets = float(self.slope) * (columns - self.shape[1] / 2)
        if is_right:
            offsets += sum(
                k * term
                for k, term in zip(self.bend.tolist(), _terms(columns, rows, self.shape), strict=True)
            )
        return offsets


def _terms(columns: np.ndarray, rows: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Offset, rotation, zoom, and the keystones of a camera that is turned or tipped."""
    x, y = 2 * columns / shape[1] - 1, 2 * rows / shape[0] - 1
    return [np.ones_like(x), x, y, x * y, y * y]
