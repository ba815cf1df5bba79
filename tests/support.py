import io
import json
import os
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from subprocess import PIPE
from typing import get_args
from unittest.mock import patch

import cv2
import numpy as np
import torch
from PIL import Image
from typer.testing import CliRunner

from cmi.config.training import LossConfig
from cmi.data.scenes import draw_scene
from cmi.files import file_sizes
from cmi.recipes import load_config
from cmi.training import files
from cmi.training.folder import train_in_folder
from cmi.training.tasks import first_checkpoint
from pipelines.cli import app

CMI = str(Path(sys.executable).with_name("cmi"))
MI_FORMS = get_args(LossConfig.model_fields["mi_form"].annotation)
TINY = [
    "model.backbone=test_resnet",
    "model.channels=8",
    "model.aspp_growth=8",
    "data.size=32",
    "data.validation_fraction=0.25",
    "train.batch_size=5",
    "train.epochs=2",
    "train.log_every=2",
    "train.precision=fp32",
]


def tiny_config(*settings):
    return load_config("demo", [*TINY, *settings])


def tiny_options(*settings):
    return ["--recipe", "demo", *(word for setting in (*TINY, *settings) for word in ("--set", setting))]


def task_settings(task):
    """What the tiny recipe needs to learn a task."""
    own = {"stereo": ["data.size=64"], "rgb_nir": ["data.size=96", "rgb_nir.channels=4"]}.get(task, [])
    return [f"task={task}", *own] if task else []


def task_config(task, *settings):
    return tiny_config(*task_settings(task), *settings)


def task_options(task, *settings):
    return tiny_options(*task_settings(task), *settings)


def two_views(seed, far, near):
    """Left and right views of a square before a wall, and the left one's disparity."""
    noise = np.random.default_rng(seed).integers(256, size=(2, 50, 100, 3), dtype=np.uint8)
    wall, square = (cv2.resize(one, (300, 150), interpolation=cv2.INTER_CUBIC) for one in noise)
    left, right, truth = (
        wall[:, 50:250].copy(),
        wall[:, 50 + far : 250 + far].copy(),
        np.full((150, 200), far),
    )
    left[40:110, 70:140] = right[40:110, 70 - near : 140 - near] = square[:70, :70]
    truth[40:110, 70:140] = near
    return left, right, truth


def trained_model(config, shards, folder):
    first_checkpoint(config).save(folder / files.CHECKPOINT)
    train_in_folder(config, shards, folder, torch.device("cpu"))
    return folder / files.MODEL


def saved_step(store):
    """That of the checkpoint of a store's only training."""
    for name in file_sizes(store / "train"):
        if name.endswith(files.CHECKPOINT):
            data = (store / "train" / name).read_bytes()  # In one request, as it may be replaced any time.
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            return json.loads(header["__metadata__"]["progress"])["step"]
    return 0


def scene(seed=0, shape=(48, 64)):
    return draw_scene(np.random.default_rng(seed), shape)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer, kind, **options)
    return buffer.getvalue()


def write_sample(root, paths, seed):
    """A scene's photo, 8-bit depth and mask at three paths, in the formats that their names say."""
    rgb, depth, mask = scene(seed)
    for path, pixels in zip(paths, (rgb, (depth // 24).astype(np.uint8), mask), strict=True):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / path)


def create_files(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def create_set(root, sample_count):
    """Empty files named 0, 1 and so on in RGB, depth and GT."""
    for index in range(sample_count):
        create_files(root, f"RGB/{index}.jpg", f"depth/{index}.png", f"GT/{index}.png")


def count_samples(layout):
    assert list_fatal_problems(layout) == []
    return {(found.name, found.split): len(found.samples) for found in layout.sets}


def list_fatal_problems(layout):
    return sorted(problem.path for problem in layout.problems if problem.fatal)


def start(*arguments, prefix=(), cwd=None, stderr=PIPE, **variables):
    """Start a command as a user would. MLflow keeps its telemetry off when it sees pytest or CI."""
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("CI", "PYTEST_CURRENT_TEST")
    }
    command = list(map(str, [*prefix, CMI, *arguments]))
    options = {"cwd": cwd, "env": inherited | variables, "start_new_session": True}
    return subprocess.Popen(command, stdout=PIPE, stderr=stderr, text=True, **options)


def finish(process):
    try:
        output = process.communicate(timeout=400)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def cmi(*arguments, **options):
    return finish(start(*arguments, **options))


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise AssertionError(finish(process).stderr)
        time.sleep(0.05)


def cmi_json(*arguments, **options):
    done = cmi(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def here(*arguments, cwd=".", status=0):
    """A command's JSON, from this process. That spares its imports. It must start no Ray."""
    with chdir(cwd), patch.dict(os.environ):
        done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return json.loads(done.stdout)


def refusal(*arguments, **options):
    """The message of a command that must fail without a traceback."""
    done = cmi(*arguments, "--json", **options)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    message = json.loads(done.stdout)["error"]
    assert message in done.stderr
    return message
