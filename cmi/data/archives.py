"""A zip or tar archive as a read-only data directory. No member is ever extracted to a path."""

import atexit
import bz2
import errno
import gzip
import lzma
import os
import posixpath
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Self

from cmi.data import names
from cmi.data.folders import ARCHIVE_SUFFIXES, find_common_parts
from cmi.errors import UserError
from cmi.files import signatures
from cmi.remote import AnyPath, Listed, ReadOnlyPath

MAX_MEMBERS = 5_000_000
MAX_EXPANSION_RATIO = 100
"""Images do not compress well, so a higher ratio means a decompression bomb."""
MIN_EXPANSION_LIMIT_BYTES = 1 << 30

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_FORMAT_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, ValueError)
_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1
_open_lock = threading.Lock()


@dataclass(frozen=True)
class ArchivePath(ReadOnlyPath):
    archive: AnyPath
    seekable_file: Path
    """The archive itself, or a local and uncompressed temporary copy."""
    version: str
    member: str = ""

    def __str__(self) -> str:
        return f"{self.archive}/{self.member}".removesuffix("/")

    def __truediv__(self, part: str) -> Self:
        return replace(self, member=posixpath.join(self.member, part))

    @property
    def name(self) -> str:
        name = self.archive.name
        suffix = next(suffix for suffix in ARCHIVE_SUFFIXES if name.lower().endswith(suffix))
        return posixpath.basename(self.member) or name[: -len(suffix)]

    @property
    def parent(self) -> Self:
        return replace(self, member=posixpath.dirname(self.member))

    @property
    def backing_file(self) -> AnyPath:
        return self.seekable_file

    def exists(self) -> bool:
        return self.member in self._get_reader().members

    def files(self) -> Iterator[Listed]:
        prefix = self.member and f"{self.member}/"
        for path, member in self._get_reader().members.items():
            if path.startswith(prefix):
                yield Listed(path[len(prefix) :], _get_size(member), self.version)

    def read_bytes(self, at_most: int | None = None) -> bytes:
        reader = self._get_reader()
        if self.member not in reader.members:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        if at_most is not None and _get_size(reader.members[self.member]) > at_most:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), str(self))
        try:
            return reader.read_member(self.member)
        except _FORMAT_ERRORS as error:
            raise OSError(errno.EIO, f"the archive is corrupt: {error}", str(self)) from None

    def _get_reader(self) -> "_Reader":
        with _open_lock:
            try:
                return _open_reader(self.seekable_file, self.version, os.getpid())
            except (*_FORMAT_ERRORS, NotImplementedError) as error:
                raise UserError(f"{self.archive} cannot be read as an archive: {error}") from None


def open_archive(archive: AnyPath) -> ArchivePath:
    """The root of the dataset in `archive`, below any directories that only wrap it."""
    version = next(signatures(archive.parent, [archive.name]))
    root = ArchivePath(archive, _get_seekable_file(archive, version), version)
    paths = [file.path for file in root.files() if not file.path.startswith(("__MACOSX/", "."))]
    for name in find_common_parts(path.split("/")[:-1] for path in paths):
        if names.folder_split(name) or (names.folder_role(name) and names.is_plain(name)):
            break
        root /= name
    return root


class _Reader:
    """An open archive. Links are resolved within it, and never reach the file system."""

    def __init__(self, file: Path) -> None:
        self.members: dict[str, zipfile.ZipInfo | tarfile.TarInfo] = {}
        self._lock = threading.Lock()
        with file.open("rb") as stream:
            start = stream.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer. Run `git lfs pull` in its repository.")
        if start.startswith(b"PK"):
            self._zip = zipfile.ZipFile(file)
            self._index_zip()
        else:
            self._tar = tarfile.open(file, "r:")  # noqa: SIM115
            self._index_tar()
        _check_expansion(sum(map(_get_size, set(self.members.values()))), file.stat().st_size)

    def read_member(self, path: str) -> bytes:
        member = self.members[path]
        if isinstance(member, zipfile.ZipInfo):
            with self._zip.open(member) as stream:
                return stream.read(member.file_size)  # Without a size, zlib would inflate up to 1 GB.
        with self._lock:
            contents = self._tar.extractfile(member)
            return contents.read() if contents else b""

    def _add_member(self, name: str, member: zipfile.ZipInfo | tarfile.TarInfo) -> None:
        if ".." in name.replace("\\", "/").split("/"):
            raise ValueError(f"its member {name} leads outside the archive.")
        if len(self.members) >= MAX_MEMBERS:
            raise ValueError(f"it is over the limit of {MAX_MEMBERS:,} files.")
        self.members[_normalize_name(name)] = member

    def _index_zip(self) -> None:
        for member in self._zip.infolist():
            if member.flag_bits & _ENCRYPTED_FLAG:
                raise ValueError("it is encrypted. Extract it first.")
            # zipfile puts no bound on the output of its other decompressors.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("its compression method is not Deflate. Extract it first.")
            name = member.filename
            if not member.flag_bits & _UTF8_FLAG:
                with suppress(UnicodeError):  # macOS and Info-ZIP write UTF-8 without the flag.
                    name = name.encode("cp437").decode()
            if not name.endswith(("/", "\\")):
                self._add_member(name, member)

    def _index_tar(self) -> None:
        links = []
        for member in self._tar:
            if member.isfile():
                self._add_member(member.name, member)
            elif member.islnk() or member.issym():
                links.append(member)
        for link in sorted(links, key=tarfile.TarInfo.issym):
            directory = posixpath.dirname(link.name) if link.issym() else ""
            target = self.members.get(_normalize_name(posixpath.join(directory, link.linkname)))
            if target is None:
                raise ValueError(f"its link {link.name} leads to no file in it. Create it with `tar -h`.")
            self._add_member(link.name, target)
        # tarfile takes a file that is cut between two members for a complete one.
        if self._tar.offset + tarfile.BLOCKSIZE > os.path.getsize(str(self._tar.name)):
            raise ValueError("it is truncated. Download or create it again.")


@lru_cache(maxsize=4)
def _open_reader(file: Path, version: str, process_id: int) -> _Reader:
    """One for each process, since a forked process would share the file offset."""
    return _Reader(file)


@cache
def _get_seekable_file(archive: AnyPath, version: str) -> Path:
    """Each seek in a compressed tar would decompress from its start, so it is decompressed once."""
    local = archive if isinstance(archive, Path) else _create_temporary_file()
    if not isinstance(archive, Path):
        archive.download(local)
    with local.open("rb") as stream:
        start = stream.read(8)
    open_compressed = next((own for magic, own in _DECOMPRESSORS.items() if start.startswith(magic)), None)
    if open_compressed is None:
        return local
    uncompressed, compressed_size = _create_temporary_file(), local.stat().st_size
    try:
        with open_compressed(local) as source, uncompressed.open("wb") as target:
            while block := source.read(1 << 20):
                _check_expansion(target.tell() + len(block), compressed_size)
                target.write(block)
    except (*_FORMAT_ERRORS, OSError) as error:
        uncompressed.unlink()
        raise UserError(f"{archive} cannot be decompressed into {uncompressed.parent}: {error}") from None
    return uncompressed


def _create_temporary_file() -> Path:
    descriptor, name = tempfile.mkstemp(prefix="cmi-archive-")
    os.close(descriptor)
    atexit.register(Path(name).unlink, missing_ok=True)
    return Path(name)


def _check_expansion(expanded_bytes: int, archive_bytes: int) -> None:
    if expanded_bytes > max(MIN_EXPANSION_LIMIT_BYTES, MAX_EXPANSION_RATIO * archive_bytes):
        raise ValueError(f"it expands to over {MAX_EXPANSION_RATIO} times its size. Extract it first.")


def _normalize_name(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")


def _get_size(member: zipfile.ZipInfo | tarfile.TarInfo) -> int:
    return member.file_size if isinstance(member, zipfile.ZipInfo) else member.size
