"""Analyses the labels of one set: their coding, and whether any of them has an object."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cmi.data import mask_inference
from cmi.data.folders import is_annotation
from cmi.data.images import read_file
from cmi.data.input_format import InputFormat
from cmi.data.inspection import inspect
from cmi.data.layout import Roots, Sample, SampleSet
from cmi.data.masks import MaskFormat, decode_mask, get_foreground
from cmi.data.polarity import THUMBNAIL_SIZE
from cmi.data.problems import Problem
from cmi.data.sampling import SAMPLE_COUNT, map_readable

Foreground = list[int | str] | None


@dataclass
class LabelAnalysis:
    roots: Roots
    foreground: Foreground
    mask_format: MaskFormat = field(default_factory=MaskFormat)
    problems: list[Problem] = field(default_factory=list)
    thumbnails: dict[Sample, np.ndarray | None] = field(default_factory=dict)
    """The foreground of the sampled labels."""

    @property
    def is_usable(self) -> bool:
        return not any(problem.fatal for problem in self.problems)

    def get_thumbnail(self, sample: Sample) -> np.ndarray | None:
        """None if the sample has no usable label."""
        if sample in self.thumbnails or not self.is_usable:
            return self.thumbnails.get(sample) if self.is_usable else None
        label = self._read_label(sample)
        return None if label is None else mask_inference.create_thumbnail(label) > 0

    def has_object(self, samples: Sequence[Sample]) -> bool | None:
        """Reads until the first label with an object. None if there is no label, or one is unreadable."""
        if any(thumbnail is not None and thumbnail.any() for thumbnail in self.thumbnails.values()):
            return True
        labelled = [sample for sample in samples if _get_label_path(sample)]
        if not labelled or not self.is_usable:
            return None
        for start in range(0, len(labelled), SAMPLE_COUNT):
            batch = labelled[start : start + SAMPLE_COUNT]
            found = map_readable(
                lambda one: None if (label := self._read_label(one)) is None else label.any(), batch
            )
            if any(found.values()) or len(found) < len(batch):
                return True if any(found.values()) else None
        return False

    def _read_label(self, sample: Sample) -> np.ndarray | None:
        path = _get_label_path(sample)
        if not path:
            return None
        if not is_annotation(path):
            return get_foreground(decode_mask(read_file(self.roots / path), self.mask_format).pixels)
        label_only = Sample(sample.name, sample.rgb, None, path)
        decoded = inspect(self.roots, label_only, THUMBNAIL_SIZE, [], InputFormat(foreground=self.foreground))
        return decoded.parts["mask"] if decoded else None


def analyse_labels(
    roots: Roots,
    sample_set: SampleSet,
    groups: Sequence[Sequence[Sample]],
    stated: Foreground,
    trained: Foreground,
) -> LabelAnalysis:
    """`groups` hold the samples to read. A model's `trained` foreground applies if it selects an object."""
    if trained and not stated:
        # Listing 0 selects something in any mask, so it must not override masks that are clear by themselves.
        for foreground in (None, trained) if {0, "0"}.intersection(trained) else (trained,):
            analysis = _analyse_with_foreground(roots, sample_set, groups, foreground)
            if analysis.is_usable and analysis.has_object(()):
                return analysis
    return _analyse_with_foreground(roots, sample_set, groups, stated)


def _analyse_with_foreground(
    roots: Roots, sample_set: SampleSet, groups: Sequence[Sequence[Sample]], foreground: Foreground
) -> LabelAnalysis:
    analysis = LabelAnalysis(roots, foreground)
    labelled = [sample for group in groups for sample in group if _get_label_path(sample)]
    paths = {one: path for one in labelled if (path := _get_label_path(one)) and not is_annotation(path)}
    if paths:
        analysis.mask_format, summaries = mask_inference.analyse_masks(
            [roots / path for path in paths.values()],
            foreground,
            analysis.problems,
            sample_set.name,
            roots.find_label_map(next(iter(paths.values()))),
            is_training=sample_set.split == "train",
        )
        for sample, summary in zip(paths, summaries, strict=True):
            analysis.thumbnails[sample] = summary.find_foreground(analysis.mask_format) if summary else None
    for group in groups if foreground is None and analysis.is_usable else ():
        if len(group) > 2 and mask_inference.is_inverted([analysis.thumbnails.get(one) for one in group]):
            message = (
                f"has black objects on white in the masks named like {group[0].mask}, and white objects in "
                "others. Invert those files, or confirm white with --set 'data.foreground=[255]'."
            )
            analysis.problems.append(Problem(sample_set.name, "ambiguous", message))
    analysis.thumbnails |= map_readable(analysis.get_thumbnail, [one for one in labelled if one not in paths])
    return analysis


def _get_label_path(sample: Sample) -> str | None:
    return sample.mask or sample.files.get("polygon")
