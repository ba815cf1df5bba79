"""Settings of the search and of the promotion gate."""

import math
from typing import Annotated, Self

from pydantic import Field, model_validator

from cmi.config.section import Section

Choice = bool | int | float | str | list[float] | None


class Range(Section):
    """The values of one setting that a search draws from."""

    low: float
    high: float
    log: bool = False
    zero: bool = False
    integer: bool = False

    @model_validator(mode="after")
    def _is_drawable(self) -> Self:
        if (
            self.low >= self.high
            or ((self.log or self.zero) and self.low <= 0)
            or (self.zero and self.integer)
        ):
            raise ValueError(
                "low must be below high, and positive with log or zero; zero is not for integers"
            )
        return self

    def extremes(self) -> list[float]:
        # The point between shows up a setting that takes only whole numbers.
        between = [] if self.integer else [self.low + (self.high - self.low) / math.pi]
        return [self.low, self.high, *between, *[0.0] * self.zero]


class TuneConfig(Section):
    space: dict[str, Range | Annotated[list[Choice], Field(min_length=1)]] = Field(
        default={
            "loss.mi_weight": Range(low=0.01, high=1, log=True, zero=True),
            "model.latent_dim": [3, 6, 16, 32],
        },
        min_length=1,
    )
    """The settings to search, each with a list of choices or a range."""
    trials: int | None = Field(default=None, ge=1)
    """Trials in all. Null means 12, or no limit if `minutes` is set."""
    minutes: float | None = Field(default=None, gt=0)
    """Time after which no trial starts, and running ones other than the first pause at a validation."""
    epochs: int | None = Field(default=None, ge=1)
    """Epochs of a trial that is not pruned. Null means `train.epochs`."""
    reduction: int = Field(default=3, ge=2)
    """One trial in this many passes a rung, and each rung is this many times as far as the last."""
    rungs: int = Field(default=2, ge=0, le=8)
    """Points at which a trial may be pruned."""
    repeats: int = Field(default=2, ge=0)
    """Trainings with other seeds: of the starting setting once a trial beats it, and of a winner."""
    trials_per_gpu: int = Field(default=1, ge=1, le=16)
    """Trials of a search or an ablation that share one GPU."""


class PromoteConfig(Section):
    min_gain: float = Field(default=0, ge=0, le=1)
    """The 95% interval of a candidate's gain over the champion must lie above this."""
    min_s_measure: float = Field(default=0, ge=0, le=1)
    """The least S that a champion may have on the gate's images."""
    min_f_mean: float = Field(default=0, ge=0, le=1)
    """The least mean F."""
    min_e_mean: float = Field(default=0, ge=0, le=1)
    """The least mean E."""
    max_mae: float = Field(default=1, ge=0, le=1)
    """The most MAE."""
    data: str | None = None
    """A dataset to compare on. Null means the champion's validation images, or others if too few."""

    def has_floors(self) -> bool:
        return any((self.min_s_measure, self.min_f_mean, self.min_e_mean)) or self.max_mae < 1
