"""High-passed 32x32 thumbnails, and their correlation under crops, shifts and mirroring."""

from functools import cache
from itertools import product

import cv2
import numpy as np

SIDE = 32
FINGERPRINT_BYTES = SIDE * SIDE
_SAMPLED_SIDE = 8 * SIDE
# Retrieval compares only this many frequencies per axis, which tolerates misalignment and is fast.
_BAND = 10
MIRRORED_VIEW = 1

Window = tuple[float, float]
"""Along one axis, where the reference image starts and ends, in fractions of the query image."""
_WHOLE: Window = (0, 1)


def _invert(window: Window) -> Window:
    start, end = window
    return -start / (end - start), (1 - start) / (end - start)


def _list_retrieval_views() -> list[tuple[Window, Window]]:
    """Vertical and horizontal windows, spaced so that any moderate crop is near one of them."""
    corners = (0, 0.85), (0.15, 1)
    crops = [*product(corners, corners), *(((margin, 1 - margin),) * 2 for margin in (0.06, 0.13))]
    crops += [(_WHOLE, (0.125, 0.875)), ((0.125, 0.875), _WHOLE)]
    shifts = [(_WHOLE, (shift, 1 + shift)) for shift in (-0.06, 0.06)]
    extensions = [(_invert(rows), _invert(columns)) for rows, columns in crops]
    return [(_WHOLE, _WHOLE), (_WHOLE, (1, 0)), *shifts, *crops, *extensions]


def _list_alignment_windows() -> list[Window]:
    margins = np.arange(0, 0.21, 0.04).tolist()
    crops = [(before, 1 - after) for before, after in product(margins, margins) if 0 < before + after < 0.3]
    shifts = [(sign * margin, 1 + sign * margin) for margin in margins[1:3] for sign in (-1, 1)]
    return [_WHOLE, *shifts, *crops, *map(_invert, crops)]


def make_thumbnail(rgb: np.ndarray) -> np.ndarray:
    if rgb.shape[0] * rgb.shape[1] > _SAMPLED_SIDE**2:
        # Averaging every pixel at a fractional ratio takes twice as long, and differs by about one level.
        rgb = cv2.resize(rgb, (_SAMPLED_SIDE, _SAMPLED_SIDE), interpolation=cv2.INTER_LINEAR)
    return cv2.resize(rgb, (SIDE, SIDE), interpolation=cv2.INTER_AREA)


def compute_fingerprint(thumbnail: np.ndarray) -> bytes:
    """From the result of `make_thumbnail`. The square root keeps one strong edge from dominating."""
    grey = cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY).astype(np.float32)
    detail = grey - cv2.GaussianBlur(grey, (13, 13), 3)
    return np.rint(7 * detail / np.sqrt(np.abs(detail) + 1)).astype(np.int8).tobytes()


def parse_fingerprints(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.int8).reshape(-1, SIDE, SIDE)


def compute_descriptors(fingerprints: np.ndarray, all_views: bool = False) -> np.ndarray:
    """N × views × D unit vectors, whose dot products are correlations of low frequencies."""
    rows, columns = (matrices if all_views else matrices[:1] for matrices in _get_view_matrices())
    count, view_count = len(fingerprints), len(rows)
    halfway = fingerprints.reshape(-1, SIDE).astype(np.float32) @ columns.reshape(-1, SIDE).T
    spectra = rows @ halfway.reshape(count, SIDE, view_count, _BAND).transpose(0, 2, 1, 3)
    descriptors = spectra.reshape(count, view_count, _BAND * _BAND)
    descriptors[..., 0] = 0
    return descriptors / np.maximum(np.linalg.norm(descriptors, axis=-1, keepdims=True), 1e-6)


def correlate(first: np.ndarray, second: np.ndarray) -> float:
    """Of two fingerprints as they lie."""
    a, b = first.ravel().astype(np.float32), second.ravel().astype(np.float32)
    return float(a @ b) / max(float(np.sqrt((a @ a) * (b @ b))), 1)


def correlate_aligned(query: np.ndarray, reference: np.ndarray) -> float:
    """The best correlation of the common area over crops and shifts of either image."""
    a, b = query.astype(np.float32), reference.astype(np.float32)
    resample, query_cover, reference_cover = _get_alignment_matrices()
    count = len(resample)
    # products[y, x] is the dot product of `b` with resample[y] @ a @ resample[x].T.
    mixed = b.T @ (resample.reshape(-1, SIDE) @ a).reshape(count, SIDE, SIDE)
    products = mixed.reshape(count, -1) @ resample.reshape(count, -1).T
    energies = (query_cover @ (a * a) @ query_cover.T) * (reference_cover @ (b * b) @ reference_cover.T)
    return float((products / np.sqrt(energies + 1)).max())


def _make_resampling_matrix(window: Window) -> np.ndarray:
    """Interpolates a query's row at the reference's pixels. Those outside the query get zero."""
    start, end = window
    positions = start * SIDE + (np.arange(SIDE) + 0.5) * (end - start) - 0.5
    return np.maximum(0, 1 - np.abs(positions[:, None] - np.arange(SIDE))).astype(np.float32)


@cache
def _get_view_matrices() -> tuple[np.ndarray, np.ndarray]:
    cosines = cv2.dct(np.eye(SIDE, dtype=np.float32), flags=cv2.DCT_ROWS).T[:_BAND]
    views = np.array(
        [[cosines @ _make_resampling_matrix(w) for w in view] for view in _list_retrieval_views()]
    )
    return views[:, 0].copy(), views[:, 1].copy()


@cache
def _get_alignment_matrices() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each window: its resampling matrix, and the weight of each query and reference pixel in it."""
    resample = np.array([_make_resampling_matrix(window) for window in _list_alignment_windows()])
    return resample, resample.sum(axis=1), resample.sum(axis=2)
