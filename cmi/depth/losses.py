"""The losses that teach disparity and spectral translation without depth labels."""

from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from cmi.config.training import NirConfig
from cmi.depth.networks import Prediction
from cmi.models.filters import resized

_AXES = (2, 3)


def pair_losses(
    prediction: Prediction,
    rgb: Tensor,
    nir: Tensor,
    exposure: Tensor,
    materials: Tensor | None,
    config: NirConfig,
) -> dict[str, Tensor]:
    """Each image's terms, weighted and summed over both views and all scales.

    `exposure` is the NIR view's corrected time over the RGB view's. `materials` are N × 2 × 8 × h × w.
    Only `translation` trains that network, and only the rest train the other, so one optimiser does for both.
    """
    terms: dict[str, Tensor] = defaultdict(lambda: rgb.new_zeros(len(rgb)))
    blurred = torch.cat([rgb, nir], dim=1)
    for scale, (disparities, weights) in enumerate(
        zip(prediction.disparities, prediction.weights, strict=True)
    ):
        blurred = _blur(blurred) if scale else blurred
        size = disparities.shape[-2:]
        colour, infrared = resized(blurred, size).split([3, 1], dim=1)
        pseudo = exposure * (weights * colour).sum(dim=1, keepdim=True)
        left, right = disparities.chunk(2, dim=1)
        views = (
            (left, right, -1, pseudo, infrared, colour.sum(dim=1, keepdim=True)),
            (right, left, 1, infrared, pseudo, infrared),
        )
        for view, (own, others, sign, image, other_image, guide) in enumerate(views):
            seen, brought = warp(torch.cat([others, other_image.detach()], dim=1), sign * own).chunk(2, dim=1)
            fixed = warp(other_image, sign * own.detach()) if view else brought.detach()
            maps = {
                "consistency": config.consistency_weight * (own - seen).abs(),
                "alignment": misalignment(brought, image.detach()),
                "smoothness": config.smoothness_weight * roughness(own, guide),
                "translation": (fixed - image).abs(),
            }
            if materials is not None:
                maps |= _by_material(maps, own, resized(materials[:, view], size), config)
            for name, values in maps.items():
                terms[name] = terms[name] + values.mean(dim=(1, 2, 3))
    return dict(terms)


def straying(prediction: Prediction) -> Tensor:
    """Each image's distance from the cost volume's guess, summed over scales."""
    assert prediction.guess is not None
    apart = (own - resized(prediction.guess, own.shape[-2:]) for own in prediction.disparities)
    return torch.stack([one.abs().mean(dim=(1, 2, 3)) for one in apart]).sum(dim=0)


def _by_material(
    maps: dict[str, Tensor], disparity: Tensor, materials: Tensor, config: NirConfig
) -> dict[str, Tensor]:
    """Lights and glass look different in the two spectra, so they take their disparity from around them."""
    common, light, glass, glossy = materials[:, :4].split(1, dim=1)
    diffuse = common + materials[:, 4:].sum(dim=1, keepdim=True)
    # What glass and gloss reflect or let through seems to lie behind them, so the nearer is trusted.
    nearness = (common + glass + glossy) * (disparity.clamp(0, 0.04) / 0.005).exp()
    borrowed = 120 * light * trusting_roughness(disparity, 1 - light)
    borrowed = borrowed + (40 * glass + 3.2 * glossy) * trusting_roughness(disparity, nearness)
    return {
        "alignment": (diffuse + glossy) * maps["alignment"],
        "smoothness": diffuse * maps["smoothness"],
        "materials": config.smoothness_weight * borrowed,
    }


def warp(maps: Tensor, shift: Tensor) -> Tensor:
    """Each pixel takes the value `shift` widths to its right, or zero outside the image."""
    width = maps.shape[-1]
    position = torch.arange(width, device=maps.device) + shift * width
    before = position.detach().floor()
    padded = F.pad(maps, (1, 1))
    first, second = (
        padded.gather(3, (before.long() + step).clamp(0, width + 1).expand_as(maps)) for step in (1, 2)
    )
    return first + (second - first) * (position - before)


def misalignment(first: Tensor, second: Tensor) -> Tensor:
    """Structural dissimilarity in 5x5 windows, which is zero on the border, and the plain difference."""
    moments = torch.cat([first, second, first.square() + second.square(), first * second], dim=1)
    window = moments.new_full((4, 1, 5, 5), 1 / 25)
    means = F.conv2d(moments.contiguous(), window, groups=4)
    mean_first, mean_second, squares, product = means.split(1, dim=1)
    both, apart = mean_first * mean_second, mean_first.square() + mean_second.square()
    similarity = (2 * both + 0.01**2) * (2 * (product - both) + 0.03**2)
    similarity = similarity / ((apart + 0.01**2) * (squares - apart + 0.03**2))
    return 0.85 * F.pad(((1 - similarity) / 2).clamp(0, 1), (2, 2, 2, 2)) + 0.15 * (first - second).abs()


def roughness(disparity: Tensor, guide: Tensor) -> Tensor:
    """The disparity's gradient, damped by the guide's Sobel gradient."""
    total = torch.zeros_like(disparity)
    for axis, (before, after), (low, high) in zip(
        _AXES, _neighbours(disparity), _neighbours(guide), strict=True
    ):
        sobel = 4 * _blur(high - low, [5 - axis])
        total = total + _with_border((after - before).abs() / 2 * (-sobel.abs()).exp(), axis)
    return total


def trusting_roughness(disparity: Tensor, confidence: Tensor) -> Tensor:
    """Plain roughness in value. Its gradient moves the less trusted of two neighbours to the other."""
    total, trust = torch.zeros_like(disparity), confidence.detach().clamp(min=1e-10)
    for axis, (before, after), (low, high) in zip(
        _AXES, _neighbours(disparity), _neighbours(trust), strict=True
    ):
        share = high / (low + high)
        step = share * (after.detach() - before) + (1 - share) * (after - before.detach())
        total = total + _with_border(step.abs() / 2, axis)
    return total


def _neighbours(maps: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for axis in _AXES:
        inner = maps.shape[axis] - 2
        yield maps.narrow(axis, 0, inner), maps.narrow(axis, 2, inner)


def _with_border(inner: Tensor, axis: int) -> Tensor:
    return F.pad(inner, (1, 1) if axis == 3 else (0, 0, 1, 1))


def _blur(maps: Tensor, axes: tuple[int, ...] | list[int] = _AXES) -> Tensor:
    """With the kernel 1, 2, 1."""
    for axis in axes:
        length = maps.shape[axis]
        padded = torch.cat([maps.narrow(axis, 0, 1), maps, maps.narrow(axis, -1, 1)], dim=axis)
        maps = (padded.narrow(axis, 0, length) + 2 * maps + padded.narrow(axis, 2, length)) / 4
    return maps
