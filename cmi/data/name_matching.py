"""Matches the files of two roles by name, from exact equality down to the nearest timestamp."""

import bisect
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise

from cmi.data.folders import find_common_parts
from cmi.data.names import get_affix_keys, get_normalized_keys

MAX_TIME_OFFSET_SECONDS = 0.05
_TIMESTAMP = re.compile(r"(?<![\d.])(\d{1,19})(\.\d{3,})?$")
_ROLE_SUFFIX = re.compile(r"[_\-. ]+[A-Za-z].*")

_Names = Mapping[str, str]
"""A sample name by file."""
_KeyFunction = Callable[[str], Iterable[str]]


def match_names(
    first: _Names,
    second: _Names,
    first_affixes: tuple[str, ...],
    second_affixes: tuple[str, ...],
    role: str | None = None,
) -> dict[str, list[str]]:
    """The files of `second` that match each file of `first`. Several are ambiguous.

    Each rule sees only the files that stricter rules left. `role` is that of `second`, if `first` is RGB.
    """
    matches: dict[str, list[str]] = {}

    def record(found: dict[str, list[str]]) -> None:
        nonlocal first, second
        matches.update(found)
        claimed = {file for files in found.values() for file in files}
        first = {file: name for file, name in first.items() if file not in found}
        second = {file: name for file, name in second.items() if file not in claimed}

    def apply_rule(get_keys: Callable[[str, tuple[str, ...]], Iterable[str]]) -> None:
        if first and second:
            first_keys, second_keys = (
                lambda name, own=own: get_keys(name, own) for own in (first_affixes, second_affixes)
            )
            record(_match_keys(first, second, first_keys, second_keys))

    all_first, all_second = first, second
    apply_rule(lambda name, _: (name,))
    apply_rule(get_affix_keys)
    apply_rule(get_normalized_keys)
    if not role or not first or not second:
        return matches
    if not matches and not all(any("/" in name for name in side.values()) for side in (first, second)):
        apply_rule(lambda name, affixes: get_normalized_keys(name.rpartition("/")[2], affixes))
    if not matches:
        record(_match_without_common_suffix(first, second))
    # A label of a neighboring frame would be wrong, unless all labels have the other camera's times.
    if role == "depth" or not matches:
        by_time = _match_timestamps(
            _parse_timestamps(all_first, first_affixes), _parse_timestamps(all_second, second_affixes)
        )
        record({file: [other] for file, other in by_time.items() if file in first and other in second})
    return matches


def _match_keys(
    first: _Names, second: _Names, get_first_keys: _KeyFunction, get_second_keys: _KeyFunction
) -> dict[str, list[str]]:
    index = defaultdict(list)
    for file, name in second.items():
        for key in set(get_second_keys(name)):
            index[key].append(file)
    matches = {}
    for file, name in first.items():
        for key in get_first_keys(name):
            if key in index:
                matches[file] = index[key][:10]  # A longer list is no more ambiguous, and is quadratic.
                break
    return matches


def _match_without_common_suffix(first: _Names, second: _Names) -> dict[str, list[str]]:
    """A suffix that all files of a role have marks the role, as `_leftImg8bit` and `_gtFine` do."""
    if min(len(first), len(second)) < 2:
        return {}
    first_suffix, second_suffix = _find_common_suffix(first), _find_common_suffix(second)
    # Suffixes such as _cam0 and _cam1, or _left and _right, are different views.
    first_view, second_view = (
        re.sub(r"\d|left|right", "", one.lower()) for one in (first_suffix, second_suffix)
    )
    if first_view == second_view:
        return {}
    return _match_keys(
        first,
        second,
        lambda name: get_normalized_keys(name.removesuffix(first_suffix), ("rgb",)),
        lambda name: get_normalized_keys(name.removesuffix(second_suffix), ("rgb",)),
    )


def _find_common_suffix(names: _Names) -> str:
    match = _ROLE_SUFFIX.search("".join(find_common_parts(name[::-1] for name in names.values()))[::-1])
    return match[0] if match else ""


def _parse_timestamps(names: _Names, affixes: tuple[str, ...]) -> dict[str, list[tuple[float, str]]]:
    """Sorted times in seconds with their files, by the text before the timestamp."""
    sequences = defaultdict(list)
    for file, name in names.items():
        key = get_normalized_keys(name, affixes)[-1]
        key = get_affix_keys(key, affixes)[1]
        if match := _TIMESTAMP.search(key):
            time = float(match[0])
            # Unix time in seconds, milliseconds, microseconds or nanoseconds; otherwise decimal seconds.
            scale = next((10**power for power in (0, 3, 6, 9) if 5e8 <= time / 10**power < 1e10), None)
            if scale or match[2]:
                sequences[key[: match.start()].rstrip("_-. ")].append((time / (scale or 1), file))
    return {prefix: sorted(frames) for prefix, frames in sequences.items()}


def _match_timestamps(
    first: Mapping[str, list[tuple[float, str]]], second: Mapping[str, list[tuple[float, str]]]
) -> dict[str, str]:
    """Frames that are each other's nearest, within half a frame interval and MAX_TIME_OFFSET_SECONDS."""
    matches = {}
    for prefix in first.keys() & second.keys():
        intervals = [later[0] - earlier[0] for earlier, later in pairwise(first[prefix])]
        tolerance = min(MAX_TIME_OFFSET_SECONDS, statistics.median(intervals or [1]) / 2 + 1e-6)
        for time, file in first[prefix]:
            other_time, other = _find_nearest(second[prefix], time)
            if abs(other_time - time) <= tolerance and _find_nearest(first[prefix], other_time)[1] == file:
                matches[file] = other
    return matches


def _find_nearest(frames: list[tuple[float, str]], time: float) -> tuple[float, str]:
    index = bisect.bisect(frames, (time, ""))
    return min(frames[max(0, index - 1) : index + 1], key=lambda frame: abs(frame[0] - time))
