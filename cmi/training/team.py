"""The workers of one training, and what they tell each other."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from cmi.data.order import share

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> Self:
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    def gather(self, items: list[T]) -> list[T]:
        if self.size == 1:
            return items
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, items)
        return [item for part in parts for item in part]

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, src=0)

    def whole_batch(self, parts: list[Tensor], total: int) -> list[Tensor]:
        """Each tensor with all workers' rows, and gradients flowing to this worker's own.

        Each worker then computes the same loss and differentiates its part of it, so the parts
        add up to the whole batch's gradient with no exchange in the backward pass.
        """
        if self.size == 1:
            return parts
        rows = torch.cat([part.flatten(1) for part in parts], dim=1)
        mine = share(total, self.size, self.rank)
        whole = rows.new_zeros(total, rows.shape[1])
        whole[mine] = rows.detach()
        dist.all_reduce(whole)
        whole = torch.cat([whole[: mine.start], rows, whole[mine.stop :]])
        columns = whole.split([part[0].numel() for part in parts], dim=1)
        return [values.reshape(total, *part.shape[1:]) for values, part in zip(columns, parts, strict=True)]
