"""Tells the failures of a worker that a retry may cure from those that it would repeat."""

import re
import traceback
from pathlib import Path

from cmi.errors import Paused, UserError, WorkerError

HOST_MEMORY_MESSAGE = (
    "The host ran out of memory. Raise train.accumulation, which keeps the batch size, or lower "
    "data.size, --workers or tune.trials_per_gpu."
)
# torch reports most of these as a plain RuntimeError, so only the text identifies them.
_TRANSIENT = re.compile(
    r"gloo|NCCL|Connection (closed|reset)|torch\.distributed\.Dist\w*Error|ray\.exceptions\."
    r"|uncorrectable|unspecified launch failure|busy or unavailable"
)
_OUT_OF_MEMORY = re.compile(r"MemoryError|can't allocate memory|Cannot allocate memory|running low on memory")
_CGROUP_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")


class Crashed(UserError):
    """A failure that need not happen again: a lost process or node, or a service out of reach."""


def classify_exception(error: Exception) -> Exception:
    """What a worker raises for `error`. Call this in the worker, where the traceback is."""
    if isinstance(error, Paused | UserError | WorkerError):
        return error
    summary = "".join(traceback.format_exception_only(error)).strip()
    if _OUT_OF_MEMORY.search(summary):
        return UserError(f"{HOST_MEMORY_MESSAGE}\n{summary}")
    if isinstance(error, ConnectionError):
        return Crashed(str(error))
    if isinstance(error, OSError):
        return error
    if _TRANSIENT.search(summary):
        return Crashed(summary)
    return WorkerError("".join(traceback.format_exception(error)).strip())


def select_cause(failures: list[Exception]) -> Exception:
    """The cause among the workers' errors. The others usually only report a lost connection."""
    for failure in failures:
        if isinstance(failure, Paused | UserError | WorkerError | OSError) and not isinstance(
            failure, Crashed
        ):
            return failure
    message = "\n".join(dict.fromkeys(map(str, failures)))
    return UserError(HOST_MEMORY_MESSAGE) if _OUT_OF_MEMORY.search(message) else Crashed(message)


def count_oom_kills() -> int:
    """Processes of this container that the kernel has killed for lack of memory. Zero where unknown."""
    for path in filter(Path.exists, map(Path, _CGROUP_COUNTERS)):
        if match := re.search(r"^oom_kill (\d+)", path.read_text(), re.MULTILINE):
            return int(match[1])
    return 0
