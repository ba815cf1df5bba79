"""All of a training's state in one safetensors file.

No random state is kept, because every random choice follows from the seed and the step.
"""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cmi.errors import UserError
from cmi.files import local_copy, require_format, whole_file
from cmi.remote import AnyPath
from cmi.training.files import CHECKPOINT_FORMAT

_GROUPS = ("weights", "best_weights", "optimiser", "average")


@dataclass
class Progress:
    step: int = 0
    best_step: int | None = None
    best_score: float | None = None
    scaler: dict[str, Any] = field(default_factory=dict)
    history: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    """Every logged point, so that a tracker can catch up on what it missed."""


@dataclass
class Checkpoint:
    weights: dict[str, Tensor]
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    optimiser: dict[str, Tensor] = field(default_factory=dict)
    average: dict[str, Tensor] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)

    def save(self, path: AnyPath) -> None:
        tensors = {
            f"{group}/{name}": tensor.contiguous()
            for group in _GROUPS
            for name, tensor in getattr(self, group).items()
        }
        metadata = {"format": str(CHECKPOINT_FORMAT), "progress": json.dumps(vars(self.progress))}
        with whole_file(path) as partial:
            try:
                save_file(tensors, partial, metadata)
            except SafetensorError as error:
                # The error's number, such as that of a full disk, is only in the text.
                if found := re.search(r"os error (\d+)", str(error)):
                    raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from None
                raise

    @classmethod
    def load(cls, path: AnyPath) -> Self:
        groups: dict[str, dict[str, Tensor]] = {group: {} for group in _GROUPS}
        try:
            with local_copy(path) as local, safe_open(local, "pt") as file:
                require_format(path, int(file.metadata()["format"]), CHECKPOINT_FORMAT)
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    group, _, name = key.partition("/")
                    # A copy, since a view would keep the replaced file's space in use.
                    groups[group][name] = file.get_tensor(key).clone()
                return cls(**groups, progress=Progress(**json.loads(file.metadata()["progress"])))
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Delete it to train from the start.") from None
