import os
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from cmi.data.discover import discover
from cmi.data.scenes import write_scenes
from cmi.data.stereo_scenes import write_nir_scenes, write_stereo_scenes
from cmi.data.survey import survey
from cmi.labels.output import Output
from cmi.labels.weaken import weaken
from tests.support import task_config, tiny_config, trained_model

# Tests must not reach a developer's own cluster, server or store, or the model hub.
if "CMI_STACK" not in os.environ:
    collect_ignore = ["cluster"]
    for name in list(os.environ):
        if name.startswith(("AWS_", "RAY_", "MLFLOW_")) or name == "CMI_STORE":
            del os.environ[name]
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
os.environ["HF_HUB_OFFLINE"] = "1"
# Two sets of tests share the cores. Threads that spin for each other, or Ray's low priority, would crawl.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "RAY_worker_niceness": "0"}
torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Read-only: 30 training scenes and two test sets of 11 and 3."""
    root = tmp_path_factory.mktemp("scenes")
    for seed, (name, count) in enumerate({"train": 30, "test/first": 11, "test/second": 3}.items()):
        write_scenes(root / name, count, seed, (48, 64))
    return root


@pytest.fixture(scope="session")
def shards(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    assert survey(discover(scenes), tiny_config().data, folder).problems == []
    return folder


@pytest.fixture(scope="session")
def model(shards, tmp_path_factory):
    """The folder of a small model that has learnt the scenes."""
    return trained_model(tiny_config("train.epochs=12"), shards, tmp_path_factory.mktemp("training"))


@pytest.fixture(scope="session")
def task_data(scenes, tmp_path_factory):
    """Gives a read-only data folder for a task."""

    @cache
    def make(task):
        root = tmp_path_factory.mktemp(task)
        if task in ("scribble", "polygon"):
            weaken(discover(scenes), task, 0, Output(root))
        for seed, (name, count) in enumerate({"train": 40, "test": 5}.items()):
            if task == "stereo":
                write_stereo_scenes(root / name, count, seed)
            elif task == "rgb_nir":
                write_nir_scenes(root / name, count, seed, (70, 96))
        return scenes if task == "full" else root

    return make


@pytest.fixture(scope="session")
def task_shards(task_data, tmp_path_factory):
    @cache
    def make(task):
        config, folder = task_config(task), tmp_path_factory.mktemp("shards")
        assert (
            survey(discover(task_data(task), roles_needed=config.roles_needed), config.data, folder).problems
            == []
        )
        return folder

    return make


@pytest.fixture(scope="session")
def real_data():
    if "CMI_TEST_DATA" not in os.environ:
        pytest.skip("CMI_TEST_DATA is not set")
    return Path(os.environ["CMI_TEST_DATA"]).resolve()
