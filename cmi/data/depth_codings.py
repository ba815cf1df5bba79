"""Recovers depth values that were packed over colour channels, colour-mapped or bit-rotated.

Each coding is recognised from one file, so a frame is decoded alike in a dataset and on its own.
"""

from functools import cache

import cv2
import numpy as np

from cmi.data.images import pack_colours

_COLOUR_MAPS = (
    "JET",
    "TURBO",
    "VIRIDIS",
    "INFERNO",
    "MAGMA",
    "PLASMA",
    "CIVIDIS",
    "PARULA",
    "HOT",
    "RAINBOW",
)
_MATPLOTLIB_COLOUR_MAPS = ("jet", "Spectral")
# Mean RGB distance from the colour map. JPEG compression causes up to about 5, and photographs over 25.
_MAX_COLOUR_DISTANCE = 8
_SAMPLED_ROW_COUNT = 64


def unpack_channels(rgb: np.ndarray) -> np.ndarray | None:
    """The 24-bit integers of an image that holds one byte in each channel, in RGB or BGR order."""
    lines = [_sample_rows(view).astype(np.int16) for view in (rgb, rgb.swapaxes(0, 1))]
    steps = np.concatenate([np.diff(line, axis=1).reshape(-1, 3) for line in lines])
    for order in ([0, 1, 2], [2, 1, 0]):
        if _has_carries(steps[:, order]):
            values = pack_colours(rgb[..., order]).astype(np.float32)
            values[values == 2**24 - 1] = np.inf  # The far plane.
            return values
    return None


def invert_colour_map(rgb: np.ndarray) -> np.ndarray | None:
    """The 8-bit levels of an image drawn with a known colour map. Black outside the map becomes 0."""
    from scipy.spatial import KDTree

    sampled = rgb.reshape(-1, 3)[:: max(1, rgb.size // 3 // 997)]
    trees = [KDTree(np.vstack([table, [0, 0, 0]])) for table in _get_colour_tables()]
    distance, index = min((tree.query(sampled)[0].mean(), index) for index, tree in enumerate(trees))
    if distance > _MAX_COLOUR_DISTANCE:
        return None
    codes, inverse = np.unique(pack_colours(rgb), return_inverse=True)
    levels = trees[index].query(np.stack([codes >> 16, codes >> 8 & 255, codes & 255], axis=1))[1]
    return (levels % 256).astype(np.uint8)[inverse].reshape(rgb.shape[:2])


def undo_bit_rotation(depth: np.ndarray) -> np.ndarray:
    """SUN RGB-D rotates 16-bit millimetres left by 3 bits, so that values wrap at 8,192 mm.

    Undoing that removes the wraps from such a map, and turns any other map into noise. A rotated map
    without wraps differs from the original by a scale and an offset, which normalisation removes.
    """
    for view in (depth, depth.T):
        rows = _sample_rows(view)
        measured = (rows != 0) & (rows != 65535)
        pairs = measured[:, 1:] & measured[:, :-1]
        stored, rotated = (np.diff(one.astype(np.int32))[pairs] for one in (rows, _rotate_right(rows)))
        changes = np.count_nonzero(stored)
        # Neighbours on one side of a wrap have equal low bits, which independent measurements do not.
        if np.count_nonzero(stored & 7) > changes / 4:
            return depth
        if 8 * np.abs(rotated).sum() < 0.9 * np.abs(stored).sum():
            return _rotate_right(depth)
    # Where the only wraps lie on an object's outline, the low bits are set in the background. Other data in
    # those bits, such as Kinect's player index, would mark the object.
    low_bits = (rows & 7 != 0) & measured
    is_coded = changes > 100 and not low_bits[measured].all() and np.count_nonzero(stored & 7) < changes / 8
    return _rotate_right(depth) if is_coded and np.mean(depth[0] & 7 != 0) > 0.5 else depth


def has_8_bit_overflow(depth: np.ndarray) -> bool:
    """Whether larger values were clipped or wrapped to fit 8 bits, which cannot be undone."""
    if depth.dtype != np.uint8:
        return False
    if np.count_nonzero(depth == 255) > 0.95 * np.count_nonzero(depth):
        return True
    # Wrapped values cover the range evenly, and are smooth only modulo 256.
    if cv2.calcHist([depth], [0], None, [8], [0, 256]).min() < depth.size / 32:
        return False
    steps = np.abs(
        np.concatenate([np.diff(_sample_rows(one).astype(np.int16)).ravel() for one in (depth, depth.T)])
    )
    wrap_count = np.count_nonzero(steps > 192)
    return bool(
        wrap_count > 0.015 * steps.size and wrap_count > np.count_nonzero((steps > 96) & (steps < 160))
    )


def _rotate_right(values: np.ndarray) -> np.ndarray:
    return (values >> 3) | (values << 13)


def _sample_rows(pixels: np.ndarray) -> np.ndarray:
    return pixels[:: max(1, len(pixels) // _SAMPLED_ROW_COUNT)]


def _has_carries(steps: np.ndarray) -> bool:
    """`steps` are differences between neighbours, most significant byte first.

    Where a byte of a smooth integer image steps by one, the next byte wraps in the other direction.
    """
    high, middle, low = steps.T
    for upper, lower in ((high, middle), (middle, low)):
        unit_steps = np.abs(upper) == 1
        if unit_steps.sum() >= 8 and np.mean(lower[unit_steps] * upper[unit_steps] < -128) > 0.6:
            return True
    # On steep surfaces the low byte wraps every few pixels, while the others change slowly.
    is_smooth = (high == 0) & (middle != 0) & (np.abs(middle) <= 32)
    return bool(is_smooth.sum() > np.count_nonzero(high) and np.mean(np.abs(low[is_smooth]) > 128) > 0.04)


@cache
def _get_colour_tables() -> list[np.ndarray]:
    """256 x 3 each, also with red and blue exchanged, as when an RGB array is saved by OpenCV."""
    from matplotlib import colormaps

    levels = np.arange(256, dtype=np.uint8)
    tables = [
        cv2.applyColorMap(levels, getattr(cv2, f"COLORMAP_{name}"))[:, 0, ::-1] for name in _COLOUR_MAPS
    ]
    tables += [colormaps[name](levels, bytes=True)[:, :3] for name in _MATPLOTLIB_COLOUR_MAPS]
    return tables + [table[:, ::-1] for table in tables]
