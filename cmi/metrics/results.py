"""A method's scores on a set, image by image, and how far their means can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from cmi.metrics.objective import OBJECTIVES
from cmi.metrics.saliency import ImageScores, mean_curves, summarise

HEADLINE = ("s_measure", "f_mean", "e_mean", "mae")
RESAMPLES = 10_000


@dataclass(frozen=True)
class SetResult:
    """Plain lists and numbers, so that it is JSON as it stands."""

    scores: dict[str, float]
    images: list[list[str]]
    """Each image's set and name in the data folder."""
    by_image: dict[str, list[float]]
    curves: dict[str, list[float]]
    embeddings: list[list[list[float]]]

    @classmethod
    def of(
        cls,
        images: Sequence[Sequence[str]],
        scores: Sequence[ImageScores],
        embeddings: Sequence[np.ndarray] = (),
    ) -> Self:
        kept = [name for name in scores[0].values if name in (*HEADLINE, *OBJECTIVES)]
        return cls(
            summarise(scores),
            [list(image) for image in images],
            {name: [image.values[name] for image in scores] for name in kept},
            {name: curve.tolist() for name, curve in mean_curves(scores).items()},
            [embedding.tolist() for embedding in embeddings if embedding.size],
        )


def bootstrap_interval(values: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """The 95% percentile interval of the mean, the same each time."""
    random, sample = np.random.default_rng(0), np.asarray(values)
    means = [random.choice(sample, (100, len(sample))).mean(axis=1) for _ in range(RESAMPLES // 100)]
    low, high = np.percentile(means, [2.5, 97.5])
    return float(low), float(high)
