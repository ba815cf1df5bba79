"""What a training tells its caller, and how a search has its say. Needs no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Started:
    step: int
    steps: int
    setup: dict[str, object]


@dataclass(frozen=True)
class Point:
    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Saved:
    """A checkpoint of this step is safely in the store."""

    step: int


Event = Started | Point | Saved
Report = Callable[[Event], None]


class Referee(Protocol):
    """Sees each validation score, and may end the training there."""

    @property
    def rungs(self) -> Sequence[float]:
        """Shares of the steps after which to validate, besides each epoch's end."""

    def allows(self, step: int, steps: int, score: float, rung: int | None) -> bool: ...
