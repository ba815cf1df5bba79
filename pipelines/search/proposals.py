"""Optuna's next setting. The study is rebuilt from the ledger each time, so it keeps no state."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from cmi.config.workflow import Range
from pipelines.search.ledger import Trial

Space = Mapping[str, Range | Sequence[Any]]
_RANDOM_TRIALS = 5
_ATTEMPTS = 200
# Zero has no logarithm, so it stands for a stretch below the range, this share of its length.
_ZERO_SHARE = 0.25


def propose(space: Space, trials: Sequence[Trial], seed: int) -> dict[str, Any] | None:
    """A setting that no trial has had, or None once there seems to be none left."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {key: _distribution(values) for key, values in space.items()}
    seed = (seed * 100_003 + len(trials)) % 2**32
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in trials:
        if trial.state in ("finished", "pruned", "diverged") and trial.purpose != "repeat":
            try:
                study.add_trial(_as_optuna(trial, space, distributions))
            except ValueError:
                continue  # The baseline may lie outside the space.
    for _ in range(_ATTEMPTS):
        drawn = study.ask(distributions).params
        settings = {key: _decode(space[key], value) for key, value in drawn.items()}
        if all(settings != trial.settings for trial in trials):
            return settings
        study.sampler = optuna.samplers.RandomSampler(seed := seed // 2 + len(study.trials))
    return None


def _as_optuna(
    trial: Trial, space: Space, distributions: dict[str, BaseDistribution]
) -> optuna.trial.FrozenTrial:
    # TPE ranks pruned trials by how far they got, below the finished ones.
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE if trial.state == "finished" else TrialState.PRUNED,
        value=trial.score if trial.state == "finished" else None,
        intermediate_values={int(rung): score for rung, score in trial.rungs.items()},
        params={key: _encode(values, trial.settings[key]) for key, values in space.items()},
        distributions=distributions,
    )


def _distribution(values: Range | Sequence[Any]) -> BaseDistribution:
    if not isinstance(values, Range):
        return CategoricalDistribution(range(len(values)))
    if values.integer:
        return IntDistribution(math.ceil(values.low), math.floor(values.high), log=values.log)
    return FloatDistribution(_below(values, _ZERO_SHARE if values.zero else 0), values.high, log=values.log)


def _below(values: Range, share: float) -> float:
    if values.log:
        return values.low * (values.low / values.high) ** share
    return values.low - (values.high - values.low) * share


def _encode(values: Range | Sequence[Any], value: Any) -> Any:
    if not isinstance(values, Range):
        return values.index(value)
    if not isinstance(value, int | float):
        raise ValueError(value)
    return _below(values, _ZERO_SHARE / 2) if values.zero and value == 0 else value


def _decode(values: Range | Sequence[Any], drawn: Any) -> Any:
    if not isinstance(values, Range):
        return values[drawn]
    if values.integer:
        return drawn
    return 0.0 if drawn < values.low else min(max(float(f"{drawn:.3g}"), values.low), values.high)
