"""A moving average of the weights, which is validated and kept in their place."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Average:
    def __init__(self, model: nn.Module, horizon: float) -> None:
        """`horizon` is in steps. At one or less there is no average, and this does nothing."""
        self.horizon = horizon
        state = model.state_dict() if horizon > 1 else {}
        self._live = {name: value for name, value in state.items() if value.is_floating_point()}
        self.weights = {name: value.clone() for name, value in self._live.items()}
        self._rate = next(model.parameters()).new_ones(())

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        for name, value in self.weights.items():
            value.copy_(saved.get(name, self._live[name]))

    def set_rate(self, step_number: int) -> None:
        if self.weights:
            # A plain mean at first, so that the untrained weights do not linger.
            self._rate.fill_(1 / min(self.horizon, step_number))

    def update(self) -> None:
        if averages := list(self.weights.values()):
            # _foreach_lerp_ would read the rate on the host.
            changes = torch._foreach_sub(list(self._live.values()), averages)
            torch._foreach_mul_(changes, self._rate)
            torch._foreach_add_(averages, changes)

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, live in self._live.items():
            kept = live.clone()
            live.copy_(self.weights[name])
            self.weights[name].copy_(kept)
