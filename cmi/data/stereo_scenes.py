"""Generated scenes with two views: colour pairs with a salient object, and RGB-NIR pairs."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from cmi.data.scenes import clouds, draw_blob
from cmi.depth.files import MATERIALS

Shape = tuple[int, int]


def write_stereo_scenes(folder: Path, count: int, seed: int, shape: Shape = (120, 160)) -> None:
    for number in range(count):
        right, left, mask = draw_stereo_scene(np.random.default_rng([seed, number]), shape)
        name = f"scene_{seed}_{number}"
        for path, pixels in (
            (f"right/{name}.jpg", right),
            (f"left/{name}.jpg", left),
            (f"GT/{name}.png", mask),
        ):
            Image.fromarray(pixels).save(_ready(folder / path), quality=92, compress_level=1)


def draw_stereo_scene(random: np.random.Generator, shape: Shape) -> tuple[np.ndarray, ...]:
    """The right view, the left view and the mask. The object floats; its like are painted on the wall."""
    height, width = shape
    blobs: list[np.ndarray] = []
    for blob in (draw_blob(random, shape) for _ in range(40)):
        # None covers another, which would show what is in front.
        if len(blobs) < 4 and not any((blob & other).any() for other in blobs):
            blobs.append(blob)
    thing = blobs.pop(random.integers(len(blobs)))
    wall, skin = _surface(random, shape), _surface(random, shape)
    for blob in blobs:
        wall[blob] = _surface(random, shape)[blob]
    # The cameras converge anywhere, and one looks a little higher.
    far = width * (
        random.uniform(-0.04, 0.01) + random.uniform(0, 0.01) * np.linspace(-1, 1, height)[:, None]
    )
    near, rise = far.mean() + width * random.uniform(0.025, 0.05), height * random.uniform(-0.015, 0.015)
    cover = _moved(thing.astype(np.float32), near, rise)[..., None]
    left = cover * _moved(skin, near, rise) + (1 - cover) * _moved(wall, far, rise)
    right = np.where(thing[..., None], skin, wall)
    return _exposed(random, right), _exposed(random, left * random.uniform(0.9, 1.1)), thing * np.uint8(255)


def write_nir_scenes(folder: Path, count: int, seed: int, shape: Shape = (142, 192)) -> None:
    """With true disparities, material maps and a list of exposures."""
    lines = []
    for number in range(count):
        rgb, nir, disparity, kinds, camera = draw_nir_scene(np.random.default_rng([seed, number]), shape)
        name = f"scene_{seed}_{number}"
        for role, pixels in (("rgb", rgb), ("nir", nir)):
            Image.fromarray(pixels).save(_ready(folder / role / f"{name}.png"), compress_level=1)
        np.save(_ready(folder / "disparity" / f"{name}.npy"), disparity.astype(np.float16))
        maps = kinds[:, None, ::2, ::2] == np.arange(len(MATERIALS))[:, None, None]
        np.savez_compressed(_ready(folder / "material" / f"{name}.npz"), rgb=maps[0], nir=maps[1])
        lines.append(" ".join([folder.name, name, *(f"{value:.3f}" for value in camera)]))
    _ready(folder / "lists" / "cameras.txt").write_text("\n".join(lines))


def draw_nir_scene(random: np.random.Generator, shape: Shape) -> tuple[np.ndarray, ...]:
    """Left RGB, right NIR, the left view's disparity, both views' materials and the camera's settings.

    Disparities are up to 4.5% of the width. A surface's brightness and pattern in NIR follow from its
    colours only in part, and by its material: leaves glow, dyes vanish or invert, and lamps go dim.
    """
    height, width = shape
    rgb, nir = np.zeros((*shape, 3), np.float32), np.zeros(shape, np.float32)
    disparity, kinds = np.zeros(shape, np.float32), np.zeros((2, *shape), np.uint8)
    floor = width * random.uniform(0, 0.02) * np.linspace(0, 1, height)[:, None]
    shifts = np.sort(random.uniform(floor.max(), 0.045 * width, random.integers(3, 7)))
    for layer, shift in enumerate([floor, *shifts]):
        cover = draw_blob(random, shape) if layer else np.ones(shape, bool)
        colour = _surface(random, shape)
        material = random.choice(["common", "common", "vegetation", "clothing"])
        pattern = (colour - colour.mean(axis=(0, 1))) @ random.dirichlet((3, 1, 1))
        level, gain = {
            "common": (colour[..., 0].mean() * random.uniform(0.6, 1.2), random.uniform(0.5, 1)),
            "vegetation": (random.uniform(170, 220), random.uniform(0.3, 0.8)),
            "clothing": (random.uniform(40, 220), random.uniform(-0.8, 0.3)),
        }[material]
        infrared = level + gain * pattern + 4 * _grain(random, shape, 1)[..., 0]
        kind = np.full(shape, MATERIALS.index(material), np.float32)
        if layer and random.random() < 0.3:
            lamp = cv2.erode(cover.view(np.uint8), np.ones((3, 3)), iterations=height // 8) > 0
            colour[lamp], infrared[lamp], kind[lamp] = 255, level, MATERIALS.index("light")
        rgb[cover], kinds[0][cover] = colour[cover], kind[cover]
        disparity[cover] = np.broadcast_to(shift, shape)[cover]
        seen = _moved(cover.astype(np.float32), -shift)
        nir += seen * (_moved(infrared, -shift) - nir)
        kinds[1][seen > 0.5] = _moved(kind, -np.round(shift))[seen > 0.5].round()
    camera = random.uniform((0.6, 0.6, 0.85, 0.85), (1.1, 1.1, 1.15, 1.15))
    views = rgb * camera[0] * (camera[2], 1, camera[3]), nir * camera[1]
    return *(_exposed(random, view) for view in views), disparity, kinds, camera


def _surface(random: np.random.Generator, shape: Shape) -> np.ndarray:
    grain = random.uniform(4, 16) * (_grain(random, shape, 1) + 0.5 * _grain(random, shape, 3))
    return (random.uniform(50, 205, 3) + 14 * clouds(random, shape, 3) + grain).astype(np.float32)


def _grain(random: np.random.Generator, shape: Shape, channels: int) -> np.ndarray:
    """Noise at two scales, with a deviation of about one."""
    total = np.zeros((*shape, channels), np.float32)
    for cell in random.uniform((2, 5), (4, 12)):
        coarse = random.standard_normal(
            (int(shape[0] / cell) + 1, int(shape[1] / cell) + 1, channels), np.float32
        )
        total += 0.8 * cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC).reshape(total.shape)
    return total


def _moved(pixels: np.ndarray, right: float | np.ndarray, down: float = 0) -> np.ndarray:
    rows, columns = np.indices(pixels.shape[:2], np.float32)
    sources = (columns - right).astype(np.float32), (rows - down).astype(np.float32)
    return cv2.remap(pixels.astype(np.float32), *sources, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def _exposed(random: np.random.Generator, light: np.ndarray) -> np.ndarray:
    return (light + 1.5 * random.standard_normal(light.shape, np.float32)).clip(0, 255).astype(np.uint8)


def _ready(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
