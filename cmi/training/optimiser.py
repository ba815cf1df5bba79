"""AdamW, its schedule and its state."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from cmi.config.training import TrainConfig

# CLUB is a bound only while its critics keep up with the embeddings, whatever the network's rate.
CRITIC_LR = 1e-2


def make_optimiser(model: nn.Module, config: TrainConfig, device: torch.device) -> torch.optim.AdamW:
    scales = {"encoder": config.encoder_lr_scale, "critics": CRITIC_LR / config.lr}
    grouped = defaultdict(list)
    for name, parameter in model.named_parameters():
        scale = next((scales[part] for part in name.split(".") if part in scales), 1.0)
        if name.startswith("depth.encoder."):
            scale = config.depth_lr_scale or scale
        decays = name.endswith("weight") and parameter.ndim > 1
        if parameter.requires_grad:
            grouped[scale, config.weight_decay * decays].append(parameter)
    groups = [
        {"params": parameters, "lr": torch.zeros((), device=device), "lr_scale": scale, "weight_decay": decay}
        for (scale, decay), parameters in grouped.items()
    ]
    return torch.optim.AdamW(groups, fused=True, capturable=device.type == "cuda")


def learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    """The rate of a step, counted from zero."""
    rise = min(1.0, (step + 1) / max(config.warmup * steps, 1))
    if config.schedule == "step":
        return config.lr * rise * (1 if step < 0.8 * steps else 0.1)
    if config.schedule == "thirds":
        return config.lr * rise * 0.2 ** (3 * step // steps)
    return config.lr * rise * (1 + math.cos(math.pi * step / steps)) / 2


def optimiser_state(optimiser: torch.optim.Optimizer, model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{name}/{slot}": value
        for name, parameter in model.named_parameters()
        for slot, value in optimiser.state.get(parameter, {}).items()
    }


def restore_optimiser(optimiser: torch.optim.Optimizer, model: nn.Module, saved: dict[str, Tensor]) -> None:
    parameters = dict(model.named_parameters())
    optimiser.state = defaultdict(dict)
    for key, value in saved.items():
        name, _, slot = key.rpartition("/")
        parameter = parameters[name]
        # The fused kernel walks memory, so each moment must be laid out like its parameter.
        like = torch.empty_like(value if slot == "step" else parameter, device=parameter.device)
        optimiser.state[parameter][slot] = like.copy_(value)
