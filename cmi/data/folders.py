"""Lists the files under a folder, without what operating systems leave behind."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from cmi.data.images import DEPTH_SUFFIXES, SUFFIXES
from cmi.errors import UserError
from cmi.remote import AnyPath, Remote

OUTPUT_MARKER = ".cmi-output"
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
_JOURNAL = ".cmi-predictions"
_STORE_LOCKS, _STORE_TRACKING = "locks", "mlflow"
_STAGE_KEY = re.compile(r"[0-9a-f]{20}")
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}

Parts = tuple[str, ...]
Listing = list[tuple[Parts, list[str]]]
_Walk = Iterator[tuple[Parts, list[str], list[str]]]
"""As from os.walk: a folder, its subfolders, which the caller may prune, and its files."""


def make_output_folder(folder: AnyPath) -> None:
    """Mark `folder` as output, so that its images are never discovered as data, unless it may hold data."""
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
        names = (f"{path.name}/" if path.is_dir() else path.name for path in folder.iterdir())
    else:
        names = (file.path for file in folder.files())
    if not any(name == OUTPUT_MARKER or "/" in name or is_depth_file(name) for name in names):
        (folder / OUTPUT_MARKER).write_bytes(b"")


def find_common_parts(paths: Iterable[Sequence[str]]) -> Parts:
    """The leading components that all `paths` share."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*paths, strict=False))
    return tuple(column[0] for column in columns)


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def is_array(name: str) -> bool:
    """Whether the file has a format that is read for depth only."""
    return name[name.rfind(".") :].lower() in DEPTH_SUFFIXES


def is_depth_file(name: str) -> bool:
    return is_image(name) or is_array(name)


def is_dataset_file(name: str) -> bool:
    """Whether the file is an archive or a path list, either of which can replace a data directory."""
    return name.lower().endswith((*ARCHIVE_SUFFIXES, *TABLE_SUFFIXES))


def is_annotation(name: str) -> bool:
    """Whether a label with this name is COCO, LabelMe or YOLO text, which must be rasterized."""
    return name.lower().endswith((".json", ".txt", ".xml"))


def walk(
    root: AnyPath,
    skipped_outputs: list[Parts] | None = None,
    is_requested: Callable[[Parts], bool] = lambda parts: False,
) -> Iterator[tuple[Parts, list[str]]]:
    """Each directory's path within `root`, with the sorted names of its files. Follows links.

    Directories that cmi wrote are skipped unless `is_requested`. Those that hold images, apart from
    a store's own and from previews, are appended to `skipped_outputs`.
    """
    stores: set[Parts] = set()
    journals: set[Parts] = set()
    output: Parts | None = None
    is_reported = False
    for parts, subfolders, files in _walk_local(root) if isinstance(root, Path) else _walk_remote(root):
        if output and parts[: len(output)] != output:
            output = None
        is_marked = bool(parts) and OUTPUT_MARKER in files and not is_requested(parts)
        is_stage = len(parts) > 1 and parts[:-2] in stores and _STAGE_KEY.fullmatch(parts[-1])
        is_internal = parts[:-1] in journals or (parts[:-1] in stores and parts[-1:] == (_STORE_TRACKING,))
        if is_stage or (is_marked and (output or is_internal)):
            subfolders.clear()
            continue
        if _STORE_LOCKS in subfolders or OUTPUT_MARKER in files:
            stores.add(parts)
        if _JOURNAL in files:
            journals.add(parts)
        if is_marked:
            output, is_reported = parts, False
        subfolders[:] = sorted(sub for sub in subfolders if sub[:1] != "." and sub.lower() not in _LITTER)
        if not output:
            yield parts, sorted(file for file in files if not _is_litter(file))
        elif skipped_outputs is None or is_reported:
            subfolders.clear()
        elif any(map(is_image, files)):
            skipped_outputs.append(output)
            is_reported = True


def files_under(root: AnyPath) -> list[str]:
    return ["/".join((*parts, file)) for parts, files in walk(root) for file in files]


def images_under(root: AnyPath) -> list[str]:
    found = list(filter(is_image, files_under(root)))
    if not found:
        raise UserError(f"{root} holds no images.")
    return found


def _walk_local(root: Path) -> _Walk:
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Give the directory that holds the images.")

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be listed ({error.strerror}).")

    for name, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(name)
        parts = folder.relative_to(root).parts
        if folder.is_symlink() and any(map(folder.samefile, folder.parents[: len(parts)])):
            subfolders.clear()
        else:
            yield parts, subfolders, files


def _walk_remote(root: Remote) -> _Walk:
    files: dict[Parts, list[str]] = defaultdict(list)
    for file in root.files():
        *folder, name = file.path.split("/")
        files[tuple(folder)].append(name)
    if not files:
        raise UserError(f"{root} holds no files. Give the folder that holds the images.")
    children: dict[Parts, set[str]] = defaultdict(set)
    for parts in files:
        for level, name in enumerate(parts):
            children[parts[:level]].add(name)
    waiting: list[Parts] = [()]
    while waiting:
        parts = waiting.pop()
        subfolders = list(children[parts])
        yield parts, subfolders, files.pop(parts, [])
        waiting += [(*parts, name) for name in reversed(subfolders)]


def _is_litter(file: str) -> bool:
    return file.lower() in _LITTER or file.startswith("._") or (file[0] == "." and not is_image(file))
