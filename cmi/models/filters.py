"""Filters on N × C × H × W maps that networks and losses share."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    if list(maps.shape[-2:]) == list(size):
        return maps
    if not is_gpu_training(maps):
        return F.interpolate(maps, list(size), mode="bilinear")
    return apply_separable(maps, lambda rows, axis: F.interpolate(rows, size[axis], mode="linear"))


def pool_to_grid(maps: Tensor, side: int) -> Tensor:
    if not is_gpu_training(maps):
        return F.adaptive_avg_pool2d(maps, side)
    return apply_separable(maps, lambda rows, _: F.adaptive_avg_pool1d(rows, side))


def pool_by_factor(maps: Tensor, factor: int) -> Tensor:
    """Without count_include_pad=False, Inductor halves the gradient of a window that overhangs the edge."""
    if not is_gpu_training(maps):
        return F.avg_pool2d(maps, factor, ceil_mode=True, count_include_pad=False)
    return apply_separable(
        maps, lambda rows, _: F.avg_pool1d(rows, factor, ceil_mode=True, count_include_pad=False)
    )


def is_gpu_training(tensor: Tensor) -> bool:
    return tensor.device.type != "cpu" and tensor.requires_grad


def apply_separable(maps: Tensor, filter_rows: Callable[[Tensor, int], Tensor]) -> Tensor:
    """A linear filter as two matrix products. `filter_rows(rows, axis)` is its 1-D form along an axis.

    On a GPU, the built-in gradients of resizing and pooling are atomic additions in fp32, which are slow.
    """
    count, channels, height, width = maps.shape
    with torch.autocast("cuda", enabled=False):
        down, across = (
            filter_rows(torch.eye(side, device=maps.device)[None], axis)[0].to(maps.dtype)
            for axis, side in enumerate((height, width))
        )
        if channels % 8:
            return down.T @ (maps @ across)
        rows = maps.permute(0, 2, 3, 1).reshape(count * height, width, channels)
        rows = torch.bmm(across.T.expand(count * height, -1, -1), rows).view(count, height, -1)
        rows = torch.bmm(down.T.expand(count, -1, -1), rows)
        return rows.view(count, down.shape[1], -1, channels).permute(0, 3, 1, 2)


def local_mean(maps: Tensor, side: int) -> Tensor:
    if is_gpu_training(maps):
        # Before torch 2.14, padded pooling of channels-last tensors has a wrong gradient on CUDA.
        maps = maps.contiguous()
    rows = F.avg_pool2d(maps, (1, side), 1, (0, side // 2), count_include_pad=False)
    return F.avg_pool2d(rows, (side, 1), 1, (side // 2, 0), count_include_pad=False)


def differences(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Between each pixel's two neighbours, across and down."""
    padded = F.pad(maps, (1, 1, 1, 1), "replicate")
    return padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
