"""The files of an RGB-NIR pair, and what a shard holds of them."""

import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import replace

import cv2
import numpy as np

from cmi.config import pair_shape
from cmi.data.arrays import READ_ERRORS, read_npy
from cmi.data.depth_files import decode_depth
from cmi.data.images import BadImage, Picture, decode_photo, encode_png

MATERIALS = ("common", "light", "glass", "glossy", "vegetation", "skin", "clothing", "bag")
PLAIN_CAMERA = (1.0, 1.0, 1.0, 1.0)
# Material maps are kept at this fraction of the images' size, as those of a segmenter are coarse anyway.
MATERIAL_STRIDE = 2


def decode_nir(data: bytes, bit_depth: int | None = None) -> Picture:
    picture = decode_photo(data, bit_depth=bit_depth)
    red, _, blue = cv2.split(picture.pixels)
    if cv2.absdiff(red, blue).mean() > 2:
        raise BadImage("is coloured. The left view must be the RGB one, and the right view the NIR one.")
    return replace(picture, pixels=np.ascontiguousarray(picture.pixels[..., 1]))


def decode_disparity(data: bytes) -> Picture:
    """The left view's true disparity in its own pixels, with NaN where that is unknown."""
    if not data.startswith(b"\x93NUMPY"):
        picture = decode_depth(data)
        is_known = (picture.pixels != 0) & np.isfinite(picture.pixels)
        return replace(picture, pixels=np.where(is_known, picture.pixels.astype(np.float32), np.nan))
    try:
        values = read_npy(io.BytesIO(data)).astype(np.float32)
        height, width = values.shape
    except READ_ERRORS as error:
        raise BadImage(f"is not a two-dimensional array of numbers ({error}).") from None
    return Picture(values, 1, (height, width))


def decode_materials(data: bytes) -> np.ndarray:
    """2 × h × w × 8 probabilities: the RGB view's, then the NIR view's."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            maps = np.stack(
                [read_npy(archive.open(f"{view}.npy")) for view in ("rgb", "nir")], dtype=np.float32
            )
        if (
            maps.ndim != 4
            or maps.shape[1] != len(MATERIALS)
            or not -1e-3 <= maps.min() <= maps.max() <= 1.001
        ):
            raise ValueError(f"it has the shape {maps.shape[1:]} and values up to {maps.max():g}")
    except READ_ERRORS as error:
        raise BadImage(f"must hold the arrays rgb and nir, each 8 x h x w probabilities: {error}.") from None
    return maps.transpose(0, 2, 3, 1)


def decode_keypoints(data: bytes) -> np.ndarray:
    """N × 4: x, y and disparity as shares of the left view's size, and the material's number."""
    try:
        lines = [line.split() for line in data.decode("utf-8-sig").splitlines() if line.strip()]
        points = np.array(lines, np.float64).reshape(len(lines), 4)
        if (
            not (np.abs(points[:, :3]) <= 1.01).all()
            or not np.isin(points[:, 3], range(len(MATERIALS))).all()
        ):
            raise ValueError("a value is out of range")
    except ValueError as error:
        raise BadImage(
            f"must have lines of x y d class: three shares of the size, and 0 to 7 ({error})."
        ) from None
    return points


def fit(pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    shrinks = pixels.shape[1] >= shape[1]
    return cv2.resize(pixels, shape[::-1], interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def material_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return shape[0] // MATERIAL_STRIDE, shape[1] // MATERIAL_STRIDE


def pair_members(
    rgb: np.ndarray,
    own: tuple[int, int],
    parts: Mapping[str, np.ndarray],
    camera: tuple[float, ...],
    width: int,
) -> dict[str, bytes]:
    """Lossless in every split, since the loss compares pixels. `own` is the left view's size in its file."""
    shape = pair_shape(width)
    members = {
        "rgb.png": encode_png(fit(rgb, shape)),
        "nir.png": encode_png(fit(parts["nir"], shape)),
        "camera.json": json.dumps({"shape": own, "camera": camera or PLAIN_CAMERA}).encode(),
    }
    if "material" in parts:
        planes = [
            fit(plane, material_shape(shape)) for view in parts["material"] for plane in cv2.split(view)
        ]
        members["material.png"] = encode_png(cv2.convertScaleAbs(np.vstack(planes), alpha=255))
    for role in sorted(parts.keys() & {"keypoints", "disparity"}):
        np.save(buffer := io.BytesIO(), parts[role])
        members[f"{role}.npy"] = buffer.getvalue()
    return members
