"""A store that release 00eb45c wrote, opened by this code."""

import json
import subprocess
import sys

import pytest

from cmi.data.scenes import write_scenes
from pipelines.provenance import PACKAGES
from tests.support import cmi, cmi_json, tiny_options

RELEASE = "00eb45c"
# The recipe's values may change, and a training is found by its values.
RELEASED_RECIPE = "cmi/recipes/demo.yaml"


@pytest.mark.slow
def test_a_released_store_moves_resumes_promotes_and_rolls_back(tmp_path):
    archive = subprocess.run(["git", "-C", PACKAGES[0].parent, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip("the repository's history is not here")
    (source := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    write_scenes(tmp_path / "data/train", 70, 5, (48, 64))
    write_scenes(tmp_path / "data/test", 5, 6, (48, 64))

    def create_arguments(step_count, store):
        options = [*tiny_options(f"train.max_steps={step_count}", "train.epochs=9"), "--store", store]
        return ["run", "--data", tmp_path / "data", *options, "--recipe", source / RELEASED_RECIPE]

    for step_count, options in ((1, ["--promote"]), (12, [])):
        command = [sys.executable, "-m", "pipelines.cli", *create_arguments(step_count, tmp_path / "old")]
        subprocess.run([*command, *options], cwd=source, check=True, capture_output=True)
    store = (tmp_path / "old").rename(tmp_path / "moved")

    accepted = cmi(*create_arguments(12, store), "--allow-stale-cache", "--promote", "--json")
    assert accepted.returncode == 0, accepted.stderr
    result = json.loads(accepted.stdout)
    assert (result["model"], result["stages"]["train"]) == ("models:/cminet/2", "cached")
    assert result["promotion"]["evidence"]["validation_of"] == 1

    retrained = cmi(*create_arguments(12, store), "--json")
    assert "add --allow-stale-cache" in retrained.stderr
    assert json.loads(retrained.stdout)["model"] == "models:/cminet/3"
    forced = cmi_json("registry", "promote", "--force", "--reason", "a test", "--store", store)
    assert forced["evidence"]["images"] == result["promotion"]["evidence"]["images"]
    cmi_json("store", "prune", "--yes", "--trainings", "--store", store)
    assert len(list(store.glob("train/*/result/model"))) == 3
    assert cmi_json("registry", "rollback", "--store", store)["version"] == 2
