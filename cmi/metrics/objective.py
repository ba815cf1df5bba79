"""The one score that chooses among epochs, trials and versions. It follows from the validation labels."""

from collections.abc import Iterable

# The first that can be had counts. Each is better when higher.
OBJECTIVES = {"s_measure": "S", "stroke_accuracy": "stroke accuracy", "match": "match"}


def objective(scores: Iterable[str], prefix: str = "") -> str:
    """Its key among these scores', or that of S if there is none."""
    keys, known = [prefix + name for name in OBJECTIVES], set(scores)
    return next((key for key in keys if key in known), keys[0])


def label(key: str) -> str:
    return OBJECTIVES[key.rpartition("/")[2]]
