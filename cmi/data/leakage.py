"""Decides each decoded image's split, and finds the test images that a training would see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from cmi.config.data import DataConfig
from cmi.data.fingerprints import correlate
from cmi.data.groups import Member, choose_validation
from cmi.data.layout import Layout, Sample, SampleSet
from cmi.data.names import Split
from cmi.data.near_duplicates import COPY_CORRELATION, DuplicateFinder, ImageCollection
from cmi.data.problems import Problem
from cmi.data.split import get_stated_group, has_validation_set


class Entry(NamedTuple):
    sample_set: SampleSet
    sample: Sample


@dataclass
class Assignment:
    splits: dict[int, Split]
    """By image index. An image that is dropped has none."""
    overlap: dict[int, int] = field(default_factory=dict)
    """For a test image, a near-duplicate among the images of the other splits."""
    problems: list[Problem] = field(default_factory=list)

    def select(self, *splits: Split) -> list[int]:
        return [index for index, split in self.splits.items() if split in splits]


def assign_splits(
    layout: Layout,
    entries: Sequence[Entry],
    fingerprints: np.ndarray,
    load_rgb: Callable[[Entry, Split], np.ndarray | None],
    config: DataConfig,
) -> Assignment:
    """Test sets affect the other splits only with `data.duplicates=drop`."""
    assignment = Assignment({index: entry.sample_set.split for index, entry in enumerate(entries)})
    images = ImageCollection(fingerprints, lambda index: load_rgb(entries[index], assignment.splits[index]))

    def find_duplicates(queries: list[int], references: list[int]) -> dict[int, int]:
        return DuplicateFinder(images, references).find_duplicates(images, queries) if queries else {}

    def report(duplicates: dict[int, int], consequence: str) -> None:
        for index, other in duplicates.items():
            message = f"is a near-duplicate of {entries[other].sample.rgb}. {consequence}"
            assignment.problems.append(Problem(str(entries[index].sample.rgb), "duplicate", message))

    def drop(duplicates: dict[int, int]) -> None:
        report(duplicates, "It is left out.")
        for index in duplicates:
            del assignment.splits[index]

    tests = assignment.select("test")
    if config.duplicates == "drop":
        drop(find_duplicates(assignment.select("unlabelled", "train", "validation"), tests))
    if has_validation_set(layout):
        training = assignment.select("unlabelled", "train")
        duplicates = find_duplicates(training, assignment.select("validation"))
        if config.duplicates != "keep":
            # With a fixed camera every image is a near-duplicate, and the user's own split must do.
            drop(_select_copies(duplicates, images) if len(duplicates) > len(training) / 2 else duplicates)
        kept = {index: other for index, other in duplicates.items() if index in assignment.splits}
        report(kept, "It is kept, which raises the validation scores.")
    else:
        _hold_out_validation(layout, entries, images, config, assignment)
        if config.duplicates != "keep":
            drop(find_duplicates(assignment.select("unlabelled"), assignment.select("validation")))
    images.get_keypoints.cache_clear()  # An image that has changed split is encoded differently.
    finder = DuplicateFinder(images, assignment.select("unlabelled", "train", "validation") if tests else [])
    # Set by set, so that one set's count does not depend on the others.
    for _, indices in groupby(tests, lambda index: entries[index].sample_set.name):
        assignment.overlap |= finder.find_duplicates(images, list(indices))
    report(assignment.overlap, "Its test set is scored with and without it.")
    return assignment


def _select_copies(duplicates: dict[int, int], images: ImageCollection) -> dict[int, int]:
    return {
        index: other
        for index, other in duplicates.items()
        if correlate(images.fingerprints[index], images.fingerprints[other]) >= COPY_CORRELATION
    }


def _hold_out_validation(
    layout: Layout,
    entries: Sequence[Entry],
    images: ImageCollection,
    config: DataConfig,
    assignment: Assignment,
) -> None:
    members = [
        Member(index, sample_set.name, sample.name, get_stated_group(sample, config.groups))
        for index in assignment.select("train")
        for sample_set, sample in [entries[index]]
    ]
    if config.groups and members and not any(member.group for member in members):
        message = (
            f"has no training image whose name matches data.groups, such as {members[0].name}. Correct it."
        )
        assignment.problems.append(Problem(str(layout.root), "ambiguous", message))
    validation = choose_validation(members, images, config.validation_fraction)
    assignment.splits |= dict.fromkeys(validation.image_indices, "validation")
    if not validation.is_separated:
        message = (
            "has training images that all form one scene or group, so the last by name are held out, and "
            "validation scores will be optimistic. Add a validation set from another recording."
        )
        assignment.problems.append(Problem(str(layout.root), "suspect", message))
