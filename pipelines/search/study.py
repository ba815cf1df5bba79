"""What a search and an ablation share: a folder with a ledger, and a parent run in MLflow."""

import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from cmi.config import Config
from cmi.files import read_json, write_json
from cmi.remote import AnyPath
from pipelines.hardware import place_trials
from pipelines.provenance import code_version
from pipelines.search.ledger import LEDGER, Entries, Ledger, Trial
from pipelines.sharing import shared_model
from pipelines.stages.train import InitialModel
from pipelines.store import CacheKey
from pipelines.tracking import Run
from pipelines.workspace import Workspace

logger = logging.getLogger(__name__)


@dataclass
class Study:
    folder: AnyPath
    ledger: Ledger
    config: Config
    workspace: Workspace
    kind: str
    experiment: str
    run: Run

    def complete(
        self,
        supply: Callable[[Entries], Trial | None],
        shards: Mapping[int, AnyPath],
        expected: int | None,
        rungs: Sequence[float] = (),
        seconds: float = math.inf,
        start: InitialModel | None = None,
    ) -> list[Trial]:
        """Run trials until the supply has no more, and return all there have been."""
        cluster, request, tracker = self.workspace.cluster, self.workspace.request, self.workspace.tracker
        with self.ledger.edit() as entries:
            for trial in entries.trials:
                # Unlike a divergence, a crash or a full disk need not happen again.
                has_time = entries.seconds < seconds or trial.purpose != "proposal"
                if trial.state == "failed" or (trial.state == "paused" and has_time):
                    trial.state, trial.error = "running", None
        cached = not any(trial.state == "running" for trial in entries.trials) and not supply(entries)
        self.workspace.mark(self.kind, cached)
        if not cached:
            from pipelines.search.trials import Runner, run_trials

            config = self.config
            placement, at_once = place_trials(
                request,
                cluster.nodes,
                config.train.images_per_pass,
                expected or math.inf,
                config.tune.trials_per_gpu,
            )
            if start:
                shared = self.workspace.enter_context(shared_model(start.directory, tracker.store, cluster))
                start = replace(start, directory=shared)
            runner = Runner(
                self.ledger,
                config,
                shards,
                tracker,
                self.experiment,
                self.run.id,
                placement,
                rungs,
                seconds,
                start,
            )
            try:
                with self.run.active():
                    cluster.await_nodes(placement)
                    with self._clock():
                        run_trials(runner, supply, at_once, expected)
            except BaseException:
                cluster.stop()  # Or its trials would go on, and log to runs that are closed.
                raise
            finally:
                states = {trial.number: trial.state for trial in self.ledger.read().trials}
                tracker.close_children(self.experiment, self.run.id, states)
        return self.ledger.read().trials

    @contextmanager
    def _clock(self) -> Iterator[None]:
        """Keep the ledger's time current, so that a kill forgets a second at most, and show its warnings."""
        stop = threading.Event()
        shown = {message for trial in self.ledger.read().trials for message in trial.warnings}

        def show_warnings(entries: Entries) -> None:
            for message in sorted({one for trial in entries.trials for one in trial.warnings} - shown):
                shown.add(message)
                logger.warning(message)

        def count() -> None:
            last = time.monotonic()
            while not stop.wait(1):
                with suppress(ConnectionError):
                    with self.ledger.edit() as entries:
                        now = time.monotonic()
                        entries.seconds += now - last
                    last = now
                    show_warnings(entries)

        thread = threading.Thread(target=count)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        show_warnings(self.ledger.read())


@contextmanager
def open_study(
    kind: str, key: CacheKey, config: Config, workspace: Workspace, experiment: str
) -> Iterator[Study]:
    """The same inputs and code continue the same study."""
    tracker = workspace.tracker

    def count_steps(directory: AnyPath) -> int:
        return sum(trial.steps for trial in Ledger(directory / LEDGER).read().trials)

    with tracker.store.open_directory(kind, replace(key, get_progress=count_steps)) as folder:
        identity = folder / "study.json"
        if not identity.exists():
            write_json(identity, {"id": uuid.uuid4().hex, "inputs": key.inputs})
        tags = {"mlflow.runName": kind, "cmi.data_digest": key.inputs["data"], **code_version()}
        run = tracker.run(experiment, read_json(identity)["id"], config, tags)
        yield Study(folder, Ledger(folder / LEDGER), config, workspace, kind, experiment, run)
