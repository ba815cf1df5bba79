"""Locks that end with their holder, on a disk or on S3."""

import fcntl
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from filelock import FileLock, Timeout

from cmi.errors import UserError
from cmi.remote import AnyPath
from pipelines import display

if TYPE_CHECKING:
    from pipelines.s3 import S3Path

LEASE_SECONDS = 20.0
_FREE = b"free"


@contextmanager
def locked(path: AnyPath, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    if isinstance(path, Path):
        lock = FileLock(path)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
    else:
        with _Lease(cast("S3Path", path)).held(on_wait):
            yield


def is_held(path: AnyPath) -> bool:
    """Whether a live process holds the lock. On S3, a dead holder takes LEASE_SECONDS to recognise."""
    if isinstance(path, Path):
        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False
    lease = cast("S3Path", path)
    state, version = lease.read_with_version()
    if version is None or state.startswith(_FREE):
        return False
    deadline = time.monotonic() + LEASE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(LEASE_SECONDS / 20)
        if lease.read_with_version()[1] != version:
            return True
    return False


class _Lease:
    """An object that its holder keeps rewriting. Whoever sees it stand still may take it over.

    Each write is conditional on the version before, and no two machines' clocks are compared.
    """

    def __init__(self, path: "S3Path") -> None:
        self.path = path
        self.version: str | None = None

    @contextmanager
    def held(self, on_wait: Callable[[], None]) -> Iterator[None]:
        self._acquire(on_wait)
        released = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[released], daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            with suppress(ConnectionError, UserError):  # Then it expires.
                if self.version:
                    self._write(self.version, _FREE)

    def _acquire(self, on_wait: Callable[[], None]) -> None:
        seen, since, pause = None, 0.0, 0.02
        while True:
            state, version = self.path.read_with_version()
            expired = version == seen and time.monotonic() - since > LEASE_SECONDS
            if version is None or state.startswith(_FREE) or expired:
                if self._write(version):
                    return
            elif version != seen:
                if seen is None:
                    on_wait()
                seen, since = version, time.monotonic()
            time.sleep(pause := min(1.5 * pause, 1))

    def _renew(self, released: threading.Event) -> None:
        while self.version and not released.wait(LEASE_SECONDS / 5):
            with suppress(ConnectionError, UserError):  # The work itself will meet and report these.
                if not self._write(self.version):
                    display.note(f"Another cmi took over {self.path} while this one was cut off from S3.")
                    os.kill(os.getpid(), signal.SIGTERM)

    def _write(self, version: str | None, state: bytes = b"held") -> bool:
        self.version = self.path.write_if_unchanged(b"%s %s" % (state, uuid.uuid4().hex.encode()), version)
        return self.version is not None
