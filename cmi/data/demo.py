"""The generated data that suits a task."""

import tempfile
from pathlib import Path

import numpy as np

from cmi.config import Config, Task
from cmi.data.discover import discover
from cmi.data.images import encode_png
from cmi.data.scenes import draw_scene, write_scenes
from cmi.data.stereo_scenes import draw_nir_scene, draw_stereo_scene, write_nir_scenes, write_stereo_scenes

SETS = {"train": 480, "test/scenes": 64}


def write_demo(folder: Path, task: Task) -> None:
    if task == "scribble" or task == "polygon":
        from cmi.labels.output import Output
        from cmi.labels.weaken import weaken

        with tempfile.TemporaryDirectory() as full:
            write_demo(Path(full), "full")
            weaken(discover(Path(full)), task, 0, Output(folder))
        return
    write = {"full": write_scenes, "stereo": write_stereo_scenes, "rgb_nir": write_nir_scenes}[task]
    for seed, (name, count) in enumerate(SETS.items()):
        write(folder / name, count, seed)


def sample_files(config: Config, seed: int) -> dict[str, bytes]:
    """The contents of a file for each of a model's inputs, for trying it out."""
    draw = {"stereo": draw_stereo_scene, "rgb_nir": draw_nir_scene}.get(config.task, draw_scene)
    images = draw(np.random.default_rng(seed), (120, 160))
    return {role: encode_png(pixels) for role, pixels in zip(config.inputs, images, strict=False)}
