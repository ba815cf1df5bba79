"""Augmented samples on one core: from shards, against Pillow and torchvision on the original files."""

from pathlib import Path

import cv2
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.speed.bench import (
    SAMPLES,
    Bench,
    Row,
    files,
    in_a_new_process,
    require_agreement,
    side_by_side,
)
from cmi.config.training import AugmentConfig
from cmi.data.augment import DRAWS, augment
from cmi.data.batches import Steps
from cmi.data.order import Order
from cmi.data.shards import ShardReader
from cmi.training.tuning import prepare_process

SIZE, BATCH = 352, 8


def loader(bench: Bench) -> Row:
    return in_a_new_process(_measure, bench.data, bench.shards())


def _measure(data: Path, shards: Path) -> Row:
    prepare_process(torch.device("cpu"), 1)
    cv2.setNumThreads(1)
    order = Order(SAMPLES, BATCH, 0)
    steps = Steps(ShardReader(shards, "train"), order, 1, DRAWS, 0, 1)

    def ours(step: int, config: AugmentConfig) -> tuple[Tensor, ...]:
        return augment(*steps[step][0][:2], config)

    def baseline(step: int, config: AugmentConfig) -> list[Tensor]:
        return torch.utils.data.default_collate([_load(data, index, config) for index in order.batch(step)])

    none = AugmentConfig(flip=False, crop=0, rotation=0, colour=0)
    for part in (0, 2):  # Ours also normalises depth, which the baseline is spared.
        require_agreement(
            "the pixels", (ours(0, none)[part] - baseline(0, none)[part]).abs().mean().item(), 0.02
        )

    def epoch(load: object) -> None:
        for step in range(SAMPLES // BATCH):
            load(step, AugmentConfig())

    return side_by_side(SAMPLES, lambda: epoch(ours), lambda: epoch(baseline), rounds=5)


def _load(data: Path, index: int, config: AugmentConfig) -> tuple[Tensor, ...]:
    """Shrunk first, so that the augmentations work on as few pixels as can be."""
    rgb, depth, mask = (
        v2.functional.pil_to_tensor(Image.open(path).resize((SIZE, SIZE), Image.Resampling.BILINEAR))
        for path in files(data, index)
    )
    warp = v2.Compose(
        [
            v2.RandomHorizontalFlip(0.5 * config.flip),
            v2.RandomAffine(
                config.rotation,
                translate=(config.crop / 4, config.crop / 4),
                scale=(1, 1 / (1 - config.crop)),
                interpolation=v2.InterpolationMode.BILINEAR,
            ),
        ]
    )
    rgb, depth, mask = warp(tv_tensors.Image(torch.cat([rgb, depth, mask]))).split([3, 1, 1])
    return v2.ColorJitter(config.colour, config.colour, config.colour)(rgb) / 255, depth / 255, mask / 255
