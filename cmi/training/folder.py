"""A whole training, from a folder's checkpoint to its best model."""

import gc
from collections.abc import Callable

import torch

from cmi.config import Config
from cmi.data.images import encode_png
from cmi.files import whole_file, write_json
from cmi.inference import save_model
from cmi.remote import AnyPath
from cmi.training.events import Referee, Report
from cmi.training.files import CHECKPOINT, MODEL, PICTURE, SUMMARY
from cmi.training.loop import Training
from cmi.training.memory import apply_stored_accumulation, raise_accumulation
from cmi.training.tasks import task_of


def train_in_folder(
    config: Config,
    shards: AnyPath,
    folder: AnyPath,
    device: torch.device,
    report: Report = lambda event: None,
    loaders: int = 0,
    referee: Referee | None = None,
    must_pause: Callable[[], bool] = lambda: False,
    compile_cache: AnyPath | None = None,
) -> None:
    """Every worker calls this, once the folder has a checkpoint."""
    while True:
        task = task_of(config)(apply_stored_accumulation(config, folder), shards)
        training = Training(
            task, folder / CHECKPOINT, device, report, loaders, referee, must_pause, compile_cache
        )
        try:
            is_finished = training.run()
            break
        except torch.OutOfMemoryError:
            raise_accumulation(task.config, folder, training.team)
        del training
        gc.collect()
        torch.cuda.empty_cache()
    if is_finished and training.team.rank == 0:
        save_model(folder / MODEL, training.best_weights, config, shards)
        training.model.load_state_dict(training.best_weights)
        picture = task.draw(training.model.eval())
        with whole_file(folder / PICTURE) as partial:
            partial.write_bytes(encode_png(picture))
        progress = training.progress
        write_json(folder / SUMMARY, {"best_step": progress.best_step, "history": progress.history})
