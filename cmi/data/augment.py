"""Joint augmentation of a batch, on the device that holds it.

What happens to a sample is a warp and a colour matrix. A GPU applies them with torch. On a CPU,
OpenCV does that several times faster, on the 8-bit images.
"""

import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cmi.config.training import AugmentConfig

DRAWS = 10
DARKENING_DRAWS = 4
Images = tuple[Tensor, Tensor, Tensor]


def augment(parts: Sequence[Tensor], draws: Tensor, config: AugmentConfig) -> Images:
    """From stacked 8-bit photos, depth maps or left views, and masks to N × C × H × W in [0, 1].

    A mask with two channels has gaps. It takes the nearest pixel, so that no label spreads into them.
    """
    rgb, second, mask = parts
    apply = (
        apply_with_opencv
        if rgb.device.type == "cpu" and not torch.compiler.is_compiling()
        else apply_with_torch
    )
    brightness = rgb[:, ::8, ::8].float().mean(dim=(1, 2, 3))
    colours = _colours(1 + config.colour * draws[:, 6:9], brightness)
    # In a mirror, the disparity of what is near would have the sign of what is far.
    warps = _warps(draws[:, :6], config, config.flip and second.ndim == 3)
    if second.ndim == 3 and config.depth_dropout:
        second = _spoil(second, (draws[:, 9] + 1) / 2 / config.depth_dropout)
    images = [part if part.ndim == 4 else part[..., None] for part in (rgb, second, mask)]
    rgb, second, mask = apply(images, warps, colours)
    return rgb, second, mask


def darken(rgb: Tensor, draws: Tensor, fraction: float) -> Tensor:
    """Some images as at night: 4% to 24% of the light, and noise with a deviation of 4 to 16 levels."""
    lot, gain, deviation, seed = ((draws + 1) / 2)[..., None, None, None].unbind(dim=1)
    dark = 0.04 * 6**gain * rgb + (4 + 12 * deviation) / 255 * _compute_noise(seed, rgb)
    return torch.where(lot < fraction, dark.clamp(0, 1), rgb)


def _compute_noise(seeds: Tensor, like: Tensor) -> Tensor:
    """Bell-shaped, with unit variance. A hash, since a generator's values would depend on the worker."""
    _, channels, height, width = like.shape
    indices = torch.arange(height * width * channels, device=like.device).view(1, height, width, channels)
    bits = indices + (seeds * 2**30).long()
    for multiplier in (0x45D9F3B, 0x119DE1F3):
        bits = ((bits ^ (bits >> 15)) * multiplier) & 0x7FFFFFFF
    byte_sum = ((bits >> 23) + ((bits >> 15) & 255) + ((bits >> 7) & 255)).permute(0, 3, 1, 2)
    return (byte_sum - 382.5) / 128


def apply_with_torch(parts: list[Tensor], warps: Tensor, colours: Tensor) -> Iterator[Tensor]:
    grid = F.affine_grid(warps, [len(warps), 1, *parts[0].shape[1:3]], align_corners=False)
    for images in parts:
        mode = "nearest" if images.shape[3] == 2 else "bilinear"
        warped = F.grid_sample(images.permute(0, 3, 1, 2).float(), grid, mode, "reflection", False)
        if images.shape[3] == 3:
            # Elementwise, so that it fuses with the warp.
            *weights, offset = colours[..., None, None].unbind(dim=2)
            warped = offset + sum(weight * warped[:, index, None] for index, weight in enumerate(weights))
        yield warped.clamp(0, 255) / 255


def apply_with_opencv(parts: list[Tensor], warps: Tensor, colours: Tensor) -> Iterator[Tensor]:
    height, width = parts[0].shape[1:3]
    # A warp is in coordinates that run from -1 to 1 between the image's outer edges.
    to_pixels = np.array([[width, 0, width - 1], [0, height, height - 1], [0, 0, 2]]) / 2
    from_pixels = np.linalg.inv(to_pixels)
    matrices = [(to_pixels @ np.vstack([warp, [0, 0, 1]]) @ from_pixels)[:2] for warp in warps.numpy()]
    for images in (part.numpy() for part in parts):
        flags = (cv2.INTER_NEAREST if images.shape[3] == 2 else cv2.INTER_LINEAR) | cv2.WARP_INVERSE_MAP
        results = np.empty_like(images)
        for image, result, matrix, colour in zip(images, results, matrices, colours.numpy(), strict=True):
            cv2.warpAffine(image, matrix, (width, height), result, flags, cv2.BORDER_REFLECT)
            if images.shape[3] == 3:
                cv2.transform(result, colour, result)
        scaled = torch.from_numpy(results * np.float32(1 / 255))
        yield scaled.permute(0, 3, 1, 2) if images.shape[3] > 1 else scaled.view(-1, 1, height, width)


def _warps(draws: Tensor, config: AugmentConfig, may_flip: bool) -> Tensor:
    flip, angle, width, height, left, top = draws.unbind(dim=1)
    width, height = (1 - config.crop * (side + 1) / 2 for side in (width, height))
    left, top = left * (1 - width), top * (1 - height)
    if may_flip:
        width = torch.where(flip < 0, -width, width)
    angle = angle * math.radians(config.rotation)
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([width * cos, -height * sin, left, width * sin, height * cos, top], 1).view(-1, 2, 3)


def _colours(factors: Tensor, mean: Tensor) -> Tensor:
    """N × 3 × 4: maps of RGB that scale saturation, contrast about the photo's mean, and brightness."""
    brightness, contrast, saturation = factors[:, :, None, None].unbind(dim=1)
    mixing = saturation * torch.eye(3, device=factors.device) + (1 - saturation) / 3
    offset = ((1 - contrast) * mean[:, None, None]).expand(-1, 3, 1)
    return brightness * torch.cat([contrast * mixing, offset], dim=2)


def _spoil(depth: Tensor, lots: Tensor) -> Tensor:
    """Of the samples whose lot is below one, half get no depth and half get it upside down."""
    lots = lots[:, None, None]
    return torch.where(lots < 1, depth.flip(1, 2) * (lots < 0.5), depth)
