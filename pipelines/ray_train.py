"""Runs the training loop on Ray Train's workers and relays its events to the caller."""

import logging
import os
import socket
import tempfile
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import ray
from ray.train import ControllerError, RunConfig, ScalingConfig, WorkerGroupError
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2.api.config import FailureConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cmi.config import Config
from cmi.errors import Paused, UserError
from cmi.remote import AnyPath
from cmi.training.events import Event, Report
from pipelines import pausing
from pipelines.failures import HOST_MEMORY_MESSAGE, Crashed, classify_exception, count_oom_kills, select_cause
from pipelines.hardware import Placement
from pipelines.logs import LOGS, CallbackHandler, LogFile, attach_handler
from pipelines.process_group import ProcessGroupConfig
from pipelines.search.ledger import Asha

# Crashes in a row, with no progress between them, after which a training ends.
MOST_CRASHES = 3
# Ray Train would try for ever, and cannot tell a bug from a lost node by the progress in between.
_NO_RETRIES = FailureConfig(max_failures=0, max_preemption_failures=0, controller_failure_limit=0)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """Continues the training in `folder` to its end, or raises Paused or Crashed."""

    config: Config
    shards: AnyPath
    folder: AnyPath
    placement: Placement
    threads: int
    compile_cache: AnyPath | None = None
    referee: Asha | None = None

    def run_here(self, report: Report, warn: Callable[[str], object]) -> None:
        """As one worker, in a process that holds the placement's resources. `warn` gets logged warnings."""
        from cmi.training.team import Team

        log = LogFile(self.folder / LOGS, f"worker-{Team.current().rank}")
        forwarder = CallbackHandler(lambda level, message: warn(message), logging.WARNING)

        def log_and_report(event: Event) -> None:
            logger.debug("%s", event)
            report(event)

        with attach_handler(log), attach_handler(forwarder):
            logger.debug("Process %d on %s: %s.", os.getpid(), socket.gethostname(), self.placement)
            try:
                self._train(log_and_report)
            except Exception as error:
                logger.debug("The worker stopped.", exc_info=True)
                raise classify_exception(error) from None

    def _train(self, report: Report) -> None:
        import torch
        from ray.train.torch import get_device

        from cmi.training.folder import train_in_folder
        from cmi.training.team import Team
        from cmi.training.tuning import prepare_process

        device = get_device() if self.placement.workers > 1 else torch.device(self.placement.device)
        prepare_process(device, self.threads)
        # On a CPU, loader processes would only take cores from the step.
        loaders = max(1, self.threads - 1) if self.placement.gpus else 0
        team = Team.current()
        nodes = team.gather([ray.get_runtime_context().get_node_id()])
        with pausing.watching(nodes if team.rank == 0 else ()) as is_interrupted:
            train_in_folder(
                self.config,
                self.shards,
                self.folder,
                device,
                report,
                loaders,
                self.referee,
                lambda: is_interrupted() or bool(self.referee and self.referee.is_out_of_time),
                self.compile_cache,
            )

    def run_on_ray(self, report: Report, warn: Callable[[str], object]) -> None:
        """Ray must be running."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        mailbox: Any = ray.remote(_Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
        placement = self.placement
        outcome: Future[object] = Future()
        oom_kill_count = count_oom_kills()

        def work() -> None:
            def post(message: Event | str) -> None:
                ray.get(mailbox.post.remote(message))

            self.run_here(post, post)

        def fit() -> None:
            try:
                # Only Ray Train's own notes go here. Checkpoints go straight to the store.
                with tempfile.TemporaryDirectory(prefix="cmi-train-") as scratch:
                    trainer = DataParallelTrainer(
                        work,
                        backend_config=ProcessGroupConfig(on_gpus=placement.gpus > 0),
                        scaling_config=ScalingConfig(
                            num_workers=placement.workers,
                            use_gpu=placement.gpus > 0,
                            resources_per_worker=placement.resources,
                        ),
                        run_config=RunConfig(
                            name=f"cmi-{uuid.uuid4().hex[:8]}",
                            storage_path=scratch,
                            failure_config=_NO_RETRIES,
                        ),
                    )
                    outcome.set_result(trainer.fit())
            except BaseException as error:
                outcome.set_exception(error)

        # A daemon, so that a second Ctrl-C does not have to wait for the training.
        threading.Thread(target=fit, daemon=True).start()
        started = ended = False
        while not ended:
            ended = bool(wait([outcome], timeout=0.3).done)
            for event in ray.get(mailbox.collect.remote()):
                if isinstance(event, str):
                    warn(event)
                else:
                    started = True
                    report(event)
            if not started and pausing.pause_was_asked():
                raise Paused  # There is nothing to save yet, and the workers may be long in coming.
        try:
            outcome.result()
        except WorkerGroupError as error:
            cause = select_cause(list(error.worker_failures.values()))
            if isinstance(cause, Crashed) and count_oom_kills() > oom_kill_count:
                raise UserError(HOST_MEMORY_MESSAGE) from None
            raise cause from None
        except (ControllerError, ray.exceptions.RayError) as error:
            if isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError):
                raise Paused("The cluster has had no room for the workers yet.") from None
            raise Crashed(str(error)) from None


class _Mailbox:
    def __init__(self) -> None:
        self.events: list[Event | str] = []

    def post(self, event: Event | str) -> None:
        self.events.append(event)

    def collect(self) -> list[Event | str]:
        events, self.events = self.events, []
        return events
