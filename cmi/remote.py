"""What cmi needs of a place that is not on this machine. `pipelines.s3` supplies one."""

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self


class Listed(NamedTuple):
    path: str
    """Within the folder that was listed."""
    size: int
    stamp: str
    """Changes when the file does."""


class Contents(NamedTuple):
    """What a file is known to hold."""

    size: int
    sha256: str


class Remote(ABC):
    """A file or folder. Methods that Path also has mean the same. A write is whole or does not happen.

    A service that stays out of reach raises ConnectionError.
    """

    @abstractmethod
    def __truediv__(self, part: str) -> Self: ...

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @abstractmethod
    def exists(self) -> bool:
        """Whether this is a file. Folders exist only through their files."""

    @abstractmethod
    def files(self) -> Iterator[Listed]:
        """Every file in this folder, at any depth."""

    @abstractmethod
    def read_bytes(self, at_most: int | None = None) -> bytes: ...

    @abstractmethod
    def read_part(self, start: int, length: int, contents: Contents, again: bool = False) -> bytes:
        """Some bytes of a file that is read often. `again` distrusts whatever copy is kept."""

    @abstractmethod
    def write_bytes(self, data: bytes) -> None: ...

    @abstractmethod
    def upload(self, source: Path) -> None: ...

    @abstractmethod
    def download(self, target: Path) -> None: ...

    @abstractmethod
    def unlink(self, missing_ok: bool = True) -> None: ...

    @abstractmethod
    def discard_unfinished(self) -> None:
        """Free what writes that were cut off have left in this folder."""


class ReadOnlyPath(Remote):
    """A file that is not in a file system of its own, such as a member of an archive."""

    @property
    @abstractmethod
    def backing_file(self) -> "AnyPath":
        """The file from which the bytes are read."""

    def read_part(self, start: int, length: int, contents: Contents, again: bool = False) -> bytes:
        return self.read_bytes()[start : start + length]

    def download(self, target: Path) -> None:
        target.write_bytes(self.read_bytes())

    def _raise_read_only(self, *_: Any, **__: Any) -> None:
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(self))

    write_bytes = upload = unlink = discard_unfinished = _raise_read_only


AnyPath = Path | Remote


def get_backing_file(path: AnyPath) -> AnyPath:
    """The file that a process must be able to open in order to read `path`."""
    return get_backing_file(path.backing_file) if isinstance(path, ReadOnlyPath) else path
