import itertools
import math
import threading

import pytest
import torch
from safetensors.torch import load_file

from cmi.errors import Paused, UserError
from cmi.training.checkpoint import Checkpoint
from cmi.training.events import Saved
from cmi.training.loop import Training
from cmi.training.optimiser import learning_rate
from cmi.training.saliency import SaliencyTask
from cmi.training.tasks import first_checkpoint
from cmi.training.tuning import choose_batch_norm, choose_tuning
from tests.support import tiny_config

CPU = torch.device("cpu")


def training(config, shards, path, **options):
    if not path.exists():
        first_checkpoint(config).save(path)
    return Training(SaliencyTask(config, shards), path, CPU, **options)


def series(finished, name):
    return [metrics[name] for _, metrics in finished.progress.history if name in metrics]


def test_it_learns_and_the_embeddings_do_not_collapse(shards, tmp_path):
    # With fewer channels, the last stage's single pixel leaves group norm two values, and it saturates.
    run = training(tiny_config("train.epochs=16", "model.channels=32"), shards, tmp_path / "checkpoint")
    run.run()
    assert series(run, "loss/total")[-1] < series(run, "loss/total")[0] / 3
    assert run.progress.best_score == max(series(run, "val/s_measure")) > 0.75
    assert min(series(run, f"embedding/spread_{side}")[-1] for side in ("rgb", "depth")) > 0.05
    assert series(run, "embedding/cosine")[-1] < 0.2


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["train.precision=bf16", "model.backbone=test_convnext", "train.accumulation=2"],
        ["model.backbone=test_vit", "train.averaging=0.5", "train.weight_decay=0.1"],
    ],
)
def test_a_resumed_run_ends_bit_for_bit_like_an_undisturbed_one(settings, shards, tmp_path):
    config = tiny_config(*settings)
    training(config, shards, tmp_path / "whole").run()
    steps = itertools.count(1)
    with pytest.raises(Paused):
        training(config, shards, tmp_path / "resumed", must_pause=lambda: next(steps) == 6).run()
    resumed = training(config, shards, tmp_path / "resumed")
    assert resumed.progress.step == 6
    resumed.run()
    torch.testing.assert_close(load_file(tmp_path / "resumed"), load_file(tmp_path / "whole"), atol=0, rtol=0)
    assert series(resumed, "loss/total") == series(training(config, shards, tmp_path / "whole"), "loss/total")


def test_steps_go_on_while_a_checkpoint_is_written_and_leave_it_alone(shards, tmp_path, monkeypatch):
    config = tiny_config("train.checkpoint_minutes=0")
    with pytest.raises(Paused):
        training(config, shards, tmp_path / "expected", must_pause=lambda: True).run()
    events, later, save = [], threading.Event(), Checkpoint.save
    run = training(config, shards, tmp_path / "checkpoint", report=events.append)
    run.must_pause = lambda: run.progress.step == 4 and later.set()

    def slowly(checkpoint, path):
        assert later.wait(60)
        save(checkpoint, tmp_path / str(checkpoint.progress.step))

    monkeypatch.setattr(Checkpoint, "save", slowly)
    run.run()
    torch.testing.assert_close(load_file(tmp_path / "1"), load_file(tmp_path / "expected"), atol=0, rtol=0)
    assert [event.step for event in events if isinstance(event, Saved)][-1] == run.steps


def test_the_best_epoch_is_kept_not_the_last(shards, tmp_path):
    run = training(tiny_config("train.epochs=3"), shards, tmp_path / "checkpoint")
    scores, biases = iter([0.5, 0.9, 0.6]), []

    def validate(model, team):
        biases.append(model.merge.bias.item())
        return {"val/s_measure": next(scores)}

    run.task.validate = validate
    run.run()
    assert (
        Checkpoint.load(tmp_path / "checkpoint").best_weights["merge.bias"].item() == biases[1] != biases[2]
    )


def test_a_loss_that_is_not_finite_stops_and_leaves_the_last_good_checkpoint(shards, tmp_path):
    run = training(tiny_config("train.checkpoint_minutes=0"), shards, tmp_path / "checkpoint")
    losses, calls = run.task.compute_loss, itertools.count(1)

    def poisoned(*arguments):
        run.saver.wait()
        terms = losses(*arguments)
        return terms | {"total": terms["total"] * (math.nan if next(calls) == 3 else 1)}

    run.task.compute_loss = poisoned
    with pytest.raises(UserError, match=r"not finite by step 3.*of step [12]"):
        run.run()
    saved = Checkpoint.load(tmp_path / "checkpoint")
    assert saved.progress.step in (1, 2)
    assert all(weight.isfinite().all() for weight in saved.weights.values())


def test_a_damaged_checkpoint_is_named(tmp_path):
    (tmp_path / "checkpoint").write_bytes(b"half a file")
    with pytest.raises(UserError, match="checkpoint is damaged"):
        Checkpoint.load(tmp_path / "checkpoint")


def test_frozen_batch_norm_keeps_its_statistics(shards, tmp_path):
    run = training(tiny_config("train.batch_norm=frozen"), shards, tmp_path / "checkpoint")
    before = [buffer.clone() for buffer in run.model.buffers()]
    run.run()
    torch.testing.assert_close(list(run.model.buffers()), before, atol=0, rtol=0)


def test_schedules():
    paper = tiny_config("train.schedule=step", "train.warmup=0", "train.lr=1").train
    assert [learning_rate(paper, step, 100) for step in (0, 79, 80, 99)] == [1, 1, 0.1, 0.1]
    smooth = tiny_config("train.schedule=cosine", "train.warmup=0.1", "train.lr=1").train
    assert [learning_rate(smooth, step, 100) for step in (0, 50, 99)] == pytest.approx(
        [0.1, 0.5, 0], abs=1e-3
    )


@pytest.mark.parametrize(
    ("batch", "passes", "device", "workers", "expected"),
    [
        (5, 1, "cuda", 1, "local"),
        (5, 1, "cuda", 4, "sync"),
        (64, 1, "cuda", 4, "local"),
        (16, 1, "cpu", 2, "local"),
        (5, 1, "cpu", 2, "frozen"),
        (8, 4, "cuda", 2, "frozen"),
    ],
)
def test_batch_norm_never_relies_on_a_few_images(batch, passes, device, workers, expected):
    train = tiny_config(f"train.batch_size={batch}", f"train.accumulation={passes}").train
    assert choose_batch_norm(train, device, workers, is_pretrained=True) == expected
    assert choose_batch_norm(train, device, workers, is_pretrained=False) == expected.replace(
        "frozen", "local"
    )


def test_only_long_runs_on_a_gpu_compile(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (9, 0))
    config, gpu = tiny_config("data.size=352"), torch.device("cuda")
    assert choose_tuning(config, gpu, 1, steps=160_000).compile
    assert not choose_tuning(config, gpu, 1, steps=300).compile
    assert not choose_tuning(config, CPU, 1, steps=160_000).compile


def test_a_referee_sees_the_rungs_and_ends_the_training(shards, tmp_path):
    asked = []

    class Referee:
        rungs = (0.1, 0.7)

        def allows(self, step, steps, score, rung):
            asked.append((step, steps, rung))
            return rung != 1

    run = training(
        tiny_config("train.max_steps=10", "train.epochs=9"), shards, tmp_path / "c", referee=Referee()
    )
    assert run.run() is False
    assert asked == [(1, 10, 0), (run.order.steps_for(1), 10, None), (7, 10, 1)]


@pytest.mark.parametrize(("minimum", "expected_epochs"), [(1, (2, 4)), (99, (6, 6))])
def test_a_stalled_training_stops_unless_its_validation_set_is_tiny(
    minimum, expected_epochs, shards, tmp_path
):
    config = tiny_config("train.epochs=6", "train.early_stopping=2", f"train.min_validation_images={minimum}")
    scores = iter([0.5, 0.9, 0.6, 0.7, 0.8, 0.8])
    for _ in ("first", "resumed"):
        run = training(config, shards, tmp_path / "checkpoint")
        run.task.validate = lambda model, team: {"val/s_measure": next(scores)}
        assert run.run()
        assert [run.progress.best_step, run.progress.step] == list(map(run.order.steps_for, expected_epochs))
