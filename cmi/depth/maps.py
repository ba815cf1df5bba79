"""Disparity maps as files: made from a pair's, and written with a preview."""

import io
from functools import partial

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from cmi.data.depth_files import INVERSE_DEPTH_TAG, TAG_BYTES
from cmi.data.images import decode_photo, encode_png, read_picture
from cmi.data.pictures import in_colour
from cmi.data.preprocess import DEPTH_MAX
from cmi.depth.alignment import Unmatched
from cmi.depth.matching import View, disparity
from cmi.outputs import write_output
from cmi.remote import AnyPath

# Changes when the same pair would get another map, so that kept maps are made again.
METHOD = 2
# What a network gets, from `cmi depth` and in a run: the labelled view, without the cameras' rotation.
MODEL_INPUT_VIEW: View = "right"
# The matcher works at about this height, so a larger JPEG need not be decoded in full.
_MIN_DECODED_SIDE = 360


def match_files(left: AnyPath, right: AnyPath, view: View, level: bool, full_size: bool = True) -> np.ndarray:
    """Without `full_size`, the map of a large JPEG is smaller than the file, and otherwise the same."""
    decode = partial(decode_photo, at_least=_MIN_DECODED_SIDE)
    views = [read_picture(path, decode) for path in (left, right)]
    shape = views[view == "right"].shape if full_size else None
    try:
        return disparity(views[0].pixels, views[1].pixels, view, level, shape)
    except Unmatched as error:
        raise Unmatched(f"The pair {left} and {right} {error}") from None


def as_npy(values: np.ndarray) -> bytes:
    np.save(buffer := io.BytesIO(), values.astype(np.float32))
    return buffer.getvalue() + TAG_BYTES  # NumPy ignores bytes after the array.


def as_png(values: np.ndarray) -> bytes:
    """Inverse depth in 16 bits, tagged as such. It avoids 0 and 65535, which stand for holes."""
    levels = np.rint(1 + (DEPTH_MAX - 2) * _stretched(values, values.min(), values.max())).astype(np.uint16)
    text = PngImagePlugin.PngInfo()
    text.add_text(*INVERSE_DEPTH_TAG)
    Image.fromarray(levels).save(buffer := io.BytesIO(), "PNG", pnginfo=text, compress_level=1)
    return buffer.getvalue()


def write_map(values: np.ndarray, path: AnyPath, preview: AnyPath) -> None:
    """A file that cmi did not write, or that was edited since, is kept."""
    if write_output(path, as_npy(values) if path.name.endswith(".npy") else as_png(values)):
        stretched = _stretched(values, *np.percentile(values[::4, ::4], (0.5, 99.5)))
        write_output(preview, encode_png(in_colour(cv2.convertScaleAbs(stretched, alpha=255))))


def _stretched(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Views with no parallax leave under a pixel of noise, which stays flat."""
    if high - low < 1:
        return np.zeros_like(values)
    return ((values - float(low)) / float(high - low)).clip(0, 1)
