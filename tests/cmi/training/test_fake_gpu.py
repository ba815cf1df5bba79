from contextlib import nullcontext

import pytest
import torch

from cmi.data.batches import Steps
from cmi.data.order import Order
from cmi.training.tasks import task_of
from cmi.training.team import Team
from tests.support import task_config


@pytest.mark.parametrize(
    ("name", "backbone"),
    [("full", "test_vit"), *((task, "test_resnet") for task in ("full", "scribble", "stereo", "rgb_nir"))],
)
def test_the_gpus_branches_run_and_read_no_value(name, backbone, task_shards, monkeypatch):
    """Meta tensors have shapes and no values, so whatever would wait for a GPU fails on them."""
    settings = (
        "augment.depth_dropout=0.2",
        "augment.darkening=0.3",
        "loss.boundary_weight=5",
        "scribble.coherence_weight=1",
    )
    config = task_config(name, f"model.backbone={backbone}", *settings)
    task = task_of(config)(config, task_shards(name))
    model, device = task.build_model().to("meta"), torch.device("meta")
    task.move_to(device)
    [batch] = Steps(task.training, Order(5, 5, 0), 1, task.draws, 0, 1)[0]
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    progress = torch.ones((), device=device)
    task.compute_loss(model, batch.to(device), progress, Team(), torch.float32)["total"].backward()
    assert {weight.grad.device.type for weight in model.parameters()} == {"meta"}
