"""Keeps torch.compile's kernels in the store, for other runs and other nodes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cmi.files import digest, whole_file
from cmi.remote import AnyPath
from cmi.training.step import Stepper

FORMAT = 1


@contextmanager
def use_compile_cache(directory: AnyPath | None, stepper: Stepper) -> Iterator[None]:
    """Load the kernels of an earlier training with this step, and store those that the block compiles.

    torch looks each kernel up by its traced code, so an outdated file costs time and no correctness.
    """
    if directory is None:
        yield
        return
    path = directory / f"{compute_cache_key(stepper)}.bin"
    stored = path.read_bytes() if path.exists() else b""
    if stored:
        torch.compiler.load_cache_artifacts(stored)
    yield
    artifacts = torch.compiler.save_cache_artifacts()
    if artifacts and len(artifacts[0]) != len(stored) and stepper.team.rank == 0:
        with whole_file(path) as partial:
            partial.write_bytes(artifacts[0])


def compute_cache_key(stepper: Stepper) -> str:
    """The seed, λ, the learning rates and the schedule are no part of the compiled code."""
    config, device = stepper.task.config, stepper.device
    settings = config.model_dump(
        mode="json",
        exclude={**dict.fromkeys(("seed", "data", "train", "tune", "promote"), True), "loss": {"mi_weight"}},
    )
    shapes = config.shape, config.train.batch_size, config.train.accumulation, stepper.team.size
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    modes = stepper.tuning.precision, stepper.tuning.batch_norm
    return digest([FORMAT, torch.__version__, hardware, settings, shapes, modes])[:20]
