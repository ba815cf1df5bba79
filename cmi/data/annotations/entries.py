"""Paths to annotations that have no file of their own, such as one image's part of a COCO file."""

import errno
import json
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from cmi.data.annotations.coco import CocoIndex, build_index, is_coco
from cmi.data.images import BadImage, read_file
from cmi.data.text import decode_text
from cmi.remote import AnyPath, Listed, ReadOnlyPath

ENTRY_SEPARATOR = "//"
"""Between a container and its entry, as in `result.json//7.json`. No path of a file contains it."""
EMPTY_ENTRY = "empty.txt"
"""A YOLO file with no objects. YOLO datasets omit the file of a background image."""

_index_lock = threading.Lock()


@dataclass(frozen=True)
class AnnotationEntry(ReadOnlyPath):
    container: AnyPath
    entry: str

    def __str__(self) -> str:
        return f"{self.container}{ENTRY_SEPARATOR}{self.entry}"

    def __truediv__(self, part: str) -> Self:
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(self))

    @property
    def name(self) -> str:
        return self.entry.rpartition("/")[2]

    @property
    def parent(self) -> Any:
        return self.container

    @property
    def backing_file(self) -> AnyPath:
        return self.container

    def exists(self) -> bool:
        return self.entry == EMPTY_ENTRY or self.container.exists()

    def files(self) -> Iterator[Listed]:
        return iter(())

    def read_bytes(self, at_most: int | None = None) -> bytes:
        if self.entry == EMPTY_ENTRY:
            return b""
        index = load_coco_index(self.container)
        image_index, _, file_name = self.entry.removesuffix(".json").partition("/")
        names = index.file_names[int(image_index) :][:1] if index else []
        if index is None or [_get_base_name(name) for name in names] != [file_name]:
            raise BadImage("changed while it was being read. Run the command again.")
        return index.extract_image(int(image_index))


def format_entry_path(container: str, image_index: int, file_name: str) -> str:
    """The path of one image's annotations in a COCO file. It has `file_name` so that messages do."""
    return f"{container}{ENTRY_SEPARATOR}{image_index}/{_get_base_name(file_name)}.json"


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(decode_text(data))
    except (ValueError, RecursionError) as error:
        raise BadImage(f"is not valid JSON ({error}). Replace or remove it.") from None


def load_coco_index(path: AnyPath, reload: bool = False) -> CocoIndex | None:
    """None for JSON of another kind. Each process parses a file once.

    A local file is parsed again if it changed, and a remote one only with `reload`.
    """
    status = path.stat() if isinstance(path, Path) and path.exists() else None
    with _index_lock:
        if reload and status is None:
            _load_cached_index.cache_clear()
        return _load_cached_index(path, status and (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=1024)
def _load_cached_index(path: AnyPath, version: Any) -> CocoIndex | None:
    document = parse_json(read_file(path))
    return build_index(document) if is_coco(document) else None


def _get_base_name(file_name: str) -> str:
    return file_name.replace("\\", "/").rpartition("/")[2]
