import pytest
import torch

from cmi.errors import UserError
from cmi.inference import save_model
from cmi.training.tasks import first_checkpoint, inherit_network
from tests.support import task_config, tiny_config


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parent")
    config = tiny_config("model.backbone=test_vit", "model.channels=16", "seed=9")
    weights = first_checkpoint(config).weights
    save_model(directory, weights, config)
    return directory, weights


@pytest.mark.parametrize("task", ["full", "scribble", "stereo"])
def test_a_training_at_another_size_or_task_starts_from_the_parents_network_and_weights(task, parent):
    directory, expected = parent
    config = inherit_network(task_config(task, "data.size=64"), directory)
    assert (config.model.backbone, config.model.channels, config.data.size) == ("test_vit", 16, 64)
    weights = first_checkpoint(config, directory).weights
    [resampled] = [name for name in weights if name.startswith("rgb.") and name.endswith("pos_embed")]
    assert weights[resampled].shape[1] == 1 + 4 * 4
    assert torch.equal(weights[resampled][:, 0], expected[resampled][:, 0])
    shared = [name for name in weights if name in expected and weights[name].shape == expected[name].shape]
    assert "rgb.reducers.0.0.weight" in shared
    assert all(torch.equal(weights[name], expected[name]) for name in shared)


def test_a_saliency_model_cannot_start_a_disparity_training(parent):
    with pytest.raises(UserError, match="share no network"):
        inherit_network(task_config("rgb_nir"), parent[0])
