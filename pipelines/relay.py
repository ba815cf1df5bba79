"""Sends a training's events to MLflow from a thread, so that a slow or absent server stalls nothing."""

import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mlflow.exceptions import MlflowException

from cmi.training.events import Event, Point, Report, Started
from pipelines.tracking import Run

_RETRY_SECONDS = 5


@contextmanager
def relaying(run: Run) -> Iterator[Report]:
    """What has not arrived when the block ends is in the checkpoint, and is sent after the training."""
    events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
    ended = threading.Event()

    def send() -> None:
        unsent: list[Event | None] = []
        while None not in unsent:
            unsent += [events.get() for _ in range(events.qsize() or int(not unsent))]
            try:
                for event in unsent:
                    if isinstance(event, Started):
                        run.set_tags({f"cmi.{name}": value for name, value in event.setup.items()})
                run.log_points((event.step, event.metrics) for event in unsent if isinstance(event, Point))
                unsent = [event for event in unsent if event is None]
            except MlflowException:
                ended.wait(_RETRY_SECONDS)

    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    patience: float | None = _RETRY_SECONDS
    try:
        yield events.put
        patience = None
    finally:
        events.put(None)
        ended.set()
        sender.join(patience)
