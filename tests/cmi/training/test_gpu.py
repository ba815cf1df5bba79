import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from cmi.errors import Paused
from cmi.prediction import Predictor
from cmi.training import files
from cmi.training.acceleration import accelerate_step
from cmi.training.checkpoint import Checkpoint
from cmi.training.events import Started
from cmi.training.folder import train_in_folder
from cmi.training.tasks import first_checkpoint
from tests.cmi.training.stepping import clone_state, create_stepper
from tests.support import encoded, scene, task_config, tiny_config

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
GPU = torch.device("cuda")


def train(config, shards, directory, **options):
    """Returns how the step was executed."""
    events = []
    if not (directory / files.CHECKPOINT).exists():
        first_checkpoint(config).save(directory / files.CHECKPOINT)
    train_in_folder(config, shards, directory, GPU, events.append, loaders=2, **options)
    return [event.setup for event in events if isinstance(event, Started)][-1]


def run_steps(stepper, batches):
    return torch.stack(
        [stepper.step(passes, 1e-3 / (1 + index), index, 4)["total"] for index, passes in enumerate(batches)]
    )


@pytest.mark.parametrize("setting", ["train.precision=bf16", "train.precision=fp16", "train.compile=true"])
def test_it_learns_on_a_gpu_and_predicts_alike_on_a_cpu(setting, shards, tmp_path):
    config = tiny_config("train.epochs=30", "train.precision=auto", setting)
    setup = train(config, shards, tmp_path, compile_cache=tmp_path / "cache")
    assert (setup["cuda_graph"], setup["compile"]) == (True, config.train.compile is True)
    assert (tmp_path / "cache").exists() == setup["compile"]
    assert Checkpoint.load(tmp_path / files.CHECKPOINT).progress.best_score > 0.75
    rgb, depth, _ = map(encoded, scene())
    on_gpu, on_cpu = (Predictor.load(tmp_path / files.MODEL, d).predict(rgb, depth) for d in ("cuda", "cpu"))
    assert abs(on_gpu.astype(int) - on_cpu).max() <= 2


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["full", "scribble", "stereo", "rgb_nir"])
def test_a_graph_gives_the_eager_losses_and_neither_waits_for_the_gpu(name, precision, task_shards):
    settings = (
        "augment.depth_dropout=0.2",
        "augment.darkening=0.3",
        "loss.boundary_weight=5",
        "train.batch_size=9",
    )
    config = task_config(name, f"train.precision={precision}", "train.accumulation=2", *settings)
    (eager, batches), (captured, _) = (create_stepper(config, task_shards(name), GPU) for _ in range(2))
    before = clone_state(captured)
    accelerate_step(captured, batches[0])
    assert captured.replay
    after = clone_state(captured)
    assert not any(tensor.any() for tensor in after.pop("optimiser").values())
    torch.testing.assert_close(after, {group: before[group] for group in after}, atol=0, rtol=0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        expected, actual = run_steps(eager, batches), run_steps(captured, batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0)


def test_a_resumed_graph_ends_like_an_undisturbed_one(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    config, steps = tiny_config("train.averaging=0.5"), iter(range(1, 100))
    train(config, shards, tmp_path / "whole")
    with pytest.raises(Paused):
        train(config, shards, tmp_path / "resumed", must_pause=lambda: next(steps) == 3)
    assert train(config, shards, tmp_path / "resumed")["cuda_graph"]
    resumed, whole = (load_file(tmp_path / name / files.CHECKPOINT) for name in ("resumed", "whole"))
    torch.testing.assert_close(resumed, whole, atol=2e-3, rtol=1e-2)


def test_a_graph_holds_ddp_and_nccl(shards, tmp_path, monkeypatch):
    config = tiny_config("train.cuda_graph=true", "train.batch_size=9", "train.accumulation=2")
    expected = run_steps(*create_stepper(config, shards, GPU))
    monkeypatch.setitem(os.environ, "NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        stepper, batches = create_stepper(config, shards, GPU)
        accelerate_step(stepper, batches[0])
        assert stepper.replay
        torch.testing.assert_close(run_steps(stepper, batches), expected, rtol=0.01, atol=0)
        stepper.replay = None
    finally:
        dist.destroy_process_group()


def test_a_batch_that_does_not_fit_is_accumulated(shards, tmp_path, caplog):
    config = tiny_config("train.batch_size=2048", "train.max_steps=2", "model.channels=256")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(6e9 / torch.cuda.get_device_properties(GPU).total_memory)
    try:
        train(config, shards, tmp_path)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "continues with train.accumulation=2" in caplog.text
    assert (tmp_path / files.SUMMARY).exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda steps, progress: float(progress), "synchronizing"),
        (lambda steps, progress: len(steps), "differ by"),
        (lambda steps, progress: torch.cuda.synchronize() or 0, "captur"),
    ],
    ids=["reads a value", "keeps Python state", "synchronises"],
)
def test_a_step_that_cannot_be_captured_runs_eagerly(fault, message, shards, caplog):
    stepper, batches = create_stepper(tiny_config(), shards, GPU)
    compute_loss, steps = stepper.task.compute_loss, []

    def compute_faulty_loss(model, batch, progress, *rest):
        steps.append(None)
        terms = compute_loss(model, batch, progress, *rest)
        return terms | {"total": terms["total"] * (1 + fault(steps, progress))}

    stepper.task.compute_loss = compute_faulty_loss
    accelerate_step(stepper, batches[0])
    assert (stepper.replay, stepper.tuning.cuda_graph) == (None, False)
    assert "train.cuda_graph=false" in caplog.text
    assert message in caplog.text
    assert run_steps(stepper, batches).isfinite().all()
    assert torch.rand(1, device=GPU) < 1
