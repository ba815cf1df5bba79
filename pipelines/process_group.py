"""A Ray Train backend for torch.distributed: NCCL on GPUs, gloo on CPUs.

Ray's own always has the workers meet at a TCP store, which listens on every interface, asks for
no password and looks its address up in DNS. Here, workers on one node meet at a file. Ray's also
imports torch into the controller, which costs seconds and hundreds of megabytes a training.
"""

import socket
import tempfile
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig


@dataclass
class ProcessGroupConfig(BackendConfig):
    on_gpus: bool

    @property
    def backend_cls(self) -> type[Backend]:
        return _ProcessGroup


class _ProcessGroup(Backend):
    # NCCL uses NVLink only between GPUs that a process can see.
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size = len(worker_group)
        one_node = len(set(worker_group.execute(lambda: ray.get_runtime_context().get_node_id()))) == 1
        meeting = worker_group.execute_single(0, _file if one_node else _free_port) if size > 1 else None
        joins = [
            worker_group.execute_single_async(rank, _join, meeting, rank, size, backend_config.on_gpus)
            for rank in range(size)
        ]
        ray.get(joins)


def _file() -> str:
    with tempfile.NamedTemporaryFile(prefix="cmi-workers-", delete=False) as file:
        return f"file://{file.name}"


def _free_port() -> str:
    with socket.create_server((ray.util.get_node_ip_address(), 0)) as probe:
        return "tcp://{}:{}".format(*probe.getsockname())


def _join(meeting: str | None, rank: int, size: int, on_gpus: bool) -> None:
    import torch
    from ray.train.torch import get_device

    if on_gpus:
        torch.cuda.set_device(get_device())
    if meeting:
        torch.distributed.init_process_group(
            "nccl" if on_gpus else "gloo", meeting, rank=rank, world_size=size
        )
