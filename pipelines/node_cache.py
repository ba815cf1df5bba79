"""Copies of remote shards on this machine's disk, shared by its processes and named by checksum."""

import math
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock

from cmi.errors import UserError
from cmi.files import file_digest
from cmi.remote import Contents, Remote

DEFAULT_GB = 50
# Training reads from all shards at once. If copies in use could be evicted, a set larger than the
# cache would fetch a whole shard for each sample.
IN_USE_SECONDS = 600
_LEFT_FREE = 2 << 30
_FETCHES = 3


def cache_folder() -> Path:
    return Path(os.environ.get("CMI_CACHE") or Path.home() / ".cache" / "cmi").expanduser().absolute()


@dataclass(frozen=True)
class NodeCache:
    folder: Path
    limit: float

    @classmethod
    def configured(cls) -> Self:
        text = os.environ.get("CMI_CACHE_GB") or str(DEFAULT_GB)
        with suppress(ValueError):
            if 0 <= float(text) < math.inf:
                return cls(cache_folder() / "shards", float(text) * 1e9)
        raise UserError(f"CMI_CACHE_GB={text}: give a number of gigabytes, such as {DEFAULT_GB}.")

    def read(self, source: Remote, contents: Contents, start: int, length: int, again: bool) -> bytes | None:
        """None if there is no room for the file."""
        path = self.folder / f"{contents.sha256}.tar"
        if again:
            path.unlink(missing_ok=True)
        while path.exists() or self._fetch(source, contents, path):
            # Another process may evict it first.
            with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
                os.utime(file.fileno())
                return os.pread(file.fileno(), length, start)
        return None

    def _fetch(self, source: Remote, contents: Contents, path: Path) -> bool:
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        # Few enough locks that they never need removing.
        with FileLock(self.folder / "locks" / contents.sha256[:2]):
            if path.exists():
                return True
            if not self._reserve(partial, contents.size):
                return False
            try:
                for _ in range(_FETCHES):
                    source.download(partial)
                    if file_digest(partial) == contents.sha256:
                        partial.replace(path)
                        return True
                    os.truncate(partial, 0)
                    os.truncate(partial, contents.size)
            finally:
                partial.unlink(missing_ok=True)
        raise UserError(f"{source} is damaged: its checksum is not the manifest's. Delete it and run again.")

    def _reserve(self, partial: Path, size: int) -> bool:
        """Make room by evicting the least recently used, and hold it with a file of that size."""
        with FileLock(self.folder / "locks" / "space"):
            partial.unlink(missing_ok=True)
            kept = []
            for path in self.folder.glob("*.*"):
                with suppress(FileNotFoundError):
                    stat = path.stat()
                    kept.append((stat.st_mtime, stat.st_size, path))
            within_limit = self.limit - sum(length for _, length, _ in kept)
            lacking = size - min(within_limit, shutil.disk_usage(self.folder).free - _LEFT_FREE)
            idle = sorted(entry for entry in kept if entry[0] < time.time() - IN_USE_SECONDS)
            if lacking > sum(length for _, length, _ in idle):
                return False
            for _, length, path in idle:
                if lacking > 0:
                    path.unlink(missing_ok=True)
                    lacking -= length
            with partial.open("wb") as file:
                file.truncate(size)
            return True
