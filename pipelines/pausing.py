"""Ends trainings with a checkpoint: when the command is told to stop, or a node is to be taken away.

Both kinds of news are in Ray's global state, where the first worker of each training looks for them.
"""

import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import ray
from ray._private.state import state
from ray.experimental import internal_kv

from pipelines import display
from pipelines.environment import SAVING_SECONDS, get_stop_signals


def draining_nodes() -> set[str]:
    return set(state.get_draining_nodes())


def pause_was_asked() -> bool:
    return internal_kv._internal_kv_exists(_key())


@contextmanager
def saving_on_signals() -> Iterator[threading.Event]:
    """In the block, Ctrl-C, SIGTERM or SIGHUP pauses the trainings, and interrupts when the block ends."""
    asked, asked_at = threading.Event(), 0.0
    interrupts = (signal.SIGINT, signal.SIGALRM)

    def announce() -> None:
        display.note("Stopping after a checkpoint. Ctrl-C again stops at once.")
        internal_kv._internal_kv_put(_key(), b"")

    def on_signal(number: int, frame: object) -> None:
        nonlocal asked_at
        if not asked.is_set():
            asked_at = time.monotonic()
            asked.set()
            signal.alarm(SAVING_SECONDS)
            threading.Thread(target=announce, daemon=True).start()
        # Wrappers such as `timeout` and `uv run` deliver one signal twice.
        elif number in interrupts and time.monotonic() > asked_at + 0.5:
            raise KeyboardInterrupt

    before = {number: signal.signal(number, on_signal) for number in (*interrupts, *get_stop_signals())}
    try:
        yield asked
    finally:
        signal.alarm(0)
        for number, handler in before.items():
            signal.signal(number, handler)
    if asked.is_set():
        raise KeyboardInterrupt


@contextmanager
def watching(nodes: Collection[str]) -> Iterator[Callable[[], bool]]:
    """In a worker: whether its training, which runs on these nodes, must pause. Asking costs nothing."""
    must_pause, ended = threading.Event(), threading.Event()

    def watch() -> None:
        while nodes and not ended.wait(0.5):
            if pause_was_asked() or draining_nodes() & set(nodes):
                must_pause.set()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield must_pause.is_set
    finally:
        ended.set()


def _key() -> str:
    return f"cmi-pause-{ray.get_runtime_context().get_job_id()}"
