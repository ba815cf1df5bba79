"""Small pictures side by side, for people to look at."""

from collections.abc import Sequence

import cv2
import numpy as np

_CAPTION = 26


def spread_over(count: int, most: int = 8) -> list[int]:
    return np.unique(np.linspace(0, count - 1, min(most, count)).astype(int)).tolist()


def as_tile(pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """8-bit RGB of this height and width, from RGB or from grey in 8 or 16 bits."""
    pixels = (pixels >> 8).astype(np.uint8) if pixels.dtype == np.uint16 else np.ascontiguousarray(pixels)
    small = cv2.resize(pixels, shape[::-1], interpolation=cv2.INTER_AREA)
    return small if small.ndim == 3 else cv2.cvtColor(small, cv2.COLOR_GRAY2RGB)


def in_colour(levels: np.ndarray) -> np.ndarray:
    """8-bit levels from blue to red."""
    return cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)


def captioned(tile: np.ndarray, text: str) -> np.ndarray:
    strip = np.full((16, tile.shape[1], 3), 255, np.uint8)
    text = text if len(text) <= _CAPTION else f"{text[:9]}..{text[11 - _CAPTION :]}"
    plain = text.encode("ascii", "replace").decode()  # OpenCV's font has no other letters.
    cv2.putText(strip, plain, (2, 12), cv2.FONT_HERSHEY_SIMPLEX, 0.38, (0, 0, 0), 1, cv2.LINE_AA)
    return np.vstack([tile, strip])


def grid(rows: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Tiles of one size. The last row may be short."""
    blank = [np.full_like(rows[0][0], 128)] * len(rows[0])
    framed = [
        [np.pad(tile, ((2, 2), (2, 2), (0, 0)), constant_values=128) for tile in [*row, *blank[len(row) :]]]
        for row in rows
    ]
    return np.vstack([np.hstack(row) for row in framed])
