"""The inputs that the rows share, and how they are timed."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from cmi.config.data import DataConfig
from cmi.data.discover import discover
from cmi.data.problems import refuse_if_fatal
from cmi.data.scenes import draw_scene
from cmi.data.survey import survey

SAMPLES = 96
ROLES = {"RGB": "jpg", "depth": "png", "GT": "png"}
Row = dict[str, Any]


@dataclass
class Bench:
    folder: Path
    device: str

    @cached_property
    def data(self) -> Path:
        """Like COME15K: JPEG photos and PNG masks of 1280x720, and 8-bit depth of 640x360."""
        root = self.folder / "data"
        for role in ROLES:
            (root / role).mkdir(parents=True)
        for number in range(SAMPLES):
            random = np.random.default_rng(number)
            rgb, depth, mask = draw_scene(random, (360, 640))
            # Grain at two scales, or the files would be far smaller and quicker to decode than photos.
            rgb = cv2.resize(rgb + random.normal(0, 12, (360, 640, 1)), (1280, 720))
            rgb = (rgb + random.normal(0, 3, (720, 1280, 1))).clip(0, 255).astype(np.uint8)
            depth = (depth / 24 + random.normal(0, 0.5, depth.shape)).clip(1, 255).astype(np.uint8)
            mask = cv2.resize(mask, (1280, 720), interpolation=cv2.INTER_NEAREST)
            for path, pixels in zip(files(root, number), (rgb, depth, mask), strict=True):
                Image.fromarray(pixels).save(path, quality=85)
        return root

    def linked(self, count: int) -> Path:
        """A larger set that repeats those files."""
        root = self.folder / f"data-{count}"
        for role in ROLES:
            (root / role).mkdir(parents=True)
        for number in range(count):
            for source, target in zip(files(self.data, number % SAMPLES), files(root, number), strict=True):
                os.link(source, target)
        return root

    def shards(self, size: int = 352) -> Path:
        folder = self.folder / f"shards-{size}"
        if not folder.exists():
            config = DataConfig(size=size, validation_fraction=0)
            refuse_if_fatal(survey(discover(self.data), config, folder).problems)
        return folder

    def cmi(self, *arguments: object) -> Row:
        command = [
            sys.executable,
            "-m",
            "pipelines.cli",
            *arguments,
            "--store",
            self.folder / "store",
            "--json",
        ]
        return json.loads(subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout)


def files(root: Path, number: int) -> list[Path]:
    return [root / role / f"{number:05d}.{suffix}" for role, suffix in ROLES.items()]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def side_by_side(images: int, ours: Callable[[], object], baseline: Callable[[], object], rounds: int) -> Row:
    """Images a second, each the median of rounds that take turns."""
    times = [(seconds(ours), seconds(baseline)) for _ in range(rounds)]
    medians = map(statistics.median, zip(*times, strict=True))
    return {side: images / median for side, median in zip(("ours", "baseline"), medians, strict=True)}


def in_a_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """So that neither side inherits the other's threads, allocator settings or peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def require_agreement(what: str, difference: float, tolerance: float) -> None:
    if not difference <= tolerance:
        raise SystemExit(f"Ours and the baseline disagree on {what}: {difference:.3g} is over {tolerance:g}.")
