"""Sets from a CSV or Parquet list that gives the paths of each sample's files."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, get_args

from cmi.config.data import Role
from cmi.data import names, places
from cmi.data.folders import TABLE_SUFFIXES, Listing, Parts, find_common_parts, is_image
from cmi.data.images import BadImage
from cmi.data.layout import LABELS, Sample
from cmi.data.list_files import Row, parse_split, read_rows
from cmi.data.names import Split
from cmi.data.pairing import NO_DEPTH_REMEDY, NOUNS, create_no_depth_problem
from cmi.data.problems import Problem, format_examples
from cmi.remote import AnyPath

_ROLES = frozenset(get_args(Role))
_MAX_LISTS = 32


class ListedSet(NamedTuple):
    source: str
    """The list's path."""
    split: Split | None
    samples: list[Sample]

    @property
    def roles(self) -> set[str]:
        return {role for sample in self.samples for role in sample.files}


def find_path_lists(
    root: AnyPath, listing: Listing, needed: tuple[Role, ...], problems: list[Problem]
) -> dict[str, list[Row]]:
    """The tables in `root` that have a column for each `needed` input and label, and whose paths exist."""
    tables = [file for parts, files in listing[:1] for file in files if file.lower().endswith(TABLE_SUFFIXES)]
    if not tables:
        return {}
    existing = {"/".join((*parts, file)) for parts, files in listing for file in files}
    found = {}
    for file in tables[:_MAX_LISTS]:
        try:
            rows = read_rows(root / file, "rgb")
        except BadImage:
            continue  # It is reported when it is read as a split list.
        columns = {column for row in rows for column in row.cells}
        has_labels = not columns.isdisjoint(LABELS) or set(needed).isdisjoint(LABELS)
        if len(columns & _ROLES) > 1 and has_labels and columns.issuperset(set(needed).difference(LABELS)):
            paths = (row.cells[role] for row in rows[:100] for role in row.cells if role in _ROLES)
            is_present = [_resolve_path(root, path) in existing for path in paths]
            if 2 * sum(is_present) > len(is_present):
                found[file] = rows
    listed = {
        _resolve_path(root, row.cells[role])
        for rows in found.values()
        for row in rows
        for role in _ROLES & row.cells.keys()
    }
    if found and (unlisted := sorted(filter(is_image, existing - listed))):
        message = f"omits {len(unlisted):,} images, which are skipped: {format_examples(unlisted)}."
        problems.append(Problem(" and ".join(found), "unused", message))
    return found


def read_listed_sets(
    root: AnyPath, tables: Mapping[str, list[Row]], problems: list[Problem]
) -> dict[Parts, ListedSet]:
    """The sets by place, which is the `set` column and the split. A sample has all files of its row."""
    rows_by_rgb: dict[str, tuple[Split | None, dict[str, str], dict[str, str], str]] = {}
    for list_path, rows in tables.items():
        has_splits = any("split" in row.cells for row in rows)
        for number, cells in rows:
            location = f"{list_path}:{number}"
            split = parse_split(cells.get("split", "") if has_splits else list_path.rpartition(".")[0])
            files = {role: _resolve_path(root, path) for role, path in cells.items() if role in _ROLES}
            if outside := [cells[role] for role, path in files.items() if not path]:
                message = f"has a path outside the list's directory: {outside[0]}. Move the list up."
                problems.append(Problem(location, "unreadable", message))
            elif "rgb" not in files:
                problems.append(Problem(location, "unused", "has no RGB path, and is skipped."))
            elif has_splits and not split:
                message = f"has the split {cells.get('split', '')!r}. Use train, val, test or unlabelled."
                problems.append(Problem(location, "unreadable", message))
            elif rows_by_rgb.setdefault(files["rgb"], (split, files, cells, list_path))[:2] != (split, files):
                message = f"lists {files['rgb']} again, with other files or another split. Keep one."
                problems.append(Problem(location, "ambiguous", message))
    grouped = defaultdict(list)
    for split, files, cells, list_path in rows_by_rgb.values():
        set_name = cells.get("set", "").replace("/", "_")
        # A list that states no split must not move the images of a test directory into training.
        split = split or places.stated_split((*files["rgb"].split("/")[:-1], set_name))
        grouped[set_name, split].append((files, cells, list_path))
    split_counts = Counter(set_name for set_name, _ in grouped)
    sets = {}
    for (set_name, split), own in grouped.items():
        place = (set_name,) if set_name and split_counts[set_name] == 1 else (set_name, split or "")
        sample_names = _create_sample_names([files["rgb"] for files, _, _ in own])
        samples = [
            Sample.of(name, files, group=cells.get("group"))
            for name, (files, cells, _) in zip(sample_names, own, strict=True)
        ]
        sets[tuple(filter(None, place))] = ListedSet(
            own[0][2], split, sorted(samples, key=lambda one: one.name)
        )
    return sets


def select_samples(
    listed: ListedSet, roles: tuple[Role, ...], extras: tuple[Role, ...], problems: list[Problem]
) -> list[Sample]:
    """The samples with only these roles. An empty depth cell is a dropped frame."""
    for role in set(roles) - listed.roles:
        message = (
            f"has no {NOUNS[role]}s for {listed.split or 'its'} images. Add paths in a column named {role}."
        )
        problems.append(
            Problem(listed.source, "missing", f"{message} {NO_DEPTH_REMEDY}" if role == "depth" else message)
        )
    if not listed.roles.issuperset(roles):
        return []
    samples = []
    for sample in listed.samples:
        files: dict[str, str] = {role: path for role, path in sample.files.items() if role in roles + extras}
        if absent := [role for role in roles if role not in files and role != "depth"]:
            message = f"has no {NOUNS[absent[0]]} in {listed.source}, and is skipped."
            problems.append(Problem(files["rgb"], "unused", message))
            continue
        if "depth" in roles and "depth" not in files:
            problems.append(create_no_depth_problem(files["rgb"]))
        samples.append(Sample.of(sample.name, files, group=sample.group))
    return samples


def _resolve_path(root: AnyPath, text: str) -> str:
    """The normalized path within `root`, or an empty string if `text` leads outside it."""
    path = text.replace("\\", "/").removeprefix(f"{root}/")
    if path.startswith("/") and isinstance(root, Path) and "\0" not in path:
        # `root` is resolved, and the list may spell it through a link.
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        path = path.removeprefix(f"{root}/")
    if "://" in path or "\0" in path or (path[1:2] == ":" and PureWindowsPath(path).drive):
        return ""
    path = posixpath.normpath(path)
    return "" if path.startswith("/") or path.partition("/")[0] == ".." else path


def _create_sample_names(paths: list[str]) -> list[str]:
    """The files' stems if those are unique, as in a directory, and otherwise their paths."""
    prefix_length = sum(len(name) + 1 for name in find_common_parts(path.split("/")[:-1] for path in paths))
    stems = [names.sample_name(posixpath.basename(path)) for path in paths]
    relative = [names.sample_name(path[prefix_length:]) for path in paths]
    unique = (own for own in (stems, relative) if len(set(own)) == len(own))
    return next(unique, [names.readable(path[prefix_length:]) for path in paths])
