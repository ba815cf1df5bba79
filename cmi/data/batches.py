"""One worker's part of each training step, read from shards."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from cmi.data.order import Order, share
from cmi.data.shards import ShardReader


class Pass(NamedTuple):
    """A worker's samples for one forward pass, with images in 8 bits until they reach the device."""

    parts: Sequence[Tensor]
    """The fields of the task's samples, stacked."""
    draws: Tensor
    """Random numbers in [-1, 1) that decide what is random about each image."""
    total: int
    """Images in this pass over all workers."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.parts, self.draws)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        *parts, draws = map(function, self.tensors)
        return self._replace(parts=parts, draws=draws)

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))


class Steps:
    """The passes of a step. Samples and augmentation do not depend on the number of workers."""

    def __init__(
        self, shards: ShardReader, order: Order, passes: int, draws: int, rank: int, workers: int
    ) -> None:
        self.draws = draws
        self.shards, self.order, self.passes, self.rank, self.workers = shards, order, passes, rank, workers

    def __getitem__(self, step: int) -> list[Pass]:
        indices = self.order.batch(step)
        random = np.random.default_rng([self.order.seed, 1, step])
        draws = random.uniform(-1, 1, (self.draws, len(indices))).T.astype(np.float32, order="C")
        cuts = [share(len(indices), self.passes, number) for number in range(self.passes)]
        return [self._read(indices[cut], draws[cut]) for cut in cuts]

    def _read(self, indices: list[int], draws: np.ndarray) -> Pass:
        mine = share(len(indices), self.workers, self.rank)
        examples = [self.shards[index] for index in indices[mine]]
        parts = [torch.from_numpy(np.stack(field)) for field in zip(*examples, strict=True)]
        return Pass(parts, torch.from_numpy(draws[mine]), len(indices))
