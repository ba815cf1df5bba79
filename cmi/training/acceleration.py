"""Compiles a training step and captures it in a CUDA graph, and falls back where either fails."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from cmi.data.batches import Pass
from cmi.remote import AnyPath
from cmi.training.compile_cache import use_compile_cache
from cmi.training.step import LossTerms, Stepper

logger = logging.getLogger(__name__)

# DDP rebuilds its buckets and times its first ten steps, and neither can be captured.
WARMUP_STEPS, DDP_WARMUP_STEPS = 2, 11
# Largest relative differences between a replay and an eager step. Atomic additions change a gradient's
# last bits, and Adam turns that into a whole step for a weight whose gradient is near zero.
TOLERANCES = {"loss": 0.01, "statistics": 0.01, "optimiser": 0.1, "weights": 0.3, "average": 0.3}


class GraphMismatchError(RuntimeError):
    """A replay does not compute what an eager step does."""


def accelerate_step(stepper: Stepper, passes: Sequence[Pass], compile_cache: AnyPath | None = None) -> None:
    """Turn on what `stepper.tuning` asks for, and clear there what fails. The training state is unchanged."""
    if stepper.tuning.compile:
        with _fall_back(stepper, "compile"), use_compile_cache(compile_cache, stepper):
            # A process that runs many trials would reach Dynamo's limit of recompilations.
            torch.compiler.reset()
            stepper.compute_loss = torch.compile(stepper.task_loss, dynamic=False)
            with preserve_state(stepper):
                stepper.step(passes, 0)
        if not stepper.tuning.compile:
            stepper.compute_loss = stepper.task_loss
    if stepper.tuning.cuda_graph:
        with _fall_back(stepper, "cuda_graph"):
            with preserve_state(stepper):
                for _ in range(DDP_WARMUP_STEPS if torch.distributed.is_initialized() else WARMUP_STEPS):
                    stepper.step(passes, 0)
            stepper.replay = CapturedStep(stepper, passes)
            check_replay(stepper, passes)
        if not stepper.tuning.cuda_graph:
            stepper.replay = None


@contextmanager
def _fall_back(stepper: Stepper, setting: str) -> Iterator[None]:
    """All workers fall back if one does, since they must issue the same collectives."""
    failures = []
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        # A bug in the step itself raises again, with its traceback, in the first eager step.
        logger.debug("train.%s failed", setting, exc_info=True)
        failures.append(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
        stepper.optimiser.zero_grad()
    if failures := stepper.team.gather(failures):
        stepper.tuning = replace(stepper.tuning, **{setting: False})  # type: ignore[arg-type]
        if stepper.team.rank == 0:
            logger.warning("Training continues with train.%s=false, after %s", setting, failures[0])


class CapturedStep:
    """`Stepper.run_kernels` as one CUDA graph. Every batch has the same shape, so one graph serves a run."""

    def __init__(self, stepper: Stepper, passes: Sequence[Pass]) -> None:
        self.passes = [batch.map(torch.clone) for batch in passes]
        self.graph = torch.cuda.CUDAGraph()
        # Loader threads pin memory meanwhile, and the default mode would take that for an error.
        with (
            _survive_failed_capture(stepper.device),
            torch.cuda.graph(self.graph, stream=stepper.stream, capture_error_mode="thread_local"),
            _forbid_synchronisation(),
        ):
            terms = stepper.run_kernels(self.passes)
            self.names, self.values = list(terms), torch.stack(list(terms.values()))

    def __call__(self, passes: Sequence[Pass]) -> LossTerms:
        for static, batch in zip(self.passes, passes, strict=True):
            for target, source in zip(static.tensors, batch.tensors, strict=True):
                target.copy_(source)
        self.graph.replay()
        # A copy, since the next replay overwrites the graph's output.
        return dict(zip(self.names, self.values.clone(), strict=True))


@contextmanager
def _forbid_synchronisation() -> Iterator[None]:
    """torch then raises before CUDA invalidates the capture, and the error names the cause."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


@contextmanager
def _survive_failed_capture(device: torch.device) -> Iterator[None]:
    """An invalidated capture leaves its stream current, and the random generator in capture mode."""
    stream = torch.cuda.current_stream(device)
    generator = torch.cuda.default_generators[stream.device_index]
    state = generator.clone_state()
    try:
        yield
    except Exception:
        torch.cuda.set_stream(stream)
        generator.graphsafe_set_state(state)
        raise


def check_replay(stepper: Stepper, passes: Sequence[Pass]) -> dict[str, float]:
    """Compare a replay with an eager step from the same state, and return the relative differences.

    The batch, the learning rate and the progress differ from those at capture, to expose a frozen value.
    """
    other = [batch.map(lambda tensor: tensor.flip(0))._replace(draws=-batch.draws) for batch in passes]
    replay, changes = stepper.replay, []
    buffer_names = {name for name, _ in stepper.model.named_buffers()}
    for stepper.replay in (None, replay):
        with preserve_state(stepper) as before:
            terms = stepper.step(other, stepper.task.config.train.lr, index=1, step_count=4)
            change = {"loss": [torch.stack(list(terms.values()))]}
            for group, tensors in stepper.get_state().items():
                for name, tensor in tensors.items():
                    # Apart, or running statistics and step counters would outweigh the rest.
                    kind = "statistics" if name in buffer_names or not tensor.ndim else group
                    change.setdefault(kind, []).append((tensor - before[group][name]).flatten())
            changes.append({kind: torch.cat(parts) for kind, parts in change.items()})
    expected, actual = changes
    differences = {
        group: float((actual[group] - values).norm() / values.norm().clamp(min=1e-20))
        for group, values in expected.items()
    }
    for group, difference in differences.items():
        if not difference <= TOLERANCES[group]:
            raise GraphMismatchError(f"a replay and an eager step differ by {difference:.1%} in the {group}")
    return differences


@contextmanager
def preserve_state(stepper: Stepper) -> Iterator[dict[str, dict[str, Tensor]]]:
    """Undo the block's steps in place, since a graph holds the tensors' addresses. Yields the saved state."""
    scaler = stepper.scaler.state_dict()
    saved = {
        group: {name: tensor.clone() for name, tensor in tensors.items()}
        for group, tensors in stepper.get_state().items()
    }
    try:
        yield saved
    finally:
        stepper.scaler.load_state_dict(scaler)
        for group, tensors in stepper.get_state().items():
            for name, tensor in tensors.items():
                # Adam creates its state in the first step, as zeros.
                tensor.copy_(saved[group][name] if name in saved[group] else torch.zeros_like(tensor))
