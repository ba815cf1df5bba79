"""Infers how one set's masks are coded, and detects sets whose masks cannot be right."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np

from cmi.data.annotations.label_maps import LabelMap
from cmi.data.images import BadImage
from cmi.data.mask_files import MASK_THRESHOLD, VOID_VALUES, Pattern, Source
from cmi.data.masks import (
    MAX_INSTANCE_LEVELS,
    MaskFormat,
    describe_ambiguous_classes,
    select_pixels,
)
from cmi.data.polarity import THUMBNAIL_SIZE
from cmi.data.problems import Problem
from cmi.data.sampling import decode_file, map_readable, select_evenly
from cmi.remote import AnyPath


@dataclass(frozen=True)
class MaskSummary:
    """What inference keeps of a file."""

    levels: frozenset[int]
    pattern: Pattern
    source: Source
    thumbnail: np.ndarray

    def find_foreground(self, mask_format: MaskFormat) -> np.ndarray | None:
        """Boolean, at the thumbnail's size. None if the file is ambiguous."""
        try:
            foreground, _ = mask_format.select_values(self.levels, self.pattern, self.source)
        except BadImage:
            return None
        return select_pixels(self.thumbnail, foreground) > 0


def infer_mask_format(
    paths: Sequence[AnyPath],
    foreground: Sequence[int | str] | None,
    problems: list[Problem],
    label: str,
    label_map: LabelMap | None = None,
) -> MaskFormat:
    """For masks that are only scored against. `label` names the set in `problems`."""
    return analyse_masks(select_evenly(paths), foreground, problems, label, label_map, is_training=False)[0]


def analyse_masks(
    paths: Sequence[AnyPath],
    foreground: Sequence[int | str] | None,
    problems: list[Problem],
    label: str,
    label_map: LabelMap | None,
    is_training: bool,
) -> tuple[MaskFormat, list[MaskSummary | None]]:
    """The format, and the summary of each readable file of `paths`."""

    def report(message: str, is_fatal: bool = True) -> None:
        problems.append(Problem(label, "ambiguous" if is_fatal else "suspect", message))

    try:
        listed, unknown_class = MaskFormat.parse(foreground, label_map), None
    except KeyError as error:
        listed, unknown_class = MaskFormat.parse(None, label_map), str(error)
    summaries = map_readable(
        lambda index: decode_file(paths[index], partial(_summarise_mask, listed)), range(len(paths))
    )
    masks = [mask for mask in summaries.values() if mask.levels]
    # A set of plain black and white masks may accompany one with classes, for which the setting is meant.
    is_plain = all(mask.pattern in ("binary", "soft") and max(mask.levels) > MASK_THRESHOLD for mask in masks)
    if masks and is_plain and not {0, 255}.intersection(listed.foreground or ()):
        listed = replace(listed, foreground=None)
    elif unknown_class and masks:
        known = (
            f"The classes are {', '.join(label_map.names.values())}." if label_map else "List pixel values."
        )
        report(f"has no class {unknown_class}, which data.foreground lists. {known}")
        listed = replace(listed, foreground=frozenset())
    return _decide_format(masks, listed, report, is_training), list(map(summaries.get, range(len(paths))))


def create_thumbnail(values: np.ndarray) -> np.ndarray:
    return cv2.resize(values, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_NEAREST_EXACT)


def is_inverted(foregrounds: Iterable[np.ndarray | None]) -> bool:
    """Whether the foreground covers most of the image border in most of the masks that have any."""
    coverages = [
        np.concatenate([one[0], one[-1], one[:, 0], one[:, -1]]).mean()
        for one in foregrounds
        if one is not None and one.any()
    ]
    return bool(coverages) and float(np.median(coverages)) > (0.7 if len(coverages) > 2 else 0.9)


def _summarise_mask(mask_format: MaskFormat, data: bytes) -> MaskSummary:
    mask = mask_format.read_values(data)
    return MaskSummary(mask.levels, mask.pattern, mask.source, create_thumbnail(mask.pixels))


def _decide_format(
    masks: Sequence[MaskSummary], listed: MaskFormat, report: Callable[[str, bool], None], is_training: bool
) -> MaskFormat:
    """`masks` are not empty. `listed` is the parsed `data.foreground`, which settles every ambiguity."""
    coded, graded, soft = (
        [mask for mask in masks if mask.pattern == pattern]
        for pattern in ("class_ids", "grey_levels", "soft")
    )
    # A few files of 0 and 1 among files of 0 and 255 do not make 255 void.
    is_coded = 2 * len(coded) > len(masks)
    has_void = any(mask.levels.intersection(VOID_VALUES) for mask in coded)
    mask_format = replace(listed, class_ids=_collect_ids(coded) if is_coded and has_void else frozenset())
    if listed.foreground is not None or not masks:
        return mask_format
    if 2 * sum(map(_is_continuous, soft)) > len(masks):
        report(
            "has masks with continuous values, like depth maps. If the mask and depth directories are "
            "swapped, rename them or use --role. Otherwise list the object's values, as in "
            "--set 'data.foreground=[129-255]'.",
            True,
        )
        return mask_format
    grey_ids = _collect_ids(mask for mask in (*coded, *graded) if mask.source == "grey")
    has_instances = _has_instance_levels(graded)
    if len(grey_ids) > 1 and (
        is_coded or (not has_instances and max(grey_ids) <= MASK_THRESHOLD and not soft)
    ):
        report(describe_ambiguous_classes(grey_ids), True)
        return replace(mask_format, foreground=grey_ids)  # Otherwise every file would repeat that message.
    mask_format = replace(mask_format, is_white_foreground=not is_coded)
    if soft or graded:
        mask_format = replace(mask_format, has_instance_levels=has_instances and len(graded) >= len(soft))
    if not has_instances and len(graded) > max(len(soft), len(masks) / 10):
        # PASCAL-S grades objects by votes, and is scored at the threshold.
        assumption = "" if is_training else "Values above 128 are taken as the object. "
        report(
            f"has masks with regions in {len(grey_ids)} grey levels, which may be instances or saliency "
            f"grades. {assumption}Choose with "
            "--set 'data.foreground=[1-255]' or --set 'data.foreground=[129-255]'.",
            is_training,
        )
    if is_inverted(mask.find_foreground(mask_format) for mask in masks):
        report(
            "has masks whose white region covers the image border, so they seem to be inverted. If the "
            "object is black, use --set 'data.foreground=[0]', and if white, --set 'data.foreground=[255]'.",
            True,
        )
    return mask_format


def _collect_ids(masks: Iterable[MaskSummary]) -> frozenset[int]:
    return frozenset(level for mask in masks for level in mask.levels).difference(VOID_VALUES)


def _has_instance_levels(graded: Sequence[MaskSummary]) -> bool:
    return len(_collect_ids(graded)) < MAX_INSTANCE_LEVELS or all(map(_is_evenly_spaced, graded))


def _is_continuous(mask: MaskSummary) -> bool:
    values, maximum = mask.thumbnail, max(mask.levels)
    midtone_fraction = float(np.mean((values > 0.06 * maximum) & (values < 0.94 * maximum)))
    return len(mask.levels) > 16 and midtone_fraction > 0.4


def _is_evenly_spaced(mask: MaskSummary) -> bool:
    """As when instance numbers 1 to n are multiplied by a constant."""
    levels = np.array(sorted(mask.levels))
    return bool(np.abs(levels - np.arange(1, len(levels) + 1) * levels[-1] / len(levels)).max() <= 1)
