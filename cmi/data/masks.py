"""Turns a mask file's values into foreground, background and void."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from cmi.data.annotations.label_maps import LabelMap
from cmi.data.images import BadImage, Picture
from cmi.data.mask_files import MASK_THRESHOLD, VOID_VALUES, MaskValues, Pattern, Source, read_mask_values

MAX_INSTANCE_LEVELS = 4
_BELOW_THRESHOLD, _ABOVE_THRESHOLD = range(MASK_THRESHOLD + 1), range(MASK_THRESHOLD + 1, 256)
_RANGE = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?")
_COLOUR = re.compile(r"#[0-9a-fA-F]{6}")


@dataclass(frozen=True)
class MaskFormat:
    """How one dataset's masks are coded. The default judges each file on its own."""

    foreground: frozenset[int] | None = None
    """The values that `data.foreground` lists."""
    colours: frozenset[int] = frozenset()
    """The colours that it lists, as 0xRRGGBB."""
    class_colours: tuple[tuple[int, int], ...] = ()
    """The colour and index of each class of a label map."""
    class_ids: frozenset[int] = frozenset()
    """Those seen in the dataset. If there are any, 255 is void."""
    has_instance_levels: bool | None = None
    """Whether a region of constant grey is an instance, or is cut at the threshold like a soft edge."""
    is_white_foreground: bool = False
    """Whether 255 is the object in most files, so that it is not void in an unusual one."""

    @classmethod
    def parse(cls, listed: Sequence[int | str] | None, label_map: LabelMap | None = None) -> Self:
        """From `data.foreground`. Raises KeyError for a class name that is not in `label_map`."""
        names, palette = (label_map.names, label_map.colors) if label_map else ({}, {})
        indices = {name.casefold(): index for index, name in names.items()}
        class_colours = tuple(
            (red << 16 | green << 8 | blue, 0 if index == indices.get("background") else index)
            for index, (red, green, blue) in palette.items()
        )
        if listed is None:
            return cls(class_colours=class_colours)
        values: set[int] = set()
        colours = set()
        for entry in map(str, listed):
            if match := _RANGE.fullmatch(entry):
                values.update(range(int(match[1]), int(match[2] or match[1]) + 1))
            elif _COLOUR.fullmatch(entry):
                colours.add(int(entry[1:], 16))
            else:
                values.add(indices[entry.casefold()])
        return cls(frozenset({255} if colours else values), frozenset(colours), class_colours)

    def read_values(self, data: bytes) -> MaskValues:
        return read_mask_values(data, self.foreground is not None, self.colours, dict(self.class_colours))

    def select_values(
        self, levels: frozenset[int], pattern: Pattern, source: Source
    ) -> tuple[Collection[int], Collection[int]]:
        """The foreground values and the void values of one file."""
        if self.is_white_foreground and (pattern, source) == ("class_ids", "grey") and 255 in levels:
            pattern = "soft"
        has_void = pattern == "class_ids" or (pattern == "binary" and bool(self.class_ids))
        void = levels.intersection(VOID_VALUES) if has_void else frozenset()
        if self.foreground is not None:
            if pattern == "soft" and self.foreground in ({0}, {255}):
                return _BELOW_THRESHOLD if 0 in self.foreground else _ABOVE_THRESHOLD, ()
            if self.foreground == {255} and levels == {65535}:
                return levels, ()
            return self.foreground, void - self.foreground
        if has_void:
            class_ids = levels - void
            if source == "grey" and len(class_ids | self.class_ids) > 1:
                raise BadImage(describe_ambiguous_classes(class_ids | self.class_ids))
            return class_ids, void
        is_instance_mask = self.has_instance_levels
        if is_instance_mask is None:
            is_instance_mask = len(levels) <= MAX_INSTANCE_LEVELS
        if pattern == "binary" or (pattern == "grey_levels" and is_instance_mask):
            return levels, ()
        if max(levels) <= MASK_THRESHOLD and pattern == "soft":
            raise BadImage(
                f"has no value above {max(levels)}, so the object is ambiguous. Save it as a PNG with 255 on "
                "the object, or list the object's values in data.foreground."
            )
        return _ABOVE_THRESHOLD, ()


def decode_mask(data: bytes, mask_format: MaskFormat | None = None) -> Picture:
    """255 on the object and 0 elsewhere. If some pixels are void, a second channel is 255 on the others."""
    mask_format = mask_format or MaskFormat()
    mask = mask_format.read_values(data)
    foreground, void = mask_format.select_values(mask.levels, mask.pattern, mask.source)
    is_final = mask.pixels.dtype == np.uint8 and mask.levels == foreground == {255}
    pixels = mask.pixels if is_final else select_pixels(mask.pixels, foreground)
    if void:
        pixels = np.dstack([pixels, ~select_pixels(mask.pixels, void)])
    return Picture(pixels, mask.orientation, mask.shape)


def select_pixels(values: np.ndarray, selected: Collection[int]) -> np.ndarray:
    """255 where a value is one of `selected`."""
    if selected is _ABOVE_THRESHOLD and values.dtype == np.uint8:
        return cv2.threshold(values, MASK_THRESHOLD, 255, cv2.THRESH_BINARY)[1]
    table = np.zeros(np.iinfo(values.dtype).max + 1, np.uint8)
    table[[value for value in selected if value < len(table)]] = 255
    return cv2.LUT(values, table) if values.dtype == np.uint8 else table[values]


def get_foreground(mask: np.ndarray) -> np.ndarray:
    """The first channel of what `decode_mask` returns."""
    return mask if mask.ndim == 2 else np.ascontiguousarray(mask[..., 0])


def describe_ambiguous_classes(class_ids: Collection[int]) -> str:
    ordered = sorted(class_ids)
    return (
        f"has class IDs {', '.join(map(str, ordered[:12]))}, so the object is ambiguous. List its IDs, as in "
        f"--set 'data.foreground=[{ordered[0]}]' or --set 'data.foreground=[{ordered[0]}-{ordered[-1]}]'."
    )
