"""How many steps a training takes, when it validates and when it stops early. Needs no torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cmi.config.training import TrainConfig
from cmi.data.order import Order
from cmi.metrics.objective import objective

REFERENCE_IMAGE_COUNT = 1000


def count_steps(config: TrainConfig, image_count: int) -> int:
    """With `epochs` null, a small dataset gets many epochs and a large one few, and at least one."""
    step_count = Order(image_count, config.batch_size, seed=0).steps_for(config.epochs or 1)
    if config.epochs is None:
        scaled = config.reference_samples * (image_count / REFERENCE_IMAGE_COUNT) ** (1 / 3)
        step_count = max(step_count, round(scaled / config.batch_size))
    return min(step_count, config.max_steps or step_count)


@dataclass(frozen=True)
class ValidationSchedule:
    config: TrainConfig
    image_count: int
    step_count: int

    def is_due(self, steps_done: int) -> bool:
        """After the last step, and after each epoch or, with `max_validations`, each few epochs."""
        epoch_count = self.step_count * self.config.batch_size / self.image_count
        interval = self.image_count * -(-epoch_count // (self.config.max_validations or epoch_count))
        before, after = (steps * self.config.batch_size // interval for steps in (steps_done - 1, steps_done))
        return steps_done == self.step_count or after > before

    def has_stalled(self, history: Iterable[tuple[int, Mapping[str, float]]], best_step: int | None) -> bool:
        """A function of the history alone, so that a resumed training stops where an undisturbed one does."""
        if self.config.early_stopping is None or best_step is None:
            return False
        later = [step for step, point in history if step > best_step and objective(point, "val/") in point]
        return sum(map(self.is_due, later)) >= self.config.early_stopping
