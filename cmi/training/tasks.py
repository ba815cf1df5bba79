"""Which task a config means, and how its training starts."""

from collections.abc import Mapping

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from cmi.config import Config
from cmi.depth.task import CrossSpectralTask
from cmi.errors import UserError
from cmi.inference import build_network, load_network
from cmi.model_folder import read_description
from cmi.recipes import flatten, with_settings
from cmi.remote import AnyPath
from cmi.training.checkpoint import Checkpoint
from cmi.training.saliency import SaliencyTask, ScribbleTask
from cmi.training.task import Task

_TASKS: dict[str, type[Task]] = {"scribble": ScribbleTask, "rgb_nir": CrossSpectralTask}


def task_of(config: Config) -> type[Task]:
    return _TASKS.get(config.task, SaliencyTask)


def inherit_network(config: Config, parent_directory: AnyPath) -> Config:
    """`config` with the network of a saved model. The input size, the task and the schedule stay its own."""
    parent = read_description(parent_directory)
    if (parent.task == "rgb_nir") != (config.task == "rgb_nir"):
        raise UserError(
            f"A model of task {parent.task} cannot start a training of task {config.task}: "
            "they share no network. Change --initial-model or task."
        )
    if config.task == "rgb_nir":
        keys = {f"rgb_nir.{name}": getattr(parent.rgb_nir, name) for name in ("channels", "stages", "reach")}
        return with_settings(config, keys)
    # Which layers are frozen and which inputs there are belong to the new training.
    own = {"frozen", "depth_frozen"} | ({"streams"} if config.model.streams != "both" else set())
    return with_settings(config, flatten({"model": parent.model.model_dump(exclude=own)}))


def load_matching_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Layers that the parent lacks, or has in another shape, keep their initial values."""
    own, weights = model.state_dict(), dict(weights)
    for name, module in model.named_modules():
        key = f"{name}.pos_embed"
        if hasattr(module, "num_prefix_tokens") and key in weights.keys() & own.keys():
            prefix_count = 0 if getattr(module, "no_embed_class", False) else module.num_prefix_tokens
            grid = module.get_submodule("patch_embed").grid_size
            weights[key] = resample_abs_pos_embed(weights[key], grid, None, prefix_count)
    matching = {
        name: value for name, value in weights.items() if name in own and own[name].shape == value.shape
    }
    model.load_state_dict(matching, strict=False)


def first_checkpoint(config: Config, start: AnyPath | None = None) -> Checkpoint:
    """The state at step zero. Made once, so that workers download nothing and start alike."""
    torch.manual_seed(config.seed)
    model = build_network(config, config.model.pretrained and not start).eval()
    if start:
        load_matching_weights(model, load_network(start).state_dict())
    try:
        with torch.no_grad():
            model(
                *(torch.zeros(1, count, *config.shape) for count in (3, 3 if config.second == "left" else 1))
            )
    except (RuntimeError, AssertionError) as error:
        size = config.data.size
        raise UserError(f"The backbone does not take {size} px ({error}). Change data.size.") from None
    return Checkpoint(model.state_dict())
