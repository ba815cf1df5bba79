"""The disparity and spectral translation networks of Zhi et al., CVPR 2018."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmi.config import Config
from cmi.config.training import NirConfig
from cmi.depth.guess import Guess
from cmi.models.filters import resized

SCALES = 4
# The first disparity, as a share of the width.
START = 0.008


class SymmetricConv(nn.Conv2d):
    """Its kernel is its own mirror image, so it cannot move anything left or right."""

    def forward(self, maps: Tensor) -> Tensor:
        return self._conv_forward(maps, (self.weight + self.weight.flip(-1)) / 2, self.bias)


class Halve(nn.Module):
    """A stride of two starts at the left edge and, on an even width, stops short of the right one."""

    def forward(self, maps: Tensor) -> Tensor:
        height, width = maps.shape[-2:]
        return F.avg_pool2d(maps, (2 + height % 2, 2 + width % 2), 2)


class Hourglass(nn.Module):
    """An encoder and a decoder that predict at four scales, the finest first."""

    def __init__(
        self, inputs: int, outputs: int, start: float, unit: float, config: NirConfig, symmetric: bool
    ) -> None:
        """Predictions begin near `start`, and can fall by two `unit`s from there."""
        super().__init__()
        self.start, self.unit, conv = start, unit, SymmetricConv if symmetric else nn.Conv2d

        def block(before: int, after: int, kernel: int = 3, halves: bool = False) -> nn.Sequential:
            layer = conv(before, after, kernel, 2 if halves and not symmetric else 1, kernel // 2, bias=False)
            nn.init.kaiming_normal_(layer.weight)
            return nn.Sequential(layer, *[Halve()] * (halves and symmetric), nn.BatchNorm2d(after), nn.ELU())

        widths = [config.channels * min(2**stage, 16) for stage in range(config.stages)]
        kernels = (7, 5, *[3] * (config.stages - 2))
        self.down = nn.ModuleList(
            nn.Sequential(block(before, after, kernel, halves=True), block(after, after, kernel))
            for before, after, kernel in zip([inputs, *widths], widths, kernels, strict=False)
        )
        # By scale, from the finest.
        own, skipped = [config.channels // 2, *widths[:-1]], [0, *widths[:-1]]
        self.up = nn.ModuleList(block(before, after) for before, after in zip(widths, own, strict=True))
        self.merge = nn.ModuleList(
            block(width + skip + outputs * (scale < SCALES - 1), width)
            for scale, (width, skip) in enumerate(zip(own, skipped, strict=True))
        )
        self.heads = nn.ModuleList(conv(width, outputs, 3, padding=1) for width in own[:SCALES])
        for head in self.heads:
            nn.init.ones_(head.get_parameter("bias"))

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [images.contiguous(memory_format=torch.channels_last)]
        for stage in self.down:
            height, width = features[-1].shape[-2:]
            features.append(stage(features[-1])[..., : height // 2, : width // 2])
        maps = features.pop()
        predictions: list[Tensor] = []
        for scale, skip in reversed(list(enumerate(features))):
            size = skip.shape[-2:]
            parts = [self.up[scale](resized(maps, size)), *[skip] * (scale > 0)]
            parts += [resized(coarser, size).to(parts[0].dtype) for coarser in predictions[-1:]]
            maps = self.merge[scale](torch.cat(parts, dim=1))
            if scale < SCALES:
                predictions.append(F.elu(self.heads[scale](maps).float()))
        return [self.start + self.unit * (prediction - 1) for prediction in reversed(predictions)]


class Prediction(NamedTuple):
    disparities: list[Tensor]
    """By scale, N × 2 × h × w: the left view's and the right view's, as shares of the width."""
    weights: list[Tensor]
    """By scale, N × 3 × h × w: what each colour adds to the pseudo-NIR image."""
    guess: Tensor | None = None
    """The cost volume's disparities, if there is one."""


class CrossSpectral(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        own = config.rgb_nir
        self.guess = Guess(math.ceil(own.reach * config.data.size)) if own.reach else None
        self.disparity = Hourglass(
            6 if self.guess else 4, 2, START, own.reach / 2 or START, own, symmetric=False
        )
        self.translation = Hourglass(3, 3, 1 / 3, 1 / 3, own, symmetric=True)
        self.white_balance = nn.Parameter(torch.zeros(3))

    def forward(self, rgb: Tensor, nir: Tensor, gains: Tensor | None = None) -> Prediction:
        """Takes normalised images, and N × 2 red and blue gains. Without those, only disparity is made."""
        guess = self.guess(rgb, nir) if self.guess else None
        hints = [] if guess is None else [4 * guess / self.disparity.unit - 3]
        disparities = self.disparity(torch.cat([rgb, nir, *hints], dim=1))
        if gains is None:
            return Prediction(disparities, [])
        balance = 2 * ((self.white_balance[:2] / gains).sum(dim=1) + self.white_balance[2]).sigmoid()
        return Prediction(
            disparities, [balance.view(-1, 1, 1, 1) * one for one in self.translation(rgb)], guess
        )


def normalise(images: Tensor) -> tuple[Tensor, Tensor]:
    """From stacked 8-bit images: above the black level, with a mean of a half, and at most 5.

    Also each image's factor, by which its exposure time is corrected.
    """
    images = images.permute(0, 3, 1, 2) if images.ndim == 4 else images.unsqueeze(1)
    linear = (images.float() - 2).clamp(min=0) / 253
    factors = 0.5 / (linear.mean(dim=(1, 2, 3), keepdim=True) + 0.001)
    return (factors * linear).clamp(max=5), factors
