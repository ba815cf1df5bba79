"""Real gloo processes, without Ray."""

import json
import os
import shutil
import socket
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from safetensors.torch import load_file, save_file

from cmi.data.batches import Steps
from cmi.data.shards import ShardReader
from cmi.errors import Paused
from cmi.training.loop import Training
from cmi.training.saliency import SaliencyTask
from cmi.training.tasks import first_checkpoint, task_of
from tests.support import MI_FORMS, task_config, tiny_config


def measure(config, shards, checkpoint):
    """One step's loss terms and gradients, and a validation."""
    run = Training(task_of(config)(config, shards), checkpoint, torch.device("cpu"))
    found = {
        name: torch.tensor(value) for name, value in run.task.validate(run.model.eval(), run.team).items()
    }
    run.stepper.optimiser.register_step_pre_hook(
        lambda *_: found.update({name: weight.grad.clone() for name, weight in run.model.named_parameters()})
    )
    task, team = run.task, run.team
    passes = Steps(task.training, run.order, config.train.accumulation, task.draws, team.rank, team.size)[0]
    found |= run.stepper.step(passes, learning_rate=0)
    return found


class NotingReader(ShardReader):
    def __init__(self, shards):
        super().__init__(shards, "train")
        self.seen = []

    def __getitem__(self, index):
        self.seen.append(index)
        return super().__getitem__(index)


def train_noting_samples(shards, checkpoint, pause_at=None):
    task = SaliencyTask(tiny_config("train.epochs=1", "train.log_every=1", "train.batch_norm=frozen"), shards)
    task.training = NotingReader(shards)
    run = Training(task, checkpoint, torch.device("cpu"), must_pause=lambda: run.progress.step == pause_at)
    with suppress(Paused):
        run.run()
    return task.training.seen, [(step, point["lr"], point["epoch"]) for step, point in run.progress.history]


def worker(rank, size, configs, shards, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=size)
    (folder / f"resumed-{rank}").write_text(
        json.dumps(train_noting_samples(shards["full"], folder / "paused"))
    )
    for number, config in enumerate(configs):
        found = {
            name: value.contiguous()
            for name, value in measure(config, shards[config.task], folder / f"checkpoint-{number}").items()
        }
        save_file(found, folder / f"{number}-{rank}")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def three_workers(shards, task_shards, tmp_path_factory):
    """They finish an epoch that one worker began, and then take a step of each config."""
    tmp_path = tmp_path_factory.mktemp("workers")
    first_checkpoint(tiny_config()).save(tmp_path / "paused")
    seen, _ = train_noting_samples(shards, tmp_path / "paused", pause_at=2)
    common = ("train.batch_norm=frozen", "loss.mi_weight=1")
    configs = [tiny_config(*common, f"loss.mi_form={form}") for form in MI_FORMS]
    configs.append(tiny_config(*common, "train.batch_size=9", "train.accumulation=2"))
    configs += [task_config(task, *common) for task in ("scribble", "stereo", "rgb_nir")]
    by_task = {config.task: task_shards(config.task) for config in configs}
    for number, config in enumerate(configs):
        first_checkpoint(config).save(tmp_path / f"checkpoint-{number}")
    torch.multiprocessing.spawn(worker, (3, configs, by_task, tmp_path), nprocs=3)
    return SimpleNamespace(configs=configs, folder=tmp_path, seen_before=seen)


def test_an_epoch_resumed_by_other_workers_keeps_its_samples_and_schedule(three_workers, shards, tmp_path):
    first_checkpoint(tiny_config()).save(tmp_path / "alone")
    expected, schedule = train_noting_samples(shards, tmp_path / "alone")
    seen = list(three_workers.seen_before)
    assert len(seen) == 2 * 5
    for rank in range(3):
        own, own_schedule = json.loads((three_workers.folder / f"resumed-{rank}").read_text())
        assert list(map(tuple, own_schedule)) == schedule
        seen += own
    assert sorted(seen) == sorted(expected)
    samples = len(ShardReader(shards, "train"))
    assert sorted(expected[:samples]) == list(range(samples))


def test_loss_gradients_and_scores_do_not_depend_on_the_workers(three_workers, task_shards):
    tmp_path = three_workers.folder
    for number, config in enumerate(three_workers.configs):
        alone = measure(config, task_shards(config.task), tmp_path / f"checkpoint-{number}")
        assert alone.get("mi", alone["total"]) != 0
        for rank in range(3):
            torch.testing.assert_close(load_file(tmp_path / f"{number}-{rank}"), alone, atol=2e-4, rtol=2e-3)


def test_accumulation_gives_the_whole_batchs_gradient(shards, tmp_path):
    common = ("train.batch_norm=frozen", "loss.mi_weight=0", "train.batch_size=7", "loss.mi_form=cosine")
    first_checkpoint(tiny_config(*common)).save(tmp_path / "checkpoint")
    whole, divided = (
        measure(tiny_config(*common, f"train.accumulation={n}"), shards, tmp_path / "checkpoint")
        for n in (1, 3)
    )
    assert divided.pop("mi").item() == pytest.approx(whole.pop("mi").item(), rel=0.2)
    torch.testing.assert_close(divided, whole, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++")
def test_the_compiled_network_gives_the_same_gradients(shards, tmp_path):
    first_checkpoint(tiny_config()).save(tmp_path / "checkpoint")
    eager, compiled = (
        measure(
            tiny_config("train.batch_norm=frozen", f"train.compile={choice}"), shards, tmp_path / "checkpoint"
        )
        for choice in ("false", "true")
    )
    torch.testing.assert_close(compiled, eager, atol=2e-4, rtol=2e-3)
