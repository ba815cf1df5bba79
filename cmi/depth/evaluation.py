"""Runs and scores an RGB-NIR network."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from cmi.data.pictures import as_tile, grid, in_colour, spread_over
from cmi.depth.files import MATERIALS
from cmi.depth.guess import edge_directions
from cmi.depth.losses import warp
from cmi.depth.networks import CrossSpectral, normalise
from cmi.depth.pairs import PairReader, Truth
from cmi.errors import Diverged
from cmi.metrics.results import SetResult

THRESHOLDS = (1, 3, 5)
# Per pixel of deviation. It outweighs what a map gains by fitting noise in windows of up to 15 px.
_ROUGHNESS_WEIGHT = 0.5


@dataclass(frozen=True)
class Scored:
    index: int
    match: float
    errors: np.ndarray
    """By material: the count of known pixels, their squared error, and the count beyond each threshold."""


@torch.inference_mode()
def infer(
    model: CrossSpectral, rgb: Sequence[np.ndarray], nir: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """N × 2 × H × W disparities as shares of the width, and each pair's match."""
    device = next(model.parameters()).device
    left, right = (normalise(torch.from_numpy(np.stack(view)).to(device))[0] for view in (rgb, nir))
    disparities = model(left, right).disparities[0]
    if not disparities.isfinite().all():
        raise Diverged("The model predicts values that are not finite. Train it with a lower train.lr.")
    disparities = disparities.clamp(min=0)
    return disparities.cpu().numpy(), compute_match(left, right, disparities[:, :1]).cpu().numpy()


def compute_match(left: Tensor, right: Tensor, disparity: Tensor) -> Tensor:
    """How well the views' edges line up after warping, less a penalty for roughness.

    It needs no labels and no translation network, so it compares one model with another. A rough map can
    align noise with noise, so the warp uses the median-filtered map, which keeps slopes and depth edges.
    """
    filtered = np.stack(
        [cv2.medianBlur(cv2.medianBlur(one, 5), 5) for one in disparity[:, 0].float().cpu().numpy()]
    )
    smooth = torch.from_numpy(filtered[:, None]).to(disparity.device)
    roughness = ((disparity - smooth).abs() * left.shape[-1]).clamp(max=1).mean(dim=(1, 2, 3))
    ours, theirs = edge_directions(left), warp(edge_directions(right), -smooth)
    alignment = (ours * theirs).sum(dim=(1, 2, 3)) / ours.square().sum(dim=(1, 2, 3)).clamp(min=1e-6)
    return alignment - _ROUGHNESS_WEIGHT * roughness


def in_pixels(shares: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(shares, shape[::-1], interpolation=cv2.INTER_LINEAR) * shape[1]


def count_errors(disparity: np.ndarray, truth: Truth) -> np.ndarray:
    error = np.abs(disparity[truth.rows, truth.columns] - truth.disparity).astype(np.float64)
    columns = np.ones_like(error), error**2, *(error > threshold for threshold in THRESHOLDS)
    return np.stack([np.bincount(truth.materials, column, len(MATERIALS)) for column in columns], axis=1)


def error_scores(errors: np.ndarray) -> dict[str, float]:
    """RMSE and the percentage of bad pixels for each material that occurs, and their plain means."""
    names = ("rmse", *(f"bad_{threshold}" for threshold in THRESHOLDS))
    rows = {
        material: [(squares / count) ** 0.5, *(100 * beyond / count for beyond in bad)]
        for material, (count, squares, *bad) in zip(MATERIALS, errors.tolist(), strict=True)
        if count
    }
    means = dict(zip(names, np.mean(list(rows.values()), axis=0).tolist(), strict=True)) if rows else {}
    return means | {
        f"{material}/{name}": value
        for material, row in rows.items()
        for name, value in zip(names, row, strict=True)
    }


def score_batches(model: CrossSpectral, shards: PairReader, wanted: Iterable[range]) -> Iterator[Scored]:
    for indices in wanted:
        pairs = [shards[index] for index in indices]
        disparities, matches = infer(model, [pair.rgb for pair in pairs], [pair.nir for pair in pairs])
        for index, (left, _), match in zip(indices, disparities, matches, strict=True):
            errors = np.zeros((len(MATERIALS), 2 + len(THRESHOLDS)))
            if truth := shards.truth(index):
                errors = count_errors(in_pixels(left, truth.shape), truth)
            yield Scored(index, float(match), errors)


def combine(scored: Iterable[Scored]) -> tuple[dict[str, float], dict[str, float]]:
    """The scores, and no embedding statistics."""
    ordered = sorted(scored, key=lambda pair: pair.index)
    scores = {"images": len(ordered), "match": float(np.mean([pair.match for pair in ordered]))}
    return scores | error_scores(np.sum([pair.errors for pair in ordered], axis=0)), {}


def set_result(names: Sequence[Sequence[str]], scored: Sequence[Scored]) -> SetResult:
    by_image = {"match": [pair.match for pair in scored]}
    return SetResult(combine(scored)[0], [list(name) for name in names], by_image, {}, [])


@torch.inference_mode()
def draw_predictions(model: CrossSpectral, shards: PairReader, width: int = 200) -> np.ndarray:
    """Rows of RGB, NIR, pseudo-NIR and the left view's disparity."""
    columns, device = [], next(model.parameters()).device
    for pair in map(shards.__getitem__, spread_over(len(shards), 6)):
        rgb, nir, camera = (torch.from_numpy(part[None]).to(device) for part in pair[:3])
        (left, left_factor), (right, _) = normalise(rgb), normalise(nir)
        disparities, weights, _ = model(left, right, camera[:, 2:])
        pseudo = (weights[0] * left).sum(dim=1) / left_factor * camera[0, 1] / camera[0, 0]
        levels = 253 * pseudo + 2, 255 * disparities[0][0, 0] / disparities[0][0, 0].max().clamp(min=1e-6)
        translated, near = (one.squeeze().clamp(0, 255).byte().cpu().numpy() for one in levels)
        shape = width * pair.nir.shape[0] // pair.nir.shape[1], width
        columns.append([as_tile(one, shape) for one in (pair.rgb, pair.nir, translated, in_colour(near))])
    return grid(list(zip(*columns, strict=True)))
