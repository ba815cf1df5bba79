"""The layers that CMINet adds to its encoders.

They use group norm, which works the same for any number of images on a worker.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cmi.models.filters import is_gpu_training, pool_by_factor, pool_to_grid

DILATIONS = (3, 6, 12, 18, 24)
EMBEDDING_GRID = 4
# Entries of one image's attention matrix that a CPU holds at once.
_STRIP = 2**22


class GroupNorm(nn.GroupNorm):
    """On CUDA, the built-in one returns fp32 under autocast, and drops the channels-last layout."""

    def forward(self, maps: Tensor) -> Tensor:
        if not is_gpu_training(maps):
            return super().forward(maps)
        grouped_shape = len(maps), self.num_groups, -1
        values = maps.float()
        mean, square = (
            moment.mean(dim=(2, 3)).view(grouped_shape).mean(dim=2, keepdim=True)
            for moment in (values, values.square())
        )
        variance = (square - mean.square()).clamp(min=0)
        scale = (variance + self.eps).rsqrt() * self.weight.view(self.num_groups, -1)
        shift = self.bias.view(self.num_groups, -1) - mean * scale
        scale, shift = (factor.view(len(maps), -1, 1, 1) for factor in (scale, shift))
        return torch.addcmul(shift, values, scale).to(maps.dtype)


class AlignedLinear(nn.Linear):
    """Tensor cores need widths that are multiples of eight, and CMINet's are 134 and 161."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not is_gpu_training(inputs):
            return super().forward(inputs)
        weight = pad_channels(pad_channels(self.weight.T).T)
        outputs = F.linear(pad_channels(inputs), weight)[..., : self.out_features]
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


def pad_channels(tensor: Tensor) -> Tensor:
    """With zeros, to a multiple of eight in the last dimension."""
    missing = -tensor.shape[-1] % 8
    return F.pad(tensor, (0, missing)) if missing else tensor


def conv_block(inputs: int, outputs: int, dilation: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation, bias=False),
        GroupNorm(4, outputs),
        nn.ReLU(inplace=True),
    )


def reducer(inputs: int, outputs: int, factor: int) -> nn.Sequential:
    """With a factor, each position first unfolds into a square, which recovers detail within a patch."""
    if factor == 1:
        return conv_block(inputs, outputs)
    unfold = nn.Conv2d(inputs, outputs * factor**2, 1), nn.PixelShuffle(factor)
    return nn.Sequential(*unfold, *conv_block(outputs, outputs))


class Embedding(nn.Module):
    """A feature map to a few numbers, by way of its averages over a grid.

    One average over the whole map differs so little between images that embeddings start out
    almost constant, and short trainings leave them so.
    """

    def __init__(self, channels: int, numbers: int, convolve: bool) -> None:
        super().__init__()
        width = 4 * channels if convolve else channels
        layers = [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)] if convolve else []
        self.conv = nn.Sequential(*layers)
        self.linear = nn.Linear(width * EMBEDDING_GRID**2, numbers)

    def forward(self, features: Tensor) -> Tensor:
        pooled = pool_to_grid(self.conv(features), EMBEDDING_GRID)
        with torch.autocast(features.device.type, enabled=False):
            return self.linear(pooled.flatten(1).float())


class DenseASPP(nn.Module):
    """Dilated convolutions that each see the input and all earlier ones, then one map of logits.

    A 1x1 convolution over a concatenation is the sum of one over each part. Written so, the wide
    input is read once for all branches and never copied.
    """

    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        self.widths = [2 * growth] * len(DILATIONS) + [1]
        self.from_input = AlignedLinear(channels, sum(self.widths))
        self.branches = nn.ModuleList(conv_block(2 * growth, growth, dilation) for dilation in DILATIONS)
        self.from_branches = nn.ModuleList(
            AlignedLinear(earlier * growth, width, bias=False)
            for earlier, width in enumerate(self.widths[1:], 1)
        )

    def forward(self, features: Tensor) -> Tensor:
        mixed, *later = self.from_input(features.permute(0, 2, 3, 1)).split(self.widths, dim=3)
        grown = []
        for branch, from_branches, from_input in zip(self.branches, self.from_branches, later, strict=True):
            grown.append(branch(F.relu(mixed).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).to(mixed.dtype))
            mixed = from_input + from_branches(torch.cat(grown, dim=3))
        return mixed.permute(0, 3, 1, 2)


class DualAttention(nn.Module):
    """Position and channel attention, each added to the input with a gain that starts at zero."""

    def __init__(self, channels: int, pool: int, tiled_count: int) -> None:
        """The last `tiled_count` channels are the same at every position."""
        super().__init__()
        self.pool, self.varying_count = pool, channels - tiled_count
        self.query = AlignedLinear(channels, channels // 8)
        self.key = AlignedLinear(channels, channels // 8, bias=False)
        self.value = AlignedLinear(channels, channels)
        self.gains = nn.Parameter(torch.zeros(2))

    def forward(self, features: Tensor) -> Tensor:
        batch, channels, height, width = features.shape
        positions = features.flatten(2).transpose(1, 2)
        query, count = self.query(positions), self.varying_count
        if self.pool > 1:
            pooled = [pool_by_factor(features[:, :count], self.pool)]
            pooled.append(features[:, count:, : pooled[0].shape[2], : pooled[0].shape[3]])
            context = torch.cat(pooled, dim=1).flatten(2).transpose(1, 2)
            by_position = attend(query, self.key(context), self.value(context))
        else:
            # Attention is a weighted mean, so it commutes with the value layer and leaves tiled channels as
            # they are. That keeps it within the 128 channels that the fastest kernels take.
            varying = attend(query, self.key(positions), positions[..., :count].to(query.dtype))
            by_position = self.value(torch.cat([varying, positions[..., count:]], dim=2))

        # Scaled before the product, which would otherwise grow with the image and overflow fp16.
        aligned = pad_channels(positions) if is_gpu_training(positions) else positions
        scaled = aligned * (height * width) ** -0.5
        affinity = (scaled.transpose(1, 2) @ scaled)[:, :channels, :channels].softmax(dim=1)
        affinity = F.pad(affinity.to(positions.dtype), (0, aligned.shape[2] - channels) * 2)
        by_channel = (aligned @ affinity)[..., :channels]

        gains = self.gains.to(positions.dtype)
        attended = positions + gains[0] * by_position + gains[1] * by_channel
        return attended.view(batch, height, width, channels).permute(0, 3, 1, 2)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attention that never holds the full matrix."""
    query = query * query.shape[-1] ** -0.5
    return (attend_in_strips if query.device.type == "cpu" else attend_fused)(query, key, value)


def attend_fused(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The fused kernels want one width, a multiple of eight, for all three; zeros change no product."""
    width = -(-value.shape[-1] // 8) * 8
    q, k, v = (F.pad(part, (0, width - part.shape[-1])).unsqueeze(1) for part in (query, key, value))
    return F.scaled_dot_product_attention(q, k, v, scale=1)[:, 0, :, : value.shape[-1]]


def attend_in_strips(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """A strip of rows at a time, computed again for the gradient. On a CPU this beats the fused kernel."""

    def strip(rows: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return (rows @ key.mT).softmax(dim=-1) @ value

    strips = query.split(max(1, _STRIP // key.shape[1]), dim=1)
    if len(strips) > 1 and query.requires_grad:
        return torch.cat([checkpoint(strip, rows, key, value, use_reentrant=False) for rows in strips], dim=1)
    return torch.cat([strip(rows, key, value) for rows in strips], dim=1)
