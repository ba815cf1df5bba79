"""A parallel map with bounded read-ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

Argument = TypeVar("Argument")
Result = TypeVar("Result")


def map_bounded(
    pool: Executor, function: Callable[[Argument], Result], arguments: Iterable[Argument], max_pending: int
) -> Iterator[Result]:
    """Like `pool.map`, but consumes `arguments` lazily and runs at most `max_pending` calls ahead."""
    pending: deque[Future[Result]] = deque()
    try:
        for argument in arguments:
            pending.append(pool.submit(function, argument))
            if len(pending) > max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
