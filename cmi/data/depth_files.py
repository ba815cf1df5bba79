"""Decodes depth files to one channel in the file's own units."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from cmi.config.data import DepthEncoding
from cmi.data.arrays import TIFF_SIGNATURES, get_array_format, read_depth_array
from cmi.data.depth_codings import invert_colour_map, undo_bit_rotation, unpack_channels
from cmi.data.holes import is_normalised
from cmi.data.images import (
    JPEG_FORMATS,
    BadImage,
    Picture,
    compute_chroma,
    create_picture,
    decode_plain_grey_png,
    open_image,
    read_orientation,
    read_wide_pixels,
)

INVERSE_DEPTH_TAG = ("cmi.depth_encoding", "inverse_depth")
"""Key and value of the PNG text chunk, and of the NPY trailer, with which cmi marks its disparity maps."""
TAG_BYTES = "\0".join(INVERSE_DEPTH_TAG).encode()


@dataclass(frozen=True, kw_only=True)
class DepthMap(Picture):
    """`pixels` are uint8, uint16 or float32, with the file's own markers for holes."""

    container: str
    declared_encoding: DepthEncoding | None

    @property
    def file_format(self) -> str:
        """Files from one source agree in this, as in `raw uint16 PNG`."""
        scale = "normalised" if is_normalised(self.pixels) else "raw"
        return f"{scale} {self.pixels.dtype} {self.container}"


def decode_depth(data: bytes) -> DepthMap:
    if container := get_array_format(data):
        picture = _read_array(data, container)
    else:
        try:
            picture, container = _read_image(data)
        except BadImage:
            if not data.startswith(TIFF_SIGNATURES):
                raise
            picture, container = _read_array(data, "TIFF"), "TIFF"
    is_tagged = data.endswith(TAG_BYTES) or TAG_BYTES in data[:128]
    return DepthMap(
        _convert_values(picture.pixels),
        picture.orientation,
        picture.shape,
        container=container,
        declared_encoding="inverse_depth" if is_tagged else None,
    )


def _read_array(data: bytes, array_format: str) -> Picture:
    values = read_depth_array(data, array_format)
    return Picture(values, 1, values.shape[:2])


def _read_image(data: bytes) -> tuple[Picture, str]:
    if (plain := decode_plain_grey_png(data)) is not None:
        return Picture(plain, 1, plain.shape[:2]), "PNG"
    with open_image(data) as image:
        orientation, container = read_orientation(image), str(image.format)
        values = np.asarray(image) if image.mode == "L" else read_wide_pixels(image, data)
        if values is None:
            values, coding = _read_colour_image(image)
            container += coding
        elif values.ndim == 3:
            if compute_chroma(values).any():
                raise BadImage("has 16-bit colour channels that differ. Save the depth channel alone.")
            values = values[..., 1]
        return create_picture(values, image, orientation), container


def _read_colour_image(image: Image.Image) -> tuple[np.ndarray, str]:
    """The values, and a suffix for the name of the container if they were coded as colours."""
    rgb = np.asarray(image.convert("RGB"))
    chroma = compute_chroma(rgb)
    if chroma.mean() <= 2:
        if not image.has_transparency_data:
            return rgb[..., 1], ""
        return rgb[..., 1] * (np.asarray(image.convert("RGBA"))[..., 3] > 0), ""
    varying = [channel for channel in np.moveaxis(rgb, 2, 0) if channel.min() != channel.max()]
    if len(varying) == 1 and np.count_nonzero(rgb.max(axis=(0, 1))) == 1:
        return varying[0], ""
    if image.format not in JPEG_FORMATS and (values := unpack_channels(rgb)) is not None:
        return values, " packed"
    if (values := invert_colour_map(rgb)) is not None:
        return values, " colour map"
    raise BadImage(
        "is coloured, but is neither a known colour map nor depth packed over its channels. Export the "
        "sensor's values as 16-bit PNG or .npy: conversion to grey would not recover them."
    )


def _convert_values(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return np.ascontiguousarray(values)
    if values.dtype.kind != "f" and values.min() >= 0 and values.max() <= 65535:
        return undo_bit_rotation(np.ascontiguousarray(values, np.uint16))
    with np.errstate(over="ignore"):
        values = np.array(values, np.float32, order="C")
    negative = values[values < 0]
    # One negative value, such as -1, marks holes. Several are signed disparities.
    if 0 < negative.size < values.size and negative.min() == negative.max():
        values[values < 0] = np.nan
    return values
