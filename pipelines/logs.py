"""Logging: to the terminal, and to a file for each command and each worker."""

import logging
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from cmi.errors import UserError
from cmi.files import copy_file
from cmi.remote import AnyPath
from pipelines import display

LOGS = "logs"
_LOGGER_NAMES = ("cmi", "pipelines")
_FORMATTER = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")


class CallbackHandler(logging.Handler):
    """Passes on each message of at least `level`, other than those that `display` has shown."""

    def __init__(self, callback: Callable[[int, str], object], level: int) -> None:
        super().__init__(level)
        self.callback = callback
        self.addFilter(lambda record: record.name != display.logger.name)

    def emit(self, record: logging.LogRecord) -> None:
        self.callback(record.levelno, self.format(record))


class LogFile(logging.Handler):
    """A log in `directory`, written line by line once `is_wanted` holds. A remote one is sent at the end.

    A log that cannot be written, as on a full disk, never ends the work or hides its error.
    """

    def __init__(self, directory: AnyPath, label: str, is_wanted: Callable[[], bool] = lambda: True) -> None:
        super().__init__()
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-{uuid.uuid4().hex[:6]}.log"
        self.path, self._is_wanted = directory / name, is_wanted
        self.local_path = self.path if isinstance(self.path, Path) else Path(tempfile.gettempdir(), name)
        self._pending_lines: list[str] = []
        self._file: TextIO | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self._pending_lines.append(display.printable(_FORMATTER.format(record)) + "\n")
        self.flush()

    def flush(self) -> None:
        if self._pending_lines and self._is_wanted():
            lines, self._pending_lines = self._pending_lines, []
            with suppress(OSError):
                self.local_path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._file or self.local_path.open("a", encoding="utf-8", buffering=1)
                self._file.writelines(lines)

    def close(self) -> None:
        self.flush()
        file, self._file = self._file, None
        if file:
            with suppress(OSError, UserError):
                file.close()
                if self.path != self.local_path:
                    copy_file(self.local_path, self.path)
                    self.local_path.unlink()
        super().close()


@contextmanager
def attach_handler(handler: logging.Handler) -> Iterator[None]:
    """In the block, `handler` gets the records of cmi's loggers. It is closed afterwards."""
    loggers = [logging.getLogger(name) for name in _LOGGER_NAMES]
    for logger in loggers:
        logger.setLevel(logging.DEBUG)
        # Libraries add handlers to the root logger, which would print each record again.
        logger.propagate = False
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
            if not logger.handlers:
                logger.setLevel(logging.NOTSET)
                logger.propagate = True
        handler.close()


def create_terminal_handler() -> logging.Handler:
    def show(level: int, message: str) -> None:
        display.write(f"Warning: {message}" if level == logging.WARNING else message)

    return CallbackHandler(show, logging.WARNING)
