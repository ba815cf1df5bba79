"""Turns a request for workers into one that the nodes can meet, or refuses it.

Ray would wait for ever for workers that cannot be placed.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from cmi.errors import UserError

# Enough for a GPU worker's loaders.
CPUS_PER_GPU = 8
IMAGES_PER_WORKER = 1000
# With fewer images in a pass, a GPU waits for kernel launches, and sharing the batch slows the step.
IMAGES_PER_GPU = 16


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int

    @classmethod
    def of(cls, resources: Mapping[str, float]) -> Self:
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


@dataclass(frozen=True)
class Request:
    workers: int | None = None
    gpus: int | None = None


@dataclass(frozen=True)
class Placement:
    workers: int
    cpus: float
    """For each worker. Below one where there are more workers than cores."""
    gpus: float
    """For each worker. Below one where trials share a GPU."""

    def __str__(self) -> str:
        return f"{self.workers} × ({self.cpus:g} CPU, {self.gpus:g} GPU)"

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})


def seats(placement: Placement, nodes: Iterable[Node]) -> int:
    """How many workers of this size the nodes hold."""
    return sum(
        int(
            min(
                node.cpus // placement.cpus,
                node.gpus * int(1 / placement.gpus) if placement.gpus else math.inf,
            )
        )
        for node in nodes
    )


def usable_gpus(request: Request, nodes: Sequence[Node]) -> int:
    """Every GPU, unless the request says otherwise."""
    found = sum(node.gpus for node in nodes)
    gpus = found if request.gpus is None else request.gpus
    if gpus > found:
        raise UserError(f"GPUs asked for: {gpus}. GPUs there are or can be: {found}. Lower --gpus.")
    if gpus and (request.workers or 0) > gpus:
        raise UserError(f"{request.workers} workers need a GPU each, and there are {gpus}. Lower --workers.")
    return gpus


def place(request: Request, nodes: Sequence[Node], images_per_pass: int | None = None) -> Placement:
    """One job: a worker for each GPU, or one worker on all cores where there is none."""
    gpus = usable_gpus(request, nodes)
    workers = request.workers or min(gpus, images_per_pass or gpus) or 1
    _require_images(workers, images_per_pass)
    return Placement(workers, _cpus_each(workers, nodes, min(gpus, 1)), min(gpus, 1))


def place_training(request: Request, nodes: Sequence[Node], images_per_pass: int) -> Placement:
    """Unless workers or GPUs are asked for, a GPU is filled before another is taken."""
    is_explicit = request.workers or request.gpus
    return place(
        request, nodes, images_per_pass if is_explicit else max(1, images_per_pass // IMAGES_PER_GPU)
    )


def place_inference(request: Request, nodes: Sequence[Node], images: int) -> Placement:
    """Unless workers are asked for, no more than have enough images to repay their start."""
    return place(request, nodes, None if request.workers else math.ceil(images / IMAGES_PER_WORKER))


def place_trials(
    request: Request, nodes: Sequence[Node], images_per_pass: int, trials: float, per_gpu: int
) -> tuple[Placement, int]:
    """The placement of each trial, and how many run at once."""
    gpus, workers = usable_gpus(request, nodes), request.workers or 1
    _require_images(workers, images_per_pass)
    if gpus and workers > 1 and per_gpu > 1:
        raise UserError("NCCL needs a whole GPU for each worker. Use --workers 1 or tune.trials_per_gpu=1.")
    room = gpus * per_gpu or sum(node.cpus for node in nodes)
    at_once = int(max(1, min(trials, room // workers)))
    # Ray counts in ten-thousandths, and rounding up would leave the last trial without a seat.
    share = math.floor(10_000 / per_gpu) / 10_000 if gpus else 0
    return Placement(workers, _cpus_each(workers * at_once, nodes, share), share), at_once


def _require_images(workers: int, images_per_pass: int | None) -> None:
    if images_per_pass and workers > images_per_pass:
        raise UserError(
            f"{workers} workers cannot share a pass of {images_per_pass} images. "
            "Raise train.batch_size, lower train.accumulation or use fewer workers."
        )


def _cpus_each(workers: int, nodes: Sequence[Node], gpus_each: float) -> float:
    """The most that lets all the workers fit."""
    whole = range(CPUS_PER_GPU if gpus_each else max(node.cpus for node in nodes), 0, -1)
    for cpus in (*whole, *(0.5**halvings for halvings in range(1, 5))):
        if seats(Placement(workers, cpus, gpus_each), nodes) >= workers:
            return cpus
    raise UserError(f"There are too few cores for {workers} workers. Lower --workers.")
