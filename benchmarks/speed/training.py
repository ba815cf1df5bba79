"""A training step on batches that are on the device, against plain PyTorch.

The baseline has our precision and our cores, fused Adam, channels-last and cuDNN's autotuning.
"""

import resource
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.speed.bench import Bench, Row, in_a_new_process, require_agreement, seconds
from benchmarks.speed.plain import awake, make_plain
from cmi.config import Config
from cmi.data.batches import Pass, Steps
from cmi.data.order import Order
from cmi.machine import usable_cores
from cmi.recipes import load_config
from cmi.training.acceleration import accelerate_step
from cmi.training.saliency import SaliencyTask
from cmi.training.step import Stepper
from cmi.training.team import Team
from cmi.training.tuning import DTYPES, choose_tuning, fastest_precision, prepare_process

UNET = str(Path(__file__).parents[1] / "unet.yaml")
UNET_LIKE_BEST = ("data.size=352", "train.batch_size=16")
# The paper's schedule on COME15K, which decides whether compiling repays.
IMAGES = 100 * 8025


def train_paper(bench: Bench) -> Row:
    ours, baseline = (measure_in_process(bench, side, "paper") for side in (measure_ours, measure_plain))
    require_agreement("the first loss", abs(ours["loss"] / baseline["loss"] - 1), 0.02)
    return _compare(ours, baseline)


def train_best(bench: Bench) -> Row:
    """The networks differ, so the check is only that both learn. benchmarks/accuracy.py has their scores."""
    sides = (
        measure_in_process(bench, measure_ours, "best"),
        measure_in_process(bench, measure_plain, UNET, UNET_LIKE_BEST),
    )
    for side in sides:
        require_agreement("whether the loss falls", side["last_loss"] - side["loss"], 0)
    return _compare(*sides)


def _compare(ours: Row, baseline: Row) -> Row:
    return {
        "ours": ours["rate"],
        "baseline": baseline["rate"],
        "note": f"{ours['bytes'] / 1e9:.1f} GB against {baseline['bytes'] / 1e9:.1f} GB",
    }


def measure_in_process(
    bench: Bench, measure_side: Callable[..., Row], recipe: str, settings: Sequence[str] = ()
) -> Row:
    shards = bench.shards(load_config(recipe, settings).data.size)
    return in_a_new_process(measure_side, recipe, settings, shards, bench.device)


def create_task(recipe: str, config: Config, shards: Path) -> SaliencyTask:
    if recipe != UNET:
        return SaliencyTask(config, shards)
    from benchmarks.unet import UNetTask

    return UNetTask(config, shards)


def read_first_batch(task: SaliencyTask, team: Team, device: torch.device) -> Pass:
    order = Order(len(task.training), task.config.train.batch_size, 0)
    return Steps(task.training, order, 1, task.draws, team.rank, team.size)[0][0].to(device)


def create_step(
    task: SaliencyTask, team: Team, device: torch.device, compile_cache: Path | None = None
) -> tuple[Stepper, Callable[[], Tensor]]:
    torch.manual_seed(0)
    tuning = choose_tuning(task.config, device, team.size, IMAGES // task.config.train.batch_size)
    stepper, batch = Stepper(task, tuning, team, device), read_first_batch(task, team, device)
    awake(stepper.model)
    accelerate_step(stepper, [batch], compile_cache)
    return stepper, lambda: stepper.step([batch], 5e-5)["total"]


def measure_steps(step: Callable[[], Tensor], image_count: int, device: torch.device, rounds: int = 3) -> Row:
    """Steps on one batch. On a GPU they are timed ten at a time, as the host runs ahead."""
    count, losses = 10 if device.type == "cuda" else 1, [step().item()]
    step().item()  # Memory is still growing, and a GPU still choosing its kernels.

    def run_steps() -> None:
        losses.append([step() for _ in range(count)][-1].item())

    median = statistics.median(seconds(run_steps) for _ in range(rounds))
    on_cpu = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else on_cpu
    return {"rate": count * image_count / median, "bytes": peak, "loss": losses[0], "last_loss": losses[-1]}


def measure_ours(
    recipe: str, settings: Sequence[str], shards: Path, device_name: str, rounds: int = 3
) -> Row:
    config, device, started = load_config(recipe, settings), torch.device(device_name), time.perf_counter()
    prepare_process(device, usable_cores())
    stepper, step = create_step(
        create_task(recipe, config, shards), Team(), device, shards.parent / "kernels"
    )
    setup = asdict(stepper.tuning) | {"startup_seconds": time.perf_counter() - started}
    return measure_steps(step, config.train.batch_size, device, rounds) | setup


def measure_plain(recipe: str, settings: Sequence[str], shards: Path, device_name: str) -> Row:
    config, device = load_config(recipe, settings), torch.device(device_name)
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    task = create_task(recipe, config, shards)
    task.move_to(device)
    model = awake(make_plain(task.build_model())).to(device, memory_format=torch.channels_last)
    batch, progress = read_first_batch(task, Team(), device), torch.zeros((), device=device)
    optimiser = torch.optim.Adam(model.parameters(), 5e-5, fused=True)
    dtype = DTYPES[fastest_precision(device)]

    def step() -> Tensor:
        loss = task.compute_loss(model, batch, progress, Team(), dtype)["total"]
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return measure_steps(step, config.train.batch_size, device)
