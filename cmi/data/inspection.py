"""Decodes a sample's files and says everything that is wrong with them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from cmi.config.data import DepthEncoding
from cmi.data import images
from cmi.data.annotations.rasterize import rasterize_annotation
from cmi.data.annotations.regions import VOID
from cmi.data.depth_files import DepthMap, decode_depth
from cmi.data.duplicates import thumbnail
from cmi.data.folders import is_annotation
from cmi.data.images import BadImage, Picture
from cmi.data.input_format import InputFormat
from cmi.data.layout import LABELS, RGBD, Roots, Sample, is_extra
from cmi.data.masks import decode_mask
from cmi.data.preprocess import align, elongation, normalise_depth
from cmi.data.problems import Problem
from cmi.depth import files as pair_files

_DECODERS: dict[str, Callable[[bytes], Picture]] = {
    "depth": decode_depth,
    "scribble": images.decode_scribble,
    "instances": images.decode_regions,
    "ranks": images.decode_regions,
    "disparity": pair_files.decode_disparity,
}
_NOT_IMAGES = {"material": pair_files.decode_materials, "keypoints": pair_files.decode_keypoints}
_ASPECT_TOLERANCE = 0.03
_MIN_NETWORK_SIZE = 224


@dataclass(frozen=True)
class Decoded:
    sample: Sample
    photo: np.ndarray
    shape: tuple[int, int]
    """The photo's height and width in its file."""
    parts: dict[str, np.ndarray]
    """The other files, by role. `valid` is 255 on the pixels of a mask that are not void, if any is."""
    thumbnail: bytes
    source_digest: str
    """Names the contents of the files, less the extras."""
    depth_encoding: DepthEncoding | None = None

    def normalise_depth(self, size: int) -> np.ndarray:
        """As the network gets it. Constant zero for a sample without depth."""
        if self.depth_encoding is None:
            return np.zeros((size, size), np.uint16)
        return normalise_depth(self.parts["depth"], size, self.depth_encoding)


def inspect(
    root: Roots, sample: Sample, size: int, problems: list[Problem], input_format: InputFormat | None = None
) -> Decoded | None:
    """The decoded sample, or None if it is unusable. What is wrong is added to `problems`.

    Without the `input_format` of the sample's set, each file is judged on its own.
    """
    input_format = input_format or InputFormat()
    contents = hashlib.sha256(repr(sample.camera).encode() if sample.camera else b"")
    photo, parts, whole, depth_encoding = None, {}, True, None
    for role, path in sample.files.items():
        decoded = False
        try:
            data = images.read_file(root / path)
            if not is_extra(role):
                contents.update(data)
                contents.update(b"" if role in RGBD else role.encode())
            if role in _NOT_IMAGES:
                parts[role] = _NOT_IMAGES[role](data)
                continue
            if not is_annotation(path):
                picture = _decode_file(data, role, size, input_format)
            elif photo:
                picture = _separate_void(
                    rasterize_annotation(data, path, root, photo, input_format.foreground)
                )
            else:
                continue
            decoded = True
            if role == "rgb":
                photo = picture
            elif photo:
                parts[role] = align(picture, photo)
                if warning := _check_alignment(photo, picture, role):
                    problems.append(Problem(path, "suspect", warning))
                if isinstance(picture, DepthMap) and role == "depth":
                    depth_encoding = input_format.get_depth_encoding(picture, path)
                elif role not in ("left", "disparity") and parts[role].ndim == 3:
                    parts[role], valid = cv2.split(parts[role])
                    parts |= {} if is_extra(role) else {"valid": valid}
        except BadImage as error:
            problem = Problem(path, "ambiguous" if decoded else "unreadable", str(error))
            problems.append(problem.excused() if is_extra(role) else problem)
            whole &= is_extra(role)
            parts.pop(role, None)
    if photo is None or not whole:
        return None
    source_digest = contents.hexdigest()[:32]
    return Decoded(
        sample, photo.pixels, photo.shape, parts, thumbnail(photo.pixels), source_digest, depth_encoding
    )


def _decode_file(data: bytes, role: str, size: int, input_format: InputFormat) -> Picture:
    if role in ("rgb", "left"):
        return images.decode_photo(data, size, input_format.rgb_bit_depth)
    if role == "nir":
        return pair_files.decode_nir(data, input_format.rgb_bit_depth)
    if role in _DECODERS:
        return _DECODERS[role](data)
    return decode_mask(data, None if is_extra(role) else input_format.mask_format)


def _separate_void(raster: Picture) -> Picture:
    """In the form that `decode_mask` gives."""
    valid = (raster.pixels != VOID) * np.uint8(255)
    return raster if valid.all() else replace(raster, pixels=np.dstack([raster.pixels & valid, valid]))


def _check_alignment(photo: Picture, companion: Picture, role: str) -> str | None:
    """Returns a warning if the file may not line up with its RGB image. Raises if a label cannot."""
    own, photos = abs(elongation(companion.shape)), abs(elongation(photo.shape))
    mismatch = (
        f"is {companion.shape[1]}x{companion.shape[0]} and its RGB image {photo.shape[1]}x{photo.shape[0]}, "
        "so their aspect ratios differ."
    )
    # Some public sets resize their images to a network's square input, and keep the masks for scoring.
    height, width = photo.shape
    is_network_input = height == width >= _MIN_NETWORK_SIZE and width % 32 == 0
    rounding = 1 / min(*companion.shape, *photo.shape)
    if role in LABELS and not is_network_input and abs(own - photos) > _ASPECT_TOLERANCE + rounding:
        raise BadImage(f"{mismatch} Export the label for this image, without cropping or padding.")
    has_square = min(own, photos) < 0.02
    if not has_square and abs(own - photos) > 0.1:
        return f"{mismatch} It is stretched to fit. Check that the two are registered."
    if photo.orientation != 1 and companion.orientation == 1 and (photo.orientation < 5 or has_square):
        return (
            "is taken to match its photo as viewers show it, turned by its EXIF tag. "
            "If it matches the stored pixels instead, remove the photo's tag."
        )
    return None
