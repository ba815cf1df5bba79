"""Ray, started only when a stage needs it: the user's cluster, or a private one on loopback."""

import logging
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from cmi.errors import UserError
from cmi.machine import usable_cores
from pipelines import display
from pipelines.capacity import declared_nodes
from pipelines.environment import cluster_address, in_job, travelling_variables
from pipelines.hardware import Node, Placement, seats
from pipelines.provenance import PACKAGES

Job = TypeVar("Job")
Result = TypeVar("Result")

WAIT_MINUTES = 30


def this_node() -> Node:
    import torch

    return Node(usable_cores(), torch.cuda.device_count())


class _WorkerSearchPath(list[str]):
    """Ray puts the current directory first on its workers' sys.path. It is left out if it holds another cmi.

    Otherwise a command in one checkout could train with another's code, under its own code's cache key.
    """

    def extend(self, directories: Iterable[str]) -> None:
        for directory in directories:
            found = ((Path(directory, package.name), package) for package in PACKAGES)
            if all(path.samefile(package) for path, package in found if (path / "__init__.py").exists()):
                self.append(directory)


def _create_ray_options() -> dict[str, Any]:
    from ray.job_config import JobConfig

    job_config = JobConfig()
    job_config._py_driver_sys_path = _WorkerSearchPath()
    return {"job_config": job_config, "log_to_driver": False, "logging_level": logging.CRITICAL}


class Cluster(ExitStack):
    def __init__(self, with_gpus: bool = True) -> None:
        """Without GPUs, nodes that have some are not started for their cores."""
        super().__init__()
        self.address, self.with_gpus = cluster_address(), with_gpus
        self.running = False

    @property
    def nodes(self) -> list[Node]:
        """Those that there are once the autoscaler has started all it may. This machine needs no Ray."""
        if not self.address:
            return [this_node()]
        return max(
            list(self.alive().values()),
            declared_nodes(self.with_gpus),
            key=lambda nodes: (sum(node.gpus for node in nodes), sum(node.cpus for node in nodes)),
        )

    def alive(self) -> dict[str, Node]:
        """By id, the nodes that take work now."""
        import ray

        from pipelines.pausing import draining_nodes

        self.start()
        leaving = draining_nodes()
        found = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in leaving)
        return {node["NodeID"]: Node.of(node["Resources"]) for node in found}

    def start(self) -> None:
        if self.running:
            return
        import ray

        from pipelines.local_ray import create_temporary_home, start_local

        # Ray's own handler would end the workers before they could save.
        handler = signal.getsignal(signal.SIGTERM)
        if self.address:
            self.callback(ray.shutdown)
            self._connect(self.address)
        else:
            home = self.enter_context(create_temporary_home())
            self.callback(ray.shutdown)
            start_local(Path(home), **_create_ray_options())
        signal.signal(signal.SIGTERM, handler)
        self.running = True

    def stop(self) -> None:
        self.close()
        self.running = False

    def await_nodes(self, placement: Placement) -> None:
        """Have the autoscaler start the nodes that are lacking. Ray itself would wait for ever."""
        from ray.util import placement_group, remove_placement_group

        def enough() -> bool:
            return seats(placement, self.alive().values()) >= placement.workers

        if enough():
            return
        display.note(f"Waiting for the cluster to start nodes for {placement}.")
        demand = placement_group([placement.resources] * placement.workers)
        deadline = time.monotonic() + 60 * WAIT_MINUTES
        try:
            while not enough():
                if time.monotonic() > deadline:
                    raise UserError(
                        f"The cluster has not started nodes for {placement} in {WAIT_MINUTES} minutes. "
                        "See `ray status` and your quota. The same command continues, with any --workers."
                    )
                time.sleep(1)
        finally:
            remove_placement_group(demand)

    def map(
        self, work: Callable[[Job], Result], jobs: Iterable[Job], placement: Placement
    ) -> Iterator[Result]:
        """Results of Ray tasks, in the order of the jobs.

        Only as many are queued as there are workers, since the autoscaler buys nodes for a queue.
        """
        import ray

        self.await_nodes(placement)
        # Without max_calls, Ray would start a new process for each task that has a GPU.
        task: Any = ray.remote(num_cpus=placement.cpus, num_gpus=placement.gpus, max_calls=0)(_call)
        waiting = iter(jobs)
        ordered: deque[Any] = deque()
        running: list[Any] = []
        while True:
            begun = [task.remote(work, job) for job in islice(waiting, placement.workers - len(running))]
            ordered += begun
            running += begun
            while ordered and ordered[0] not in running:
                yield _result(ordered.popleft())
            if not running:
                return
            running = ray.wait(running)[1]

    def on_other_nodes(self, work: Callable[[], Result]) -> list[Result]:
        """Results from each node, besides this one, that takes work now."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        others = {name for name, node in self.alive().items() if node.cpus}
        task: Any = ray.remote(num_cpus=0)(_call)
        pending = [
            task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(name, soft=True)).remote(work)
            for name in others - {ray.get_runtime_context().get_node_id()}
        ]
        return list(map(_result, pending))

    def roll_call(self) -> None:
        """Returns once each node has answered or is known to be dead, which takes Ray a while."""
        self.on_other_nodes(bool)

    def _connect(self, address: str) -> None:
        import ray

        if "://" in address:
            raise UserError(
                "RAY_ADDRESS is a URL, so this machine is outside the cluster. "
                "Put `cmi submit --` before the command, or unset RAY_ADDRESS to work here."
            )
        # A job has brought its code and variables, and Ray refuses the same ones twice.
        code = {"py_modules": list(map(str, PACKAGES)), "env_vars": travelling_variables()}
        try:
            ray.init(address, runtime_env=None if in_job() else code, **_create_ray_options())
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise UserError(f"Ray at RAY_ADDRESS cannot be used: {error}") from None


def _call(work: Callable[..., Result], *jobs: Any) -> Result:
    return work(*jobs)


def _result(pending: Any) -> Any:
    import ray

    try:
        return ray.get(pending)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError | OSError):
            raise error.cause from None
        raise
    except ray.exceptions.OutOfMemoryError:
        raise UserError("The host ran out of memory. Lower --workers or data.size.") from None
    except ray.exceptions.RayError as error:
        raise UserError(f"A task kept losing its process or its node: {error}") from None
