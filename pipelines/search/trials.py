"""Runs a ledger's trials on Ray Tune, each as a training with a child run in MLflow."""

import math
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from mlflow.exceptions import MlflowException
from ray import tune
from ray.tune.search import Searcher

from cmi.config import Config
from cmi.errors import Diverged, Paused
from cmi.machine import release_memory
from cmi.metrics.objective import objective
from cmi.recipes import with_settings
from cmi.remote import AnyPath
from cmi.training.events import Event, Report, Started
from pipelines import display
from pipelines.failures import Crashed, classify_exception
from pipelines.hardware import Placement
from pipelines.pausing import pause_was_asked, saving_on_signals
from pipelines.ray_train import MOST_CRASHES, Job
from pipelines.search.ledger import Asha, Entries, Ledger, Trial, describe
from pipelines.stages.train import InitialModel, Stopped, train
from pipelines.tracking import PARENT_TAG, TRIAL_TAG, Tracker

_CRASH_MESSAGE = (
    "Its process kept crashing. If the host lacks memory, raise train.accumulation or lower data.size."
)

Supply = Callable[[Entries], Trial | None]
"""The next trial to add, if there is one."""


@dataclass(frozen=True)
class Runner:
    """All that a trial needs, in whichever process Tune gives it."""

    ledger: Ledger
    base: Config
    shards: Mapping[int, AnyPath]
    """By input size."""
    tracker: Tracker
    experiment: str
    parent_run: str
    placement: Placement
    rungs: Sequence[float] = ()
    seconds: float = math.inf
    start: InitialModel | None = None

    def run(self, number: int, asked_at: float) -> None:
        if pause_was_asked():
            return
        trial = self.ledger.read().trials[number]
        referee = Asha(self.ledger, number, self.rungs, self.base.tune.reduction, self.seconds)

        def warn(message: str) -> None:
            with self.ledger.edit() as entries:
                entries.trials[number].warnings.append(display.printable(message))

        def launch(folder: AnyPath, report: Report) -> None:
            def on_event(event: Event) -> None:
                if isinstance(event, Started):
                    self.ledger.update(number, startup_seconds=time.time() - asked_at)
                report(event)

            job = Job(
                config,
                shards,
                folder,
                self.placement,
                self.placement.threads,
                self.tracker.store.compile_cache,
                referee,
            )
            # Tune reuses its processes, so a lone worker starts without importing anything again.
            (job.run_here if self.placement.workers == 1 else job.run_on_ray)(on_event, warn)

        tags = {PARENT_TAG: self.parent_run, TRIAL_TAG: str(number), "mlflow.runName": describe(trial)}
        try:
            config = with_settings(self.base, trial.settings)
            shards = self.shards[config.data.size]
            trained = train(config, shards, self.experiment, self.tracker, launch, tags, self.start)
            score = trained.best.get(objective(trained.best, "val/"))
            self.ledger.update(number, state="finished", error=None, score=score, model=str(trained.model))
        except Stopped:
            pass  # The referee has recorded why.
        except (Paused, Crashed, ConnectionError) as error:
            self.ledger.update(number, error=display.printable(str(error)) or None)
            # The trial stays open. An error also makes Tune give up this process, whose node may be leaving.
            if not pause_was_asked() and self.ledger.read().trials[number].state != "paused":
                raise
        except Exception as error:
            cause = classify_exception(error)
            if isinstance(cause, Crashed) or isinstance(error, MlflowException):
                raise
            state = "diverged" if isinstance(error, Diverged) else "failed"
            self.ledger.update(number, state=state, error=display.printable(str(cause)))


def run_trials(runner: Runner, supply: Supply, at_once: int, expected: int | None) -> None:
    """First the trials that an earlier start left unfinished, then the supply's. Ray must be running."""
    placement = runner.placement
    # A trial with several workers only waits for them. If it held a core, two cores would deadlock.
    beside_the_driver = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    resources = placement.resources if placement.workers == 1 else beside_the_driver
    with (
        display.progress("trials", expected) as update,
        tempfile.TemporaryDirectory() as scratch,
        saving_on_signals() as stopping,
    ):
        # As a parameter, the runner and any password in its tracking URI stay out of Tune's files.
        trainable = tune.with_parameters(_trainable, runner=runner)
        tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([resources])),
            tune_config=tune.TuneConfig(
                search_alg=_LedgerSearcher(runner, supply, update, stopping),
                num_samples=-1,
                max_concurrent_trials=at_once,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0),
        ).fit()


def _trainable(ticket: dict[str, Any], runner: Runner) -> None:
    runner.run(**ticket)
    release_memory()


class _LedgerSearcher(Searcher):
    def __init__(
        self, runner: Runner, supply: Supply, update: Callable[..., None], stopping: threading.Event
    ) -> None:
        super().__init__(metric="done", mode="max")
        self.runner, self.supply, self.update, self.stopping = runner, supply, update, stopping
        self.crashes: Counter[tuple[int, int]] = Counter()
        self.waiting = [trial.number for trial in runner.ledger.read().trials if trial.state == "running"]
        self.active: dict[str, int] = {}

    def suggest(self, trial_id: str) -> Any:
        if self.stopping.is_set():
            return Searcher.FINISHED
        with self.runner.ledger.edit() as entries:
            if not self.waiting and (trial := self.supply(entries)):
                entries.trials.append(trial)
                self.waiting.append(trial.number)
        if not self.waiting:
            # What the running trials find may call for more.
            return None if self.active else Searcher.FINISHED
        self.active[trial_id] = number = self.waiting.pop(0)
        return {"number": number, "asked_at": time.time()}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        with self.runner.ledger.edit() as entries:
            trial = entries.trials[self.active.pop(trial_id)]
            if trial.state == "running":
                self.crashes[trial.number, trial.steps] += 1
                if self.stopping.is_set() or self.crashes[trial.number, trial.steps] < MOST_CRASHES:
                    display.note(f"{describe(trial)} was cut short, and will continue from its checkpoint.")
                    self.waiting.append(trial.number)
                    return
                trial.state, trial.error = "failed", trial.error or _CRASH_MESSAGE
        self.runner.tracker.close_children(
            self.runner.experiment, self.runner.parent_run, {trial.number: trial.state}
        )
        outcome = trial.error or (f"validation score {trial.score:.4f}" if trial.score is not None else "")
        display.note(f"{describe(trial)}: {trial.state}. {outcome}")
        ended = [other for other in entries.trials if other.state != "running" and other.purpose != "repeat"]
        self.update(completed=len(ended))

    def save(self, checkpoint_path: str) -> None:
        """Tune calls this regularly. All state is in the ledger."""

    def __getstate__(self) -> dict[str, Any]:
        return {}
