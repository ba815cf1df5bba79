"""What the loop needs to know about a problem: samples, a model, a loss and a validation."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cmi.config import Config
from cmi.data.batches import Pass
from cmi.data.shards import ShardReader
from cmi.evaluation import batches
from cmi.inference import build_network
from cmi.remote import AnyPath
from cmi.training.team import Team


class Task(ABC):
    reader: type[ShardReader] = ShardReader
    scoring: Any
    """The module that scores and draws this task's predictions, as cmi.evaluation does."""
    draws = 0
    """Random numbers that each sample needs."""

    def __init__(self, config: Config, shards: AnyPath) -> None:
        self.config = config
        self.training, self.validation = self.reader(shards, "train"), self.reader(shards, "validation")

    def build_model(self) -> Any:
        return build_network(self.config)

    def move_to(self, device: torch.device) -> None:  # noqa: B027 (optional)
        """Move the tensors that the loss reads besides the model and the batch."""

    @abstractmethod
    def compute_loss(
        self, model: Any, batch: Pass, progress: Tensor, team: Team, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        """The terms of one pass, `total` among them, over all workers' images and equal on all.

        `progress` is the fraction of the steps that is done. This function is compiled and captured in a
        CUDA graph, so it reads no tensor's value and no Python state that changes between steps.
        """

    def validate(self, model: Any, team: Team) -> dict[str, float]:
        if not self.validation:
            return {}
        mine = batches(len(self.validation), team.rank, team.size)
        scored = team.gather(list(self.scoring.score_batches(model, self.validation, mine)))
        scores, embedding = self.scoring.combine(scored)
        return {f"val/{name}": value for name, value in scores.items()} | {
            f"embedding/{name}": value for name, value in embedding.items()
        }

    def draw(self, model: Any) -> np.ndarray:
        return self.scoring.draw_predictions(model, self.validation or self.training)


def summed(by_image: dict[str, Tensor], team: Team, images: int) -> dict[str, Tensor]:
    """The means of each image's terms over all workers, with their total."""
    [whole] = team.whole_batch([torch.stack(list(by_image.values()), dim=1)], images)
    means = whole.mean(dim=0)
    return dict(zip(by_image, means, strict=True)) | {"total": means.sum()}
