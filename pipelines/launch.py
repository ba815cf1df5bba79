"""Sees one training through: waits for nodes, shows progress, and starts again after a fault."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from cmi.config import Config
from cmi.data.shards import ShardReader
from cmi.errors import Paused, UserError
from cmi.metrics.objective import label, objective
from cmi.remote import AnyPath
from cmi.training.events import Event, Point, Report, Saved, Started
from pipelines import display
from pipelines.cluster import Cluster
from pipelines.failures import Crashed
from pipelines.hardware import Request, place_training, usable_gpus
from pipelines.store import Store

logger = logging.getLogger(__name__)


def launch(
    config: Config,
    shards: AnyPath,
    store: Store,
    cluster: Cluster,
    request: Request,
    folder: AnyPath,
    report: Report,
) -> None:
    from pipelines.pausing import saving_on_signals
    from pipelines.ray_train import MOST_CRASHES, Job

    placement = place_training(request, cluster.nodes, config.train.images_per_pass)
    # A CPU's sums depend on the number of threads, so that outlasts a change of nodes.
    threads = placement.threads
    if not request.workers and (idle := usable_gpus(request, cluster.nodes) - placement.workers) > 0:
        display.note(
            f"This batch size leaves {idle} of the GPUs free. --gpus or a larger train.batch_size uses more."
        )
    if not ShardReader(shards, "validation"):
        display.note("No image is held out for validation, so the last weights are kept.")
    crashes = 0
    warn = cache(logger.warning)  # Several workers may report the same one.

    def on_event(event: Event) -> None:
        nonlocal crashes
        if isinstance(event, Saved):
            crashes = 0
        _show(event, update)
        report(event)

    with display.progress("train") as update:
        while True:
            cluster.await_nodes(placement)
            with saving_on_signals() as stopping:
                try:
                    job = Job(config, shards, folder, placement, threads, store.compile_cache)
                    return job.run_on_ray(on_event, warn)
                except Paused as pause:
                    cause = str(pause) or "A node is being taken away."
                except Crashed as error:
                    crashes += 1
                    cause = f"The training crashed: {str(error).strip().splitlines()[0]}"
                    if crashes >= MOST_CRASHES and not stopping.is_set():
                        raise UserError(
                            f"The training crashed {crashes} times with no progress in between: {error}\n"
                            "If the kernel killed it for lack of memory, raise train.accumulation or lower "
                            "data.size. Otherwise the same command continues from the last checkpoint."
                        ) from None
            display.note(f"{cause}\nIt continues from the last checkpoint.")
            cluster.roll_call()
            with suppress(UserError):  # If the nodes that are left will not do, others are awaited.
                placement = place_training(request, cluster.nodes, config.train.images_per_pass)


def _show(event: Event, update: Callable[..., None]) -> None:
    if isinstance(event, Started):
        display.note(f"From step {event.step}: " + ", ".join(f"{k} {v}" for k, v in event.setup.items()))
        update(completed=event.step, total=event.steps)
    elif isinstance(event, Point):
        metrics = event.metrics
        status = f"loss {metrics['loss/total']:.3f}, {metrics['images_per_second']:.1f} images/s"
        update(completed=event.step, status=status)
        if (key := objective(metrics, "val/")) in metrics:
            scores = f"validation {label(key)} {metrics[key]:.4f}"
            scores += f", MAE {metrics['val/mae']:.4f}" if "val/mae" in metrics else ""
            display.note(f"Epoch {metrics['epoch']:.1f}: {status}, {scores}")
