"""Every setting of a training. The defaults are the paper's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from cmi.config.data import DataConfig, Role
from cmi.config.released import dump_settings
from cmi.config.section import Section
from cmi.config.training import (
    AugmentConfig,
    LossConfig,
    ModelConfig,
    NirConfig,
    ScribbleConfig,
    StereoConfig,
    TeacherConfig,
    TrainConfig,
)
from cmi.config.workflow import PromoteConfig, TuneConfig

Task = Literal["full", "polygon", "scribble", "stereo", "rgb_nir"]


@dataclass(frozen=True)
class TaskSettings:
    """The settings that the recipe gives for each task. They take no part in the equality of configs."""

    by_task: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, compare=False)


class Config(Section):
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Fixes the initial weights, the order of samples and their augmentation."""
    task: Task = "full"
    """What is learnt from what: `full`, `polygon`, `scribble`, `stereo` or `rgb_nir`."""
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()
    scribble: ScribbleConfig = ScribbleConfig()
    stereo: StereoConfig = StereoConfig()
    teacher: TeacherConfig = TeacherConfig()
    rgb_nir: NirConfig = NirConfig()
    tune: TuneConfig = TuneConfig()
    promote: PromoteConfig = PromoteConfig()
    _task_settings: TaskSettings = PrivateAttr(default_factory=TaskSettings)

    @model_validator(mode="before")
    @classmethod
    def _suit_the_task(cls, values: Any) -> Any:
        task, model = values.get("task"), values.get("model", {})
        if task == "scribble" and model.get("streams", "both") == "both":
            values = values | {"model": model | {"streams": "joined"}}
        if task in ("scribble", "rgb_nir"):  # These have no λ and no K.
            space: dict[str, Any] = {"train.lr": {"low": 5e-5, "high": 5e-3, "log": True}}
            values = values | {"tune": {"space": space} | values.get("tune", {})}
        return values

    @model_validator(mode="after")
    def _stages_fit(self) -> Self:
        if self.task == "rgb_nir" and min(self.shape) < 2**self.rgb_nir.stages:
            raise ValueError(
                "the image is too small to halve so often: raise data.size or lower rgb_nir.stages"
            )
        return self

    @property
    def shape(self) -> tuple[int, int]:
        """Height and width of the network's input."""
        return pair_shape(self.data.size) if self.task == "rgb_nir" else (self.data.size, self.data.size)

    @property
    def second(self) -> Role | None:
        """What the network reads besides the photo."""
        if self.task == "rgb_nir":
            return "nir"
        return None if self.model.streams == "rgb" else "left" if self.task == "stereo" else "depth"

    @property
    def inputs(self) -> tuple[Role, ...]:
        return ("rgb", self.second) if self.second else ("rgb",)

    @property
    def roles_needed(self) -> tuple[Role, ...]:
        """Those of a training sample."""
        return (*self.inputs, self.task) if self.task in ("polygon", "scribble") else self.roles_to_score

    @property
    def roles_to_score(self) -> tuple[Role, ...]:
        return self.inputs if self.task == "rgb_nir" else (*self.inputs, "mask")

    def of_the_model(self) -> dict[str, Any]:
        """The settings that a training reads. A teacher's are not among them: its labels are data."""
        unused = {"teacher", "tune", "promote", "scribble", "stereo", "rgb_nir"} - {self.task}
        return {name: value for name, value in dump_settings(self).items() if name not in unused}


def pair_shape(width: int) -> tuple[int, int]:
    """RGB-NIR pairs take PittsStereo's proportions. Disparity is a share of the width, so no harm is done."""
    return round(width * 429 / 582), width
