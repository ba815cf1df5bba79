"""Chooses the validation images so that no clip, stated group or pair of near-duplicates is divided."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from cmi.data.near_duplicates import Candidate, DuplicateFinder, ImageCollection
from cmi.data.split import hash_to_unit_interval, is_validation

_NUMBER = re.compile(r"(\d+(?:\.\d+)?)")
_PROBE_COUNT, _EARLY_PROBE_COUNT, _MIN_LINKED_FRACTION = 32, 12, 0.25
_MIN_CLIP_COUNT, _MIN_SCENE_LENGTH, _MAX_FRAME_DISTANCE = 3, 6, 3
_NEIGHBOUR_COUNT = 6


class Member(NamedTuple):
    """An image of a training set."""

    image_index: int
    set_name: str
    name: str
    group: str | None
    """The group that `data.groups` or the dataset states."""


@dataclass(frozen=True)
class ValidationSplit:
    image_indices: set[int]
    is_separated: bool = True
    """False if the images form one scene, which had to be cut."""


def choose_validation(members: Sequence[Member], images: ImageCollection, fraction: float) -> ValidationSplit:
    """A group is held out if the hash of its first name falls within `fraction`.

    Where that gives under half or over twice the expected count, groups are taken in hash order instead.
    """
    target = fraction * len(members)
    seeds = [member.image_index for member in members if is_validation(member.group or member.name, fraction)]
    if len(members) < 2 or (not seeds and target < 1):
        return ValidationSplit(set())
    groups = _Groups(members, images)
    chosen = [group for group in groups.expand(seeds) if groups.compute_hash(group) < fraction]
    selected = set().union(*chosen)
    is_ungrouped = selected == set(seeds) and all(len(group) == 1 for group in chosen)
    if 0 < len(selected) < len(members) and (is_ungrouped or target / 2 <= len(selected) <= 2 * target):
        return ValidationSplit(selected)
    if selected := _fill(groups, len(members), target):
        return ValidationSplit(selected)
    return ValidationSplit(_cut(members, target), is_separated=False)


class _Groups:
    """Connected components. Near-duplicates are searched for only from the groups that are asked for."""

    def __init__(self, members: Sequence[Member], images: ImageCollection) -> None:
        self._images = images
        self.keys = {member.image_index: member.group or member.name for member in members}
        self._finder = DuplicateFinder(images, list(self.keys))
        self._group_of = {index: [index] for index in self.keys}
        self._searched: set[int] = set()
        first_of_group: dict[str, int] = {}
        for member in members:
            if member.group:
                self._merge(first_of_group.setdefault(member.group, member.image_index), member.image_index)
        ungrouped = sorted((member for member in members if not member.group), key=_get_sequence_order)
        for _, sequence in groupby(ungrouped, lambda member: member.set_name):
            for first, second in _link_frames(list(sequence), images):
                self._merge(first, second)

    def compute_hash(self, group: Iterable[int]) -> float:
        return hash_to_unit_interval(min(self.keys[index] for index in group))

    def expand(self, seeds: Sequence[int]) -> list[set[int]]:
        """The complete groups of these images."""
        while True:
            roots = sorted({self._group_of[seed][0] for seed in seeds})
            groups = [set(self._group_of[root]) for root in roots]
            frontier = sorted(set().union(*groups) - self._searched)
            if not frontier:
                return groups
            self._searched.update(frontier)
            for match in self._finder.find_matches(self._images, frontier, _NEIGHBOUR_COUNT, self._is_linked):
                self._merge(match.query, match.reference)

    def _is_linked(self, candidate: Candidate) -> bool:
        return self._group_of[candidate.query] is self._group_of[candidate.reference]

    def _merge(self, first: int, second: int) -> None:
        smaller, larger = sorted((self._group_of[first], self._group_of[second]), key=len)
        if smaller is not larger:
            larger += smaller
            self._group_of.update(dict.fromkeys(smaller, larger))


def _fill(groups: _Groups, image_count: int, target: float) -> set[int]:
    """Whole groups with about `target` images. Empty if no choice leaves most images to train on."""
    selected: set[int] = set()
    visited: set[int] = set()
    oversized = []
    max_count = max(1, min(2 * target, (image_count + target) / 2, image_count - 1))
    for index in sorted(groups.keys, key=lambda index: groups.compute_hash([index])):
        if index in visited:
            continue
        [group] = groups.expand([index])
        visited |= group
        if len(selected | group) > max_count:
            oversized.append(group)
            continue
        selected |= group
        if len(selected) >= target:
            return selected
    if len(selected) >= target / 4:
        return selected
    smallest = min(oversized, key=len)
    return smallest if len(smallest) <= image_count / 2 else set()


def _cut(members: Sequence[Member], target: float) -> set[int]:
    """The last images in name order, which border on training only once. Stated groups stay whole."""
    ordered = sorted(members, key=_get_sequence_order)
    tail = ordered[-min(max(1, round(target)), len(members) - 1) :]
    stated = {member.group for member in tail if member.group}
    whole = {*tail, *(member for member in members if member.group in stated)}
    return {member.image_index for member in (whole if len(whole) < len(members) else tail)}


def _link_frames(sequence: Sequence[Member], images: ImageCollection) -> list[tuple[int, int]]:
    """Pairs of images that belong to one clip. There are none unless the set looks like a recording."""
    indices = [member.image_index for member in sequence]
    if not _is_recording(list(pairwise(indices)), images):
        return []
    linked = {
        pair for position, pair in enumerate(pairwise(indices)) if _is_continuous(indices, position, images)
    }
    by_stem = defaultdict(list)
    for member in sequence:
        parts = _NUMBER.split(member.name)
        by_stem[*parts[:-2], parts[-1]].append(member.image_index)
    links = list(linked)
    for frames in by_stem.values():
        pairs = list(pairwise(frames))
        # With several stems, as in clip3_0017, the names tell the clips, also across a cut within one.
        if len(by_stem) >= _MIN_CLIP_COUNT and 2 * len(linked.intersection(pairs)) >= len(pairs):
            links += pairs
            continue
        # Matching fails where the camera moves far, so a cut after only a few frames is not trusted.
        scene_length = 1
        for position, pair in enumerate(pairs):
            if pair in linked or min(scene_length, len(pairs) - position) < _MIN_SCENE_LENGTH:
                links.append(pair)
                scene_length += 1
            else:
                scene_length = 1
    return links


def _is_continuous(indices: Sequence[int], position: int, images: ImageCollection) -> bool:
    """Whether a frame up to `position` matches a later one. Those further out bridge a blurred frame."""
    return any(
        images.are_adjacent_frames(indices[first], indices[first + distance])
        for distance in range(1, _MAX_FRAME_DISTANCE + 1)
        for first in range(max(position + 1 - distance, 0), min(position + 1, len(indices) - distance))
    )


def _is_recording(pairs: Sequence[tuple[int, int]], images: ImageCollection) -> bool:
    """Judged on a sample of the adjacent pairs, so that a set of stills costs only a few comparisons."""
    probes = np.random.default_rng(0).permutation(len(pairs))[:_PROBE_COUNT]
    linked_count = 0
    for probe_count, position in enumerate(probes, 1):
        linked_count += images.are_adjacent_frames(*pairs[position])
        if probe_count == _EARLY_PROBE_COUNT and not linked_count:
            return False
    return linked_count >= max(1, _MIN_LINKED_FRACTION * len(probes))


def _get_sequence_order(member: Member) -> tuple[str, list[float | str]]:
    """Numbers compare by value, so that frame 10 follows frame 9."""
    parts = _NUMBER.split(member.name)
    return member.set_name, [float(part) if index % 2 else part for index, part in enumerate(parts)]
