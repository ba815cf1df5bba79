from dataclasses import replace

import pytest
import torch

from cmi.errors import UserError
from cmi.files import read_json
from cmi.training import acceleration, files
from cmi.training.acceleration import GraphMismatchError, accelerate_step, check_replay
from cmi.training.compile_cache import compute_cache_key
from cmi.training.saliency import SaliencyTask
from tests.cmi.training.stepping import clone_state, create_stepper
from tests.support import task_config, tiny_config, trained_model

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "name",
    ["full", *(pytest.param(name, marks=pytest.mark.slow) for name in ("scribble", "stereo", "rgb_nir"))],
)
def test_the_loss_traces_as_one_graph_that_serves_every_step(name, task_shards):
    config = task_config(name, "augment.depth_dropout=0.2", "augment.darkening=0.3", "loss.boundary_weight=5")
    stepper, batches = create_stepper(config, task_shards(name), CPU)
    graphs = []
    torch.compiler.reset()
    stepper.compute_loss = torch.compile(
        stepper.task_loss,
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=False,
    )
    for index, passes in enumerate(batches):
        assert stepper.step(passes, 1e-3 / (1 + index), index, len(batches))["total"].isfinite()
        stepper.task.mi_weight = torch.tensor(index / 10)
    assert len(graphs) == 1


def test_a_failed_compilation_or_capture_falls_back_and_leaves_no_trace(shards, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("no Python.h")

    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda module, **_: compile(lambda *a: fail(a[1] + 1), backend=fail)
    )
    monkeypatch.setattr(acceleration, "CapturedStep", fail)
    (plain, batches), (stepper, _) = (create_stepper(tiny_config(), shards, CPU) for _ in range(2))
    stepper.tuning = replace(stepper.tuning, compile=True, cuda_graph=True)
    accelerate_step(stepper, batches[0])
    assert stepper.tuning == plain.tuning
    assert "train.compile=false" in caplog.text
    assert "train.cuda_graph=false, after RuntimeError: no Python.h" in caplog.text
    for one in (plain, stepper):
        one.step(batches[1], 1e-3)
    torch.testing.assert_close(clone_state(stepper), clone_state(plain), atol=0, rtol=0)


@pytest.mark.parametrize("frozen", ["batch", "learning rate"])
def test_the_check_notices_a_replay_with_a_frozen_input(frozen, shards):
    stepper, batches = create_stepper(tiny_config(), shards, CPU)
    with acceleration.preserve_state(stepper):
        stepper.step(batches[0], 0)
    stepper.replay = stepper.run_kernels
    assert not any(check_replay(stepper, batches[0]).values())

    def replay_with_frozen_input(passes):
        if frozen == "learning rate":
            stepper.learning_rate.zero_()
        return stepper.run_kernels(batches[0] if frozen == "batch" else passes)

    stepper.replay = replay_with_frozen_input
    with pytest.raises(GraphMismatchError):
        check_replay(stepper, batches[0])


def test_trials_of_lambda_learning_rate_or_seed_share_compiled_kernels(shards):
    def compute_key(*settings):
        return compute_cache_key(create_stepper(tiny_config(*settings), shards, CPU)[0])

    assert compute_key() == compute_key("seed=1", "loss.mi_weight=0.7", "train.lr=0.1", "train.epochs=9")
    assert compute_key() != compute_key("model.latent_dim=3")


@pytest.mark.parametrize("capacity", [2, 1])
def test_out_of_memory_doubles_the_accumulation_until_a_pass_fits(capacity, shards, tmp_path, monkeypatch):
    compute_loss = SaliencyTask.compute_loss

    def compute_loss_in_little_memory(task, model, batch, *rest):
        if batch.total > capacity:
            raise torch.OutOfMemoryError
        return compute_loss(task, model, batch, *rest)

    monkeypatch.setattr(SaliencyTask, "compute_loss", compute_loss_in_little_memory)
    config = tiny_config("train.batch_size=8", "train.max_steps=1")
    if capacity == 1:
        with pytest.raises(UserError, match=r"out of memory with 2 images.*data\.size"):
            trained_model(config, shards, tmp_path)
    else:
        assert trained_model(config, shards, tmp_path).exists()
    assert read_json(tmp_path / files.ACCUMULATION)["accumulation"] == 4
