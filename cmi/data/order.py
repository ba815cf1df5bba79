"""Which worker sees which sample at which step: a pure function of the seed and the sizes.

The epochs' shuffles are laid end to end and cut into whole batches, so a batch may straddle two
epochs. No sample is dropped or padded, shapes never change, and every worker takes every step.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass(frozen=True)
class Order:
    samples: int
    batch_size: int
    seed: int

    def steps_for(self, epochs: int) -> int:
        """Steps until each sample has been seen `epochs` times."""
        return -(-epochs * self.samples // self.batch_size)

    def batch(self, step: int) -> list[int]:
        positions = range(step * self.batch_size, (step + 1) * self.batch_size)
        return [
            int(_shuffle(self.seed, at // self.samples, self.samples)[at % self.samples]) for at in positions
        ]


def share(count: int, parts: int, part: int) -> slice:
    """One of `parts` consecutive shares of `count` things, which differ by one at most."""
    return slice(count * part // parts, count * (part + 1) // parts)


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, samples: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(samples)
