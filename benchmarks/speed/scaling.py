"""The `quick` recipe's step on two workers of one core each, against one such worker."""

import json
import os
import socket
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from benchmarks.speed.bench import Bench, Row, require_agreement
from benchmarks.speed.training import create_step, measure_steps
from cmi.recipes import load_config
from cmi.training.saliency import SaliencyTask
from cmi.training.team import Team
from cmi.training.tuning import prepare_process


def ddp(bench: Bench) -> Row:
    """Each worker has the recipe's batch. The note has two workers that share one such batch."""
    config = load_config("quick")
    shards, size = bench.shards(config.data.size), config.train.batch_size

    def run(workers: int, batch_size: int) -> Row:
        torch.multiprocessing.spawn(_work, (workers, batch_size, shards, bench.folder), nprocs=workers)
        return json.loads((bench.folder / "rate.json").read_text())

    doubled, alone, shared = run(2, 2 * size), run(1, size), run(2, size)
    require_agreement("the last loss", abs(shared["last_loss"] / alone["last_loss"] - 1), 0.03)
    note = f"{size} images a worker; {shared['rate'] / alone['rate']:.2f} with {size} between them"
    return {"ours": doubled["rate"], "baseline": alone["rate"], "note": note}


def _work(rank: int, workers: int, batch_size: int, shards: Path, folder: Path) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    config, device = load_config("quick", [f"train.batch_size={batch_size}"]), torch.device("cpu")
    prepare_process(device, 1)
    dist.init_process_group(
        "gloo", f"file://{folder}/meeting-{workers}-{batch_size}", rank=rank, world_size=workers
    )
    _, step = create_step(SaliencyTask(config, shards), Team.current(), device)
    found = measure_steps(step, config.train.batch_size, device, 9)
    if rank == 0:
        (folder / "rate.json").write_text(json.dumps(found))
    dist.destroy_process_group()
