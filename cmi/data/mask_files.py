"""Reduces a mask file to one integer per pixel, and classifies what those integers are."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import cv2
import numpy as np
from PIL import Image

from cmi.data.images import (
    JPEG_FORMATS,
    WIDE_MODES,
    BadImage,
    Picture,
    compute_chroma,
    create_picture,
    decode_plain_grey_png,
    open_image,
    pack_colours,
    read_orientation,
    read_wide_pixels,
    scale_to_8_bits,
)

MASK_THRESHOLD = 128
VOID_VALUES = (255, 65535)
MAX_SMALL_ID = 31
"""Values up to this look black, so they were not chosen as grey levels."""

Source = Literal["grey", "jpeg", "palette", "16-bit"]
Pattern = Literal["binary", "soft", "class_ids", "grey_levels"]

_MAX_LEVEL_COUNT = 64
_MIN_PAINT = 64
_VOC_VOID_COLOUR = (224, 224, 192)
_GREY_RANGE = np.array(1), np.array(254)
_NEIGHBOURS = np.ones((3, 3), np.uint8)


@dataclass(frozen=True, kw_only=True)
class MaskValues(Picture):
    source: Source

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of pixels with each value."""
        if self.pixels.dtype == np.uint8 and not cv2.hasNonZero(cv2.inRange(self.pixels, *_GREY_RANGE)):
            # Most masks are black and white, and a histogram is at its slowest on constant regions.
            counts, white_count = np.zeros(256), cv2.countNonZero(self.pixels)
            counts[[0, 255]] = self.pixels.size - white_count, white_count
            return counts
        bin_count = 256 if self.pixels.dtype == np.uint8 else 65536
        return cv2.calcHist([self.pixels], [0], None, [bin_count], [0, bin_count]).ravel()

    @cached_property
    def levels(self) -> frozenset[int]:
        """The values other than 0."""
        return frozenset(np.flatnonzero(self.counts).tolist()) - {0}

    @cached_property
    def pattern(self) -> Pattern:
        """`soft` has blended edges. `grey_levels` has regions of constant grey, as for instances or votes."""
        others = self.levels.difference(VOID_VALUES)
        if not others:
            return "binary"
        if self.source in ("palette", "16-bit"):
            return "class_ids"
        if self.source == "jpeg" or len(others) > _MAX_LEVEL_COUNT:
            return "soft"
        if 255 not in self.levels and min(others) <= MAX_SMALL_ID and max(others) < _MIN_PAINT + len(others):
            return "class_ids"
        white_count, background_count = self.counts[255], self.counts[0]
        grey_count = self.pixels.size - white_count - background_count
        if max(others) <= MAX_SMALL_ID and grey_count > white_count:
            return "class_ids"
        if len(self.levels) == 1 and background_count:
            return "grey_levels"
        is_grey = cv2.inRange(self.pixels, *_GREY_RANGE) > 0
        is_constant = cv2.morphologyEx(self.pixels, cv2.MORPH_GRADIENT, _NEIGHBOURS) == 0
        if np.count_nonzero(is_grey & is_constant) < 0.4 * grey_count:
            return "soft"
        if (min(others) <= MAX_SMALL_ID and max(others) <= MASK_THRESHOLD) or self._has_white_outline():
            return "class_ids"
        # The grey band of a trimap separates the object from the background everywhere.
        touches_background = cv2.erode(self.pixels, _NEIGHBOURS)[self.pixels == max(self.levels)] == 0
        return "grey_levels" if touches_background.any() else "soft"

    def _has_white_outline(self) -> bool:
        white = (self.pixels == 255).view(np.uint8)
        if not self.counts[255] or cv2.erode(white, np.ones((9, 9), np.uint8)).sum() > 0.1 * self.counts[255]:
            return False
        is_grey = (self.pixels > 0) & (white == 0)
        return not (cv2.erode(self.pixels, _NEIGHBOURS)[is_grey] == 0).mean() > 0.005


def read_mask_values(
    data: bytes, has_listed_values: bool, colours: Collection[int], class_by_colour: Mapping[int, int]
) -> MaskValues:
    """With `has_listed_values`, palette indices are kept. With `colours` (0xRRGGBB), those become 255."""
    if not colours and (plain := decode_plain_grey_png(data)) is not None and plain.dtype == np.uint8:
        return MaskValues(plain, 1, plain.shape[:2], source="grey")
    with open_image(data) as image:
        orientation = read_orientation(image)
        source: Source = "jpeg" if image.format in JPEG_FORMATS else "grey"
        if colours:
            values = np.isin(pack_colours(np.asarray(image.convert("RGB"))), list(colours)) * np.uint8(255)
        elif (classes := _look_up_classes(image, class_by_colour)) is not None:
            values, source = classes, "palette"
        elif image.mode in ("1", "L"):
            values = np.asarray(image if image.mode == "L" else image.convert("L"))
        elif (wide := _read_wide_grey(image, data)) is not None:
            values, source = _narrow_values(wide)
        elif image.mode == "P" and (indices := _read_palette_indices(image, has_listed_values)) is not None:
            values, source = indices, "palette"
        else:
            values = _read_colours(image, has_listed_values)
        picture = create_picture(values, image, orientation)
    return MaskValues(picture.pixels, picture.orientation, picture.shape, source=source)


def _look_up_classes(image: Image.Image, class_by_colour: Mapping[int, int]) -> np.ndarray | None:
    """None unless every pixel has the colour of a class, or of void."""
    if not class_by_colour or image.mode not in ("RGB", "RGBA", "P"):
        return None
    table = {int(pack_colours(np.array(_VOC_VOID_COLOUR))): 65535, 0: 0, **class_by_colour}
    known, classes = np.array(sorted(table.items())).T
    codes = pack_colours(np.asarray(image.convert("RGB")))
    positions = np.searchsorted(known, codes).clip(max=len(known) - 1)
    return classes.astype(np.uint16)[positions] if np.array_equal(known[positions], codes) else None


def _read_wide_grey(image: Image.Image, data: bytes) -> np.ndarray | None:
    wide = read_wide_pixels(image, data)
    if wide is None or image.mode in WIDE_MODES:
        return wide
    return wide.max(axis=2) if wide.shape[2] == 3 else None


def _narrow_values(wide: np.ndarray) -> tuple[np.ndarray, Source]:
    if wide.dtype.kind == "f" and not np.array_equal(wide, np.rint(wide)):
        return scale_to_8_bits(wide), "grey"
    # Signed files mark void with -1.
    values = np.where(wide < 0, 65535, wide.clip(0, 65534)) if wide.dtype != np.uint16 else wide
    values = values.astype(np.uint16)
    levels = np.flatnonzero(np.bincount(values.ravel()))
    is_graded = (
        len(levels) > _MAX_LEVEL_COUNT and np.mean(np.diff(values, axis=1)[values[:, 1:] > 0] != 0) > 0.2
    )
    has_soft_edges = levels[-1] in VOID_VALUES and len(levels) > _MAX_LEVEL_COUNT
    if is_graded and not has_soft_edges:
        return cv2.convertScaleAbs(values, alpha=255 / levels[-1]), "grey"
    if has_soft_edges or not (levels % 257).any():
        return scale_to_8_bits(values), "grey"
    return values, "16-bit"


def _read_palette_indices(image: Image.Image, has_listed_values: bool) -> np.ndarray | None:
    """None if the colours say more than the indices do, as in a grey palette."""
    indices = np.asarray(image)
    used = np.flatnonzero(np.bincount(indices.ravel()))
    palette = np.zeros((256, 3), np.int16)
    entries = np.reshape(image.getpalette() or [], (-1, 3))
    palette[: len(entries)] = entries
    if len(used) > _MAX_LEVEL_COUNT or not np.ptp(palette[used], axis=1).any():
        return None
    is_dark = palette[used].max(axis=1) < _MIN_PAINT
    zero_is_background = palette[0].max() < _MIN_PAINT or image.info.get("transparency") == 0
    return indices if has_listed_values or (zero_is_background and not is_dark[used > 0].any()) else None


def _read_colours(image: Image.Image, has_listed_values: bool) -> np.ndarray:
    rgb, alpha = np.asarray(image if image.mode == "RGB" else image.convert("RGBA")), None
    if rgb.shape[2] == 4:
        rgb, alpha = cv2.cvtColor(rgb, cv2.COLOR_RGBA2RGB), cv2.extractChannel(rgb, 3)
    red, green, blue = channels = cv2.split(rgb)
    brightest = cv2.max(cv2.max(red, green), blue)
    # An alpha channel that never falls below the threshold outlines nothing.
    if alpha is not None and alpha.min() <= MASK_THRESHOLD:
        if alpha.max() == 0 and brightest.min() == brightest.max():
            return np.zeros_like(alpha)
        if alpha.min() != alpha.max():
            shown = brightest[alpha == alpha.max()]
            # Transparency draws the object, unless what shows is itself a two-tone mask.
            if shown.min() > 0 or shown.max() == 0 or np.isin(shown, (0, shown.max())).mean() <= 0.9:
                return alpha
            return cv2.min((brightest > shown.max() // 2) * np.uint8(255), alpha)
    if image.format not in JPEG_FORMATS:
        has_one_channel = sum(cv2.hasNonZero(channel) for channel in channels) == 1
        has_ids_only = not cv2.inRange(brightest, np.array(_MIN_PAINT), np.array(254)).any()
        if brightest.max() < _MIN_PAINT or (has_one_channel and (has_listed_values or has_ids_only)):
            return brightest
    void = cv2.inRange(rgb, *[np.array(_VOC_VOID_COLOUR)] * 2)
    has_void = image.format not in JPEG_FORMATS and void.any()
    if compute_chroma(rgb).max() < _MIN_PAINT and not has_void:
        return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    # Labelling tools paint objects in colours as dark as (128, 0, 0), on black.
    painted = brightest >= _MIN_PAINT
    if painted.all() and np.ptp(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)):
        raise BadImage(
            "is coloured, with no black background, so the object is ambiguous. List its colours or "
            "palette indices, as in --set 'data.foreground=[\"#fde725\"]'."
        )
    return cv2.max(painted.view(np.uint8), void) if has_void else painted * np.uint8(255)
