"""Reads each step's batch ahead of time and brings it to the device."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from cmi.concurrency import map_bounded
from cmi.data.batches import Pass, Steps


def load_batches(
    steps: Steps, indices: range, device: torch.device, thread_count: int
) -> Iterator[Sequence[Pass]]:
    """On a GPU, the copy has a stream of its own.

    The host runs ahead of the device, so the copy overlaps the step before, which is still computing.
    """
    if device.type != "cuda":
        yield from _prefetch(steps, indices, device, thread_count)
        return
    copying = torch.cuda.Stream(device)
    for passes in _prefetch(steps, indices, device, thread_count):
        with torch.cuda.stream(copying):
            moved = [batch.to(device) for batch in passes]
        computing = torch.cuda.current_stream(device)
        computing.wait_stream(copying)
        for tensor in (tensor for batch in moved for tensor in batch.tensors):
            tensor.record_stream(computing)  # Or the next copy could reuse its memory too early.
        yield moved


def _prefetch(steps: Steps, indices: range, device: torch.device, thread_count: int) -> Iterator[list[Pass]]:
    """In threads: decoding releases the GIL, and processes would need more /dev/shm than Docker gives."""

    def read(index: int) -> list[Pass]:
        if device.type != "cuda":
            return steps[index]
        with torch.cuda.device(device):
            return [batch.map(torch.Tensor.pin_memory) for batch in steps[index]]

    if not thread_count:
        yield from map(read, indices)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        yield from map_bounded(pool, read, indices, 2 * thread_count)
