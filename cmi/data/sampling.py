"""Reads an evenly spaced sample of a dataset's files, so that inference takes constant time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cmi.data.images import BadImage, read_file
from cmi.data.pictures import spread_over
from cmi.memory import PixelBudget, count_pixels
from cmi.remote import AnyPath

SAMPLE_COUNT = 48
_THREAD_COUNT = 4
_BUDGET = PixelBudget()

Item = TypeVar("Item")
Result = TypeVar("Result")


def select_evenly(items: Sequence[Item], count: int = SAMPLE_COUNT) -> list[Item]:
    return [items[index] for index in spread_over(len(items), count)]


def decode_file(path: AnyPath, decode: Callable[[bytes], Result]) -> Result:
    """Large images are decoded one at a time. `decode` should return something small."""
    data = read_file(path)
    with _BUDGET.reserve(count_pixels(data), path):
        return decode(data)


def map_readable(function: Callable[[Item], Result], items: Sequence[Item]) -> dict[Item, Result]:
    """Leaves out unreadable files, which the pass over the whole dataset reports."""

    def call(item: Item) -> Result | None:
        try:
            return function(item)
        except BadImage:
            return None

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        results = zip(items, pool.map(call, items), strict=True)
        return {item: result for item, result in results if result is not None}
