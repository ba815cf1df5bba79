"""The losses that spread a few strokes over an object, after Zhang et al., CVPR 2020."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cmi.config.training import LossConfig, ScribbleConfig
from cmi.losses.saliency import map_losses
from cmi.models.filters import differences

# A step in brightness above this, between a pixel's two neighbours, is an edge.
_EDGE = 0.12
# Coherence is judged on a grid of this side whatever the input's size, so that its weight carries over.
_GRID, _RADIUS = 56, 4
_COLOUR_SCALE, _DEPTH_SCALE = 0.1, 0.1
_PLAIN_LOSS = LossConfig()


def scribble_losses(
    logits: Tensor, rgb: Tensor, depth: Tensor, strokes: Tensor, config: ScribbleConfig, progress: Tensor
) -> dict[str, Tensor]:
    """Each image's terms, weighted. `logits` are the final map's, the coarse map's and the edges'."""
    maps, grey = logits[:, :2], rgb.mean(dim=1, keepdim=True)
    final, coarse = map_losses(maps, strokes, _PLAIN_LOSS).unbind(dim=1)
    edges = F.binary_cross_entropy_with_logits(logits[:, 2:], image_edges(grey), reduction="none")
    terms = {"final": final, "coarse": coarse, "edge": config.edge_weight * edges.mean(dim=(1, 2, 3))}
    terms["smoothness"] = config.smoothness_weight * smoothness(maps.sigmoid(), grey).sum(dim=1)
    if config.coherence_weight:
        guide = torch.cat([rgb / _COLOUR_SCALE, depth / _DEPTH_SCALE], dim=1)
        # A blank map is perfectly coherent, so the strokes get a head start.
        terms["coherence"] = (
            config.coherence_weight * (3 * progress).clamp(max=1) * incoherence(maps[:, :1].sigmoid(), guide)
        )
    return terms


def smoothness(maps: Tensor, grey: Tensor) -> Tensor:
    """N × maps: their gradient, damped where the photo has one too, under a Charbonnier penalty."""
    damped = (maps.diff(dim=axis) * (-10 * grey.diff(dim=axis).abs()).exp() for axis in (2, 3))
    return torch.stack([(step.square() + 1e-6).sqrt().mean(dim=(2, 3)) for step in damped]).sum(dim=0)


def image_edges(grey: Tensor) -> Tensor:
    across, down = differences(grey)
    return (across.hypot(down) > _EDGE).float()


def incoherence(maps: Tensor, guide: Tensor) -> Tensor:
    """How likely a pixel is to get another class than its like neighbours: a gated CRF's energy."""
    maps, guide = (
        F.interpolate(one, _GRID, mode="bilinear", antialias=one is guide) for one in (maps, guide)
    )
    energy = maps.new_zeros(len(maps))
    # Each pair of pixels once: the rest of this row, and the rows below.
    for down in range(_RADIUS + 1):
        for across in range(-_RADIUS if down else 1, _RADIUS + 1):
            here = ..., slice(0, _GRID - down), slice(max(-across, 0), _GRID - max(across, 0))
            there = ..., slice(down, _GRID), slice(max(across, 0), _GRID - max(-across, 0))
            likeness = (-(guide[here] - guide[there]).square().sum(dim=1, keepdim=True) / 2).exp()
            differ = maps[here] + maps[there] - 2 * maps[here] * maps[there]
            energy = energy + (likeness * differ).sum(dim=(1, 2, 3))
    return energy / _GRID**2
