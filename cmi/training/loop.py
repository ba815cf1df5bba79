"""The training loop. Every worker runs it; the first one reports and saves."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace

import torch
from torch import Tensor

from cmi.data.batches import Pass, Steps
from cmi.data.order import Order
from cmi.errors import Diverged, Paused
from cmi.metrics.objective import objective
from cmi.remote import AnyPath
from cmi.training.acceleration import accelerate_step
from cmi.training.checkpoint import Checkpoint
from cmi.training.events import Event, Point, Referee, Report, Saved, Started
from cmi.training.feeding import load_batches
from cmi.training.optimiser import learning_rate, optimiser_state, restore_optimiser
from cmi.training.saver import Saver
from cmi.training.schedule import ValidationSchedule, count_steps
from cmi.training.step import Stepper
from cmi.training.task import Task
from cmi.training.team import Team
from cmi.training.tuning import choose_tuning, set_training_mode


class Training:
    """Continues the training in a checkpoint file, and keeps that file up to date."""

    def __init__(
        self,
        task: Task,
        checkpoint: AnyPath,
        device: torch.device,
        report: Report = lambda event: None,
        loaders: int = 0,
        referee: Referee | None = None,
        must_pause: Callable[[], bool] = lambda: False,
        compile_cache: AnyPath | None = None,
    ) -> None:
        """`must_pause` is asked after each step. It ends the first worker, with a checkpoint."""
        self.task, self.report, self.loaders, self.must_pause = task, report, loaders, must_pause
        self.config, self.referee, self.compile_cache = task.config.train, referee, compile_cache
        self.team = Team.current()
        self.order = Order(len(task.training), self.config.batch_size, task.config.seed)
        self.steps = count_steps(self.config, len(task.training))
        self.schedule = ValidationSchedule(self.config, len(task.training), self.steps)
        tuning = choose_tuning(task.config, device, self.team.size, self.steps)
        self.stepper = Stepper(task, tuning, self.team, device, self.config.averaging * self.steps)
        self.model, self.average = self.stepper.model, self.stepper.average

        saved = Checkpoint.load(checkpoint)
        self.progress, self.best_weights = saved.progress, saved.best_weights
        self.model.load_state_dict(saved.weights)
        restore_optimiser(self.stepper.optimiser, self.model, saved.optimiser)
        if saved.progress.scaler:
            self.stepper.scaler.load_state_dict(saved.progress.scaler)
        self.average.restore(saved.average)
        interval = 60 * self.config.checkpoint_minutes
        self.saver = Saver(checkpoint, saved.progress.step, interval, lambda step: self._tell(Saved(step)))

    def run(self) -> bool:
        """Train, leaving the best weights by validation in `best_weights`. False if the referee stops it."""
        with self.saver:
            return self._run()

    def _run(self) -> bool:
        batches = self._load_batches()
        first = list(itertools.islice(batches, 1))
        for passes in first:
            accelerate_step(self.stepper, passes, self.compile_cache)
        setup = {"workers": self.team.size, "device": self.stepper.device.type} | asdict(self.stepper.tuning)
        self._tell(Started(self.progress.step, self.steps, setup))
        shares = self.referee.rungs if self.referee else ()
        rungs = {math.ceil(share * self.steps): rung for rung, share in enumerate(shares)}
        window = _Window()
        for passes in itertools.chain(first, batches):
            window.data_arrived()
            step = self.progress.step
            rate = learning_rate(self.config, step, self.steps)
            window.add(self.stepper.step(passes, rate, step, self.steps))
            self.progress.step = done = step + 1

            validates = self.schedule.is_due(done)
            if validates or done in rungs or done % self.config.log_every == 0:
                metrics = window.metrics(self.config.batch_size)
                self._require_finite(math.isfinite(metrics["loss/total"]))
                metrics |= {"lr": rate, "epoch": done * self.order.batch_size / self.order.samples}
                metrics["checkpoint_share"] = self.saver.share
                if validates or done in rungs:
                    with self.average.in_the_model():
                        metrics |= self._validate()
                        if validates:
                            self._keep_if_best(metrics.get(objective(metrics, "val/")))
                self.progress.history.append((done, metrics))
                self._tell(Point(done, metrics))
                if not self._allowed(metrics.get(objective(metrics, "val/")), rungs.get(done)):
                    return False
                window = _Window()
            is_finished = done == self.steps or (validates and self._has_stalled())
            if self.team.rank == 0:
                self._save_if_due(validates, is_finished)
            if is_finished:
                break
            window.step_ended()
        return True

    def _load_batches(self) -> Iterator[Sequence[Pass]]:
        steps = Steps(
            self.task.training,
            self.order,
            self.config.accumulation,
            self.task.draws,
            self.team.rank,
            self.team.size,
        )
        remaining = range(self.progress.step, 0 if self._has_stalled() else self.steps)
        return load_batches(steps, remaining, self.stepper.device, self.loaders)

    def _validate(self) -> dict[str, float]:
        self.team.copy_from_first(self.model.buffers())
        self._require_finite(self._weights_are_finite())
        metrics = self.task.validate(self.model.eval(), self.team)
        set_training_mode(self.model, self.stepper.tuning)
        return metrics

    def _allowed(self, score: float | None, rung: int | None) -> bool:
        if self.referee is None or score is None:
            return True
        mine = self.team.rank > 0 or self.referee.allows(self.progress.step, self.steps, score, rung)
        return all(self.team.gather([mine]))

    def _has_stalled(self) -> bool:
        return self.schedule.has_stalled(self.progress.history, self.progress.best_step)

    def _keep_if_best(self, score: float | None) -> None:
        best = self.progress.best_score
        is_noise = len(self.task.validation) < self.config.min_validation_images
        if score is None or best is None or is_noise or score > best:
            self.progress.best_step, self.progress.best_score = self.progress.step, score
            self.best_weights = _copied(self.model.state_dict())

    def _save_if_due(self, validates: bool, is_finished: bool) -> None:
        pausing = not is_finished and self.must_pause()
        if is_finished or pausing or self.saver.is_due(validates):
            self.saver.save(self._snapshot)
        if pausing:
            raise Paused

    def _snapshot(self) -> Checkpoint:
        """A copy that later steps leave alone."""
        # The last update may have broken the weights before any loss showed it.
        self._require_finite(self._weights_are_finite())
        scaler, history = self.stepper.scaler.state_dict(), list(self.progress.history)
        return Checkpoint(
            _copied(self.model.state_dict()),
            self.best_weights,
            _copied(optimiser_state(self.stepper.optimiser, self.model)),
            _copied(self.average.weights),
            replace(self.progress, scaler=scaler, history=history),
        )

    def _weights_are_finite(self) -> bool:
        weights = [weight for weight in self.model.state_dict().values() if weight.is_floating_point()]
        return bool(torch.nn.utils.get_total_norm(weights).isfinite())

    def _require_finite(self, finite: bool) -> None:
        if not finite:
            self.saver.wait()
            raise Diverged(
                f"Training diverged: the loss or the weights are not finite by step {self.progress.step}. "
                f"Lower train.lr, or set train.precision=fp32. The last good checkpoint, of step "
                f"{self.saver.step}, is {self.saver.path}."
            )

    def _tell(self, event: Event) -> None:
        if self.team.rank == 0:
            self.report(event)


def _copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    layout = torch.contiguous_format
    return {name: tensor.to("cpu", copy=True, memory_format=layout) for name, tensor in tensors.items()}


class _Window:
    """Losses and timing of the steps since the last logged point."""

    def __init__(self) -> None:
        self.started = self.idle_since = time.perf_counter()
        self.waited = 0.0
        self.steps: list[dict[str, Tensor]] = []

    def data_arrived(self) -> None:
        self.waited += time.perf_counter() - self.idle_since

    def add(self, terms: dict[str, Tensor]) -> None:
        self.steps.append(terms)

    def step_ended(self) -> None:
        self.idle_since = time.perf_counter()

    def metrics(self, batch_size: int) -> dict[str, float]:
        means = torch.stack([torch.stack(list(terms.values())) for terms in self.steps]).mean(dim=0).tolist()
        seconds = time.perf_counter() - self.started
        return {f"loss/{name}": mean for name, mean in zip(self.steps[0], means, strict=True)} | {
            "images_per_second": len(self.steps) * batch_size / seconds,
            "data_wait_seconds": self.waited,
            "data_wait_share": self.waited / seconds,
        }
