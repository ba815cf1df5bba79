"""Reads numeric arrays from NumPy, PFM, OpenEXR and TIFF files."""

import io
import math
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection
from typing import IO

import cv2
import numpy as np

from cmi.data.images import MAX_PIXELS, BadImage, require_pixel_limit

READ_ERRORS = (ValueError, OSError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error)
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DEPTH_KEYS = ("depth", "z", "distance", "disparity", "disp", "y", "r")
_PFM_HEADER = re.compile(rb"P[fF]\s+(\d{1,9})\s+(\d{1,9})\s")


def read_npy(file: IO[bytes]) -> np.ndarray:
    """The header is read first, since a few bytes can announce any size."""
    npy = np.lib.format
    read_header = npy.read_array_header_2_0 if npy.read_magic(file) > (1, 0) else npy.read_array_header_1_0
    shape, _, dtype = read_header(file)
    if dtype.kind not in "fiub" or not 0 < math.prod(shape) <= MAX_PIXELS:
        raise ValueError(f"an array must have between 1 and {MAX_PIXELS:,} numbers")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def get_array_format(data: bytes) -> str | None:
    """From the file's signature. None for an image format."""
    return next((name for name, (signatures, _) in _READERS.items() if data.startswith(signatures)), None)


def read_depth_array(data: bytes, array_format: str) -> np.ndarray:
    """H x W. An axis of length 1 and equal channels are dropped."""
    try:
        values = _read_tiff(data) if array_format == "TIFF" else _READERS[array_format][1](data)
    except READ_ERRORS as error:
        raise BadImage(f"is not a readable {array_format} file ({error}). Replace or remove it.") from None
    if values.ndim > 2:
        values = values.squeeze()
    if values.ndim == 3 and values.shape[2] in (3, 4):
        channels = values[..., 0], values[..., 1], values[..., 2]
        if all(np.array_equal(channels[0], other, equal_nan=True) for other in channels[1:]):
            values = channels[0]
    if values.ndim != 2:
        raise BadImage(f"has shape {values.shape}, but a depth map has one H x W channel. Save that alone.")
    return values


def _select_depth_key(keys: Collection[str]) -> str:
    """The only array or channel, or the one whose name means depth."""
    for depth_key in _DEPTH_KEYS:
        matches = [key for key in keys if depth_key in re.split(r"[\W_]+", key.lower())]
        if len(matches) == 1:
            return matches[0]
    if len(keys) != 1:
        raise ValueError(f"it holds {', '.join(sorted(keys)) or 'nothing'}, and no array named depth")
    return next(iter(keys))


def _read_npz(data: bytes) -> np.ndarray:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        key = _select_depth_key([name.removesuffix(".npy") for name in archive.namelist()])
        return read_npy(archive.open(f"{key}.npy"))


def _read_pfm(data: bytes) -> np.ndarray:
    header = _PFM_HEADER.match(data)
    if not header:
        raise ValueError("its header has no size")
    pixel_count = int(header[1]) * int(header[2])
    require_pixel_limit(pixel_count)
    if not 0 < 4 * pixel_count < len(data):
        raise ValueError("it is truncated")
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("it cannot be decoded")
    return values


def _read_exr(data: bytes) -> np.ndarray:
    import OpenEXR

    # Releases of OpenEXR before 3.4 read only named files.
    with tempfile.NamedTemporaryFile(suffix=".exr") as file:
        file.write(data)
        file.flush()
        start, end = OpenEXR.File(file.name, header_only=True).header()["dataWindow"]
        require_pixel_limit(
            math.prod(int(last) - int(first) + 1 for first, last in zip(start, end, strict=True))
        )
        channels = OpenEXR.File(file.name, separate_channels=True).channels()
        return np.array(channels[_select_depth_key(channels)].pixels)


def _read_tiff(data: bytes) -> np.ndarray:
    """For the sample types that Pillow lacks, such as float64."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        if not tiff.pages:
            raise ValueError("it has no image")
        page = tiff.pages.first
        require_pixel_limit(page.size)
        # OpenCV has the LZW codec, for which tifffile needs another package.
        values = (
            cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
            if page.compression == 5
            else None
        )
        return page.asarray() if values is None else values


_READERS: dict[str, tuple[tuple[bytes, ...], Callable[[bytes], np.ndarray]]] = {
    "NPY": ((b"\x93NUMPY",), lambda data: read_npy(io.BytesIO(data))),
    "NPZ": ((b"PK\x03\x04",), _read_npz),
    "PFM": ((b"Pf", b"PF"), _read_pfm),
    "EXR": ((b"\x76\x2f\x31\x01",), _read_exr),
}
