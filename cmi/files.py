"""Files that are either whole or absent, here or remote, and digests that name them."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cmi.errors import UserError
from cmi.remote import AnyPath, Remote

# Small remote files cost a round trip each, and little else.
TRANSFERS = 16


@contextmanager
def whole_file(path: AnyPath, durable: bool = True) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only if the block ends well.

    A durable file also survives a power cut, at the cost of waiting for the disk.
    """
    folder = Path(tempfile.gettempdir()) if isinstance(path, Remote) else path.parent
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield partial
        if isinstance(path, Remote):
            path.upload(partial)
            return
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(
                f"The disk that holds {folder} is full, so {path} is left as it was. "
                "Free some space, and the same command continues."
            ) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writable(folder: AnyPath) -> Iterator[Path]:
    """A folder on this machine whose files end up in `folder`."""
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(TRANSFERS) as pool:
        yield Path(scratch)
        list(pool.map(lambda file: (folder / file).upload(Path(scratch, file)), file_sizes(Path(scratch))))


@contextmanager
def local_copy(path: AnyPath) -> Iterator[Path]:
    """The file itself, or a copy of the same name on this machine."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        path.download(Path(scratch, path.name))
        yield Path(scratch, path.name)


def copy_file(source: AnyPath, target: AnyPath) -> None:
    with local_copy(source) as local, whole_file(target, durable=False) as partial:
        shutil.copyfile(local, partial)


def write_json(path: AnyPath, value: Any) -> None:
    with whole_file(path) as partial:
        partial.write_text(json.dumps(value, indent=1))


def read_json(path: AnyPath) -> Any:
    return json.loads(path.read_bytes())


def file_sizes(folder: AnyPath) -> dict[str, int]:
    """Of the files at any depth that are not hidden, by their path within the folder."""
    if isinstance(folder, Remote):
        return {file.path: file.size for file in folder.files() if os.path.basename(file.path)[0] != "."}
    return {
        str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("[!.]*") if path.is_file()
    }


def discard_unfinished(folder: AnyPath) -> None:
    """Remove what `whole_file` leaves when its process is killed. Nothing may be writing there."""
    if isinstance(folder, Remote):
        folder.discard_unfinished()
    else:
        for unfinished in folder.rglob(".*"):
            unfinished.unlink()


def remove_folder(folder: AnyPath) -> None:
    if isinstance(folder, Remote):
        for file in list(folder.files()):
            (folder / file.path).unlink()
    elif folder.exists():
        shutil.rmtree(folder)


def digest(value: Any) -> str:
    """32 hex digits that name any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def signatures(root: AnyPath, paths: Iterable[str]) -> Iterator[str]:
    """For each path within `root`, a text that changes when its file does. No file is read."""
    if isinstance(root, Remote):
        stamps = {file.path: file.stamp for file in root.files()}
        yield from (f"{root / path} {stamps.get(path)}" for path in paths)
        return
    for path in (os.path.join(root, path) for path in paths):
        stat = os.stat(path) if os.path.exists(path) else None
        # No tool can put back a change time.
        yield ascii((path, stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)))


def require_format(path: AnyPath | str, found: int, supported: int) -> None:
    if found != supported:
        raise UserError(f"{path} has format {found}, and this cmi reads format {supported}. Upgrade cmi.")
