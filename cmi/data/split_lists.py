"""Split lists: `train.txt`, Pascal VOC's ImageSets, and tables with a split column."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cmi.data import names
from cmi.data.folders import TABLE_SUFFIXES, Listing, Parts, is_image
from cmi.data.images import BadImage
from cmi.data.list_files import parse_header, parse_split, read_rows
from cmi.data.names import SPLITS, Split
from cmi.data.problems import Problem, ambiguous, format_examples
from cmi.data.rgb_index import RgbFile, RgbIndex, is_ambiguous
from cmi.data.text import read_lines
from cmi.remote import AnyPath

_LIST_WORDS = {
    "list",
    "lists",
    "splits",
    "ids",
    "id",
    "names",
    "files",
    "filenames",
    "index",
    "pairs",
    "pair",
}
_MAX_TABLES = 200
_FIELD_SEPARATOR = re.compile(r"[\s,;]+")


class _InvalidSplit(BadImage):
    """A split column has a value that is no split."""


@dataclass
class SplitList:
    path: str
    split: Split
    images: list[RgbFile]
    groups: dict[str, str] = field(default_factory=dict)
    """The group of each RGB path, if the list has that column."""
    unmatched: list[str] = field(default_factory=list)
    """The entries that match no image."""
    is_fallback: bool = False
    """True for `trainval.txt`, which overlaps the validation list by design."""


class Subset(NamedTuple):
    """The part of a candidate set that belongs to one split."""

    place: Parts
    split: Split
    members: set[str] | None
    """Paths of RGB images, or None for all."""


def read_split_lists(
    root: AnyPath, listing: Listing, index: RgbIndex, problems: list[Problem]
) -> list[SplitList]:
    split_lists: list[SplitList] = []
    for parts, file in find_list_files(listing):
        path, stem = "/".join((*parts, file)), file.rpartition(".")[0]
        file_split = _parse_list_name(stem)
        try:
            if file.lower().endswith(TABLE_SUFFIXES):
                entries = list(_read_table_entries(root / path, file_split))
            else:
                lines = read_lines(root / path)
                entries = [(line, file_split, None) for line in dict.fromkeys(lines) if file_split]
        except BadImage as error:
            is_list = file_split or "split" in stem.lower() or isinstance(error, _InvalidSplit)
            problems.append(Problem(path, "unreadable" if is_list else "unused", str(error)))
            continue
        by_split: dict[Split, SplitList] = {}
        for number, (entry, split, group) in enumerate(entries):
            own = by_split.setdefault(
                split, SplitList(path, split, [], is_fallback=stem.lower() == "trainval")
            )
            images = _resolve_entry(entry, index, parts, split, path, problems)
            own.images += images
            own.groups |= {image.path: group for image in images if group}
            if not images and (number or not parse_header(entry)):
                own.unmatched.append(entry[:100])
        if not entries and (file_split or "split" in stem.lower()):
            problems.append(Problem(path, "unused", "assigns no image to a split, and is skipped."))
        if absent := [entry for own in by_split.values() for entry in own.unmatched]:
            message = f"lists {len(absent):,} names that match no RGB image: {format_examples(absent)}."
            problems.append(Problem(path, "unused", message))
        split_lists += by_split.values()
    return split_lists


def divide_sets(
    split_lists: list[SplitList],
    stated: Mapping[Parts, Split | None],
    images: Mapping[Parts, list[str]],
    problems: list[Problem],
) -> dict[Parts, list[Subset]]:
    """The subsets of each set that a list mentions. `images` has each set's RGB paths.

    An image that is stated to be in several splits goes to the most held-out one.
    """
    assigned: dict[Parts, dict[str, Split]] = defaultdict(dict)
    for split_list in sorted(split_lists, key=lambda one: (one.is_fallback, -SPLITS.index(one.split))):
        conflicts = []
        for place, path, _ in split_list.images:
            if place not in stated:
                continue
            own_split, split = stated[place], split_list.split
            is_held_out = own_split in ("validation", "test") and SPLITS.index(own_split) > SPLITS.index(
                split
            )
            if is_held_out or assigned[place].setdefault(path, split) != split:
                conflicts.append(path)
        if conflicts and not split_list.is_fallback:
            message = f"lists {len(conflicts):,} images as {split_list.split} that are held out elsewhere"
            message += f", and stay so: {format_examples(conflicts)}."
            problems.append(Problem(split_list.path, "suspect", message))
    trains_on_unlisted = any(split is None for place, split in stated.items() if place not in assigned)
    trains_on_unlisted &= "train" not in stated.values()
    subsets = {}
    for place, by_path in assigned.items():
        members: dict[Split, set[str]] = defaultdict(set)
        for path, split in by_path.items():
            members[split].add(path)
        if unlisted := [path for path in images[place] if path not in by_path]:
            own_split = stated[place] or ("test" if "train" in stated.values() else "train")
            if own_split in members:
                message = f"has {len(unlisted):,} RGB images in no split list, which are skipped"
                problems.append(
                    Problem("/".join(place) or ".", "unused", f"{message}: {format_examples(unlisted)}.")
                )
            else:
                members[own_split] = set(unlisted)
                trains_on_unlisted |= own_split == "train"
        subsets[place] = [Subset(place, split, own) for split, own in members.items()]
    for one in split_lists if trains_on_unlisted else ():
        if one.unmatched and one.split in ("validation", "test") and one.split not in stated.values():
            message = (
                "has names that match no RGB image, which could leave held-out images in training. Correct "
                f"them, list the training images in train.txt, or skip it with --role {one.path}=ignore."
            )
            problems.append(Problem(one.path, "missing", message))
    return subsets


def _parse_list_name(stem: str) -> Split | None:
    """The split of `train`, `val_list` or `NLPR_test`, and none for `train_log`."""
    is_plain = _LIST_WORDS.issuperset(names.find_other_words(stem))
    return (
        parse_split(stem) if is_plain or names.ends_with_split(stem) or stem.lower() == "trainval" else None
    )


def find_list_files(listing: Listing) -> Iterator[tuple[Parts, str]]:
    directories = {parts for parts, _ in listing}
    table_count = 0
    for parts, files in listing:
        is_image_set = parts[-2:-1] == ("ImageSets",)
        # Pascal VOC has different splits for its other tasks.
        if is_image_set and parts[-1] != "Segmentation" and (*parts[:-1], "Segmentation") in directories:
            continue
        found = [file for file in files if file.lower().endswith((".txt", ".lst", ".list", *TABLE_SUFFIXES))]
        # Many text files are per-image annotations, of which one may be `toy_train.txt`.
        is_label_directory = bool(parts) and any(map(names.folder_role, parts[-2:])) and not is_image_set
        if is_label_directory and sum(not _parse_list_name(file.rpartition(".")[0]) for file in found) > 3:
            continue
        image_stems = {file.rpartition(".")[0] for file in files if is_image(file)} if found else set()
        splits = {file: _parse_list_name(file.rpartition(".")[0]) for file in found}
        plain = [
            file for file in found if _LIST_WORDS.issuperset(names.find_other_words(file.rpartition(".")[0]))
        ]
        has_plain_lists = any(splits[file] for file in plain)
        for file in found:
            stem = file.rpartition(".")[0]
            if stem in image_stems:
                continue
            if stem.lower() == "trainval":
                if not any(splits[other] == "train" for other in plain):
                    yield parts, file
            elif splits[file]:
                # Beside train.txt, cat_train.txt lists one class.
                if file in plain or not has_plain_lists:
                    yield parts, file
            elif file.lower().endswith(TABLE_SUFFIXES) and (table_count := table_count + 1) <= _MAX_TABLES:
                yield parts, file


def _read_table_entries(path: AnyPath, file_split: Split | None) -> Iterator[tuple[str, Split, str | None]]:
    rows = read_rows(path, None if file_split else "split")
    # A column of fold numbers states no splits.
    has_splits = any(parse_split(row.cells.get("split", "")) for row in rows)
    for number, cells in rows:
        entry = cells.get("rgb") or cells.get("name") or cells.get("group")
        split = parse_split(cells.get("split", "")) if has_splits else file_split
        if entry and has_splits and "split" in cells and not split:
            raise _InvalidSplit(f"has the split {cells['split']!r} in row {number}. Use train, val or test.")
        if entry and split:
            yield entry, split, cells.get("group")


def _resolve_entry(
    entry: str, index: RgbIndex, origin: Parts, split: Split, list_path: str, problems: list[Problem]
) -> list[RgbFile]:
    """A line may be a name with spaces, or start with a path and continue with others."""
    first_field = _FIELD_SEPARATOR.split(entry)[0].strip("\"'")
    # pandas writes 5 as 5.0 in a column that has an empty cell.
    texts = [entry.strip("\"'"), first_field, first_field.removesuffix(".0")]
    for text in [first_field] if is_image(first_field) else dict.fromkeys(texts):
        if images := index.find_images(text, origin, split):
            if is_ambiguous(images):
                problems.append(ambiguous(f"{list_path}: {text}", (image.path for image in images[:10])))
            return images[:10]
        if images := index.find_directory(text, origin, split):
            return images
    return []
