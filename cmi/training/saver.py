"""Decides when to write a checkpoint, and writes it while the training goes on."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager

from cmi.remote import AnyPath
from cmi.training.checkpoint import Checkpoint

# An epoch's end also writes a checkpoint if all the work of it stays below this share of the time.
SAVING_SHARE = 0.01


class Saver(AbstractContextManager["Saver"]):
    """Leaving the block waits for the last write, and raises what made it fail."""

    def __init__(self, path: AnyPath, step: int, interval: float, on_saved: Callable[[int], None]) -> None:
        self.path, self.interval, self.on_saved = path, interval, on_saved
        self.step = step
        """That of the checkpoint in the store."""
        self._born = self._last = time.monotonic()
        self._took = self._held_up = 0.0
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    @property
    def share(self) -> float:
        """Of the time so far, how much the training has spent on checkpoints."""
        return self._held_up / (time.monotonic() - self._born)

    def is_due(self, ends_epoch: bool) -> bool:
        if self._writing and not self._writing.done():
            return False
        self.wait()
        unsaved = time.monotonic() - self._last
        return unsaved >= self.interval or (ends_epoch and self._took <= SAVING_SHARE * unsaved)

    def save(self, snapshot: Callable[[], Checkpoint]) -> None:
        self._last = started = time.monotonic()
        self.wait()
        self._writing = self._thread.submit(self._write, snapshot(), started)
        self._held_up += time.monotonic() - started

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def __exit__(self, *error: object) -> None:
        self._thread.shutdown()
        self.wait()

    def _write(self, checkpoint: Checkpoint, started: float) -> None:
        checkpoint.save(self.path)
        self.step, self._took = checkpoint.progress.step, time.monotonic() - started
        self.on_saved(self.step)
