"""Generated RGB-D scenes: one object stands out from the floor, among decoys painted on it."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image


def write_scenes(folder: Path, count: int, seed: int, shape: tuple[int, int] = (120, 160)) -> None:
    """Write a set in the common layout: RGB, depth and GT."""
    for role in ("RGB", "depth", "GT"):
        (folder / role).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        rgb, depth, mask = draw_scene(np.random.default_rng([seed, number]), shape)
        name = f"scene_{seed}_{number}"
        Image.fromarray(rgb).save(folder / "RGB" / f"{name}.jpg", quality=92)
        Image.fromarray(depth).save(folder / "depth" / f"{name}.png", compress_level=1)
        Image.fromarray(mask).save(folder / "GT" / f"{name}.png", compress_level=1)


def draw_scene(random: np.random.Generator, shape: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """A photo, 16-bit depth in millimetres, and a mask."""
    rgb = random.uniform(60, 190, 3) + 35 * clouds(random, shape, 3)
    depth = np.linspace(5000, 3000, shape[0])[:, None] + 150 * clouds(random, shape, 1)
    for _ in range(random.integers(2, 5)):
        # The last blob is the object. Only depth tells it from the others.
        blob = draw_blob(random, shape)
        rgb[blob] = (random.uniform(20, 235, 3) + 12 * clouds(random, shape, 3))[blob]
    depth[blob] = (random.uniform(1200, 2400) + 80 * clouds(random, shape, 1))[blob]
    return rgb.clip(0, 255).astype(np.uint8), depth.astype(np.uint16), blob * np.uint8(255)


def clouds(random: np.random.Generator, shape: tuple[int, int], channels: int) -> np.ndarray:
    return cv2.resize(random.normal(size=(5, 6, channels)), shape[::-1], interpolation=cv2.INTER_CUBIC)


def draw_blob(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    wobble = sum(random.uniform(0, 0.14) * np.cos(k * angles + random.uniform(0, 7)) for k in (2, 3, 5))
    radius = random.uniform(0.14, 0.28) * min(shape) * (1 + wobble)
    centre = random.uniform(0.2, 0.8, 2) * shape[::-1]
    outline = centre + np.stack([radius * np.cos(angles), radius * np.sin(angles)], axis=1)
    return cv2.fillPoly(np.zeros(shape, np.uint8), [outline.astype(np.int32)], (1,)).astype(bool)
