import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch

from cmi.data.discover import discover
from cmi.data.scenes import write_scenes
from cmi.data.survey import survey
from cmi.training.folder import train_in_folder
from pipelines import workflow
from pipelines.provenance import PACKAGES
from pipelines.store import Store
from pipelines.tracking import Tracker
from tests.support import (
    cmi,
    cmi_json,
    finish,
    here,
    refusal,
    saved_step,
    start,
    tiny_config,
    tiny_options,
    wait_for,
)


def client(store):
    return Tracker(Store(str(store))).client


def runs(store):
    mlflow = client(store)
    return mlflow.search_runs([mlflow.get_experiment_by_name("cminet").experiment_id])


def test_the_result(finished):
    result = finished.result
    assert result["model"] == "models:/cminet/1"
    assert {name: scores["images"] for name, scores in result["metrics"].items()} == {
        "first": 11,
        "second": 3,
    }
    assert result["metrics"]["first"]["s_measure"] > 0.7
    assert {"cosine", "spread_rgb", "spread_depth"} <= set(result["embedding"])
    assert result["stages"] == dict.fromkeys(("shard", "train", "evaluate", "register", "report"), "ran")


def test_the_same_command_again_is_cached(finished):
    again = cmi_json(*finished.arguments)
    assert again == finished.result | {"stages": dict.fromkeys(finished.result["stages"], "cached")}
    shown = cmi(*finished.arguments)
    assert f"{again['metrics']['first']['s_measure']:.4f}" in shown.stdout
    assert shown.stderr == ""


def test_what_mlflow_holds(finished):
    [run] = runs(finished.store)
    assert run.info.status == "FINISHED"
    assert run.data.params["loss.mi_weight"] == "0.1"
    assert {"cmi.data_digest", "cmi.source_digest", "cmi.version"} <= set(run.data.tags)
    assert run.data.tags["cmi.workers"] == "2"
    assert {f"loss/{term}" for term in ("total", "final", "fused", "rgb", "depth", "mi")} <= set(
        run.data.metrics
    )
    assert {"lr", "images_per_second", "data_wait_seconds", "embedding/spread_depth"} <= set(run.data.metrics)
    mlflow, run_id = client(finished.store), run.info.run_id
    best = max(point.value for point in mlflow.get_metric_history(run_id, "val/s_measure"))
    assert run.data.metrics["best/val/s_measure"] == finished.result["validation"]["s_measure"] == best
    assert run.data.metrics["test/first/mae"] == finished.result["metrics"]["first"]["mae"]
    assert {"config.yaml", "predictions.png", "report"} <= {
        file.path for file in mlflow.list_artifacts(run_id)
    }
    log_names = " ".join(file.path for file in mlflow.list_artifacts(run_id, "logs"))
    assert all(label in log_names for label in ("command", "worker-0", "worker-1"))
    assert mlflow.get_model_version_by_alias("cminet", "challenger").run_id == run_id
    assert "champion" not in mlflow.get_registered_model("cminet").aliases


def test_one_worker_scores_the_saved_model_as_two_did(finished, scenes, tmp_path):
    [folder] = finished.store.glob("train/*/result/model")
    alone = cmi_json("evaluate", folder, "--data", scenes, "--store", tmp_path)
    assert alone["stages"]["evaluate"] == "ran"
    for name, scores in finished.result["metrics"].items():
        assert alone["metrics"][name] == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize(
    "stop",
    [signal.SIGHUP, *(pytest.param(one, marks=pytest.mark.slow) for one in (signal.SIGTERM, signal.SIGINT))],
)
def test_a_stopped_training_is_continued_in_the_same_run_by_one_of_two_rivals(stop, scenes, tmp_path):
    options = tiny_options("train.epochs=20", "train.checkpoint_minutes=60")
    command = ["train", "--data", scenes, "--store", tmp_path, *options]

    def logged():
        history = client(tmp_path).get_metric_history
        return sorted(one.step for run in runs(tmp_path) for one in history(run.info.run_id, "loss/total"))

    process = start(*command, prefix=["env", "--default-signal=HUP"])  # The tests may run under nohup.
    wait_for(lambda: list(tmp_path.glob("train/*/checkpoint.safetensors")) and logged(), process)
    family = psutil.Process(process.pid).children(recursive=True)
    if stop == signal.SIGHUP:
        process.stderr.close()  # As a closed terminal does.
    os.killpg(process.pid, stop)  # To the whole group, as a terminal and `timeout` send them.
    done = finish(process)
    assert (done.returncode, "Traceback" in (done.stderr or "")) == (130, False)
    step = saved_step(tmp_path)
    assert step >= max(logged())
    assert [run.info.status for run in runs(tmp_path)] == ["KILLED"]
    alive = psutil.wait_procs(family, timeout=10)[1]
    assert [one.cmdline() for one in alive if one.status() != psutil.STATUS_ZOMBIE] == []

    rivals = list(map(finish, [start(*command, "--json") for _ in range(2)]))
    assert "".join(rival.stderr for rival in rivals).count(f"From step {step}:") == 1
    results = [json.loads(rival.stdout) for rival in rivals]
    assert sorted(result["stages"]["train"] for result in results) == ["cached", "ran"]
    assert [run.info.status for run in runs(tmp_path)] == ["FINISHED"]
    [summary] = tmp_path.glob("train/*/result/summary.json")
    assert logged() == [step for step, _ in json.loads(summary.read_text())["history"]]
    assert len(list(tmp_path.glob("train/*/*.safetensors"))) == 1


def test_a_divergence_is_one_message_and_a_failed_run(scenes, tmp_path):
    message = refusal("run", "--data", scenes, "--store", tmp_path, *tiny_options("train.lr=1e30"))
    assert "not finite" in message
    assert [run.info.status for run in runs(tmp_path)] == ["FAILED"]


@pytest.mark.slow
def test_an_edit_retrains_and_its_bug_shows_a_traceback_once(finished, tmp_path):
    for package in PACKAGES:
        shutil.copytree(package, tmp_path / "source" / package.name)
    with (tmp_path / "source/cmi/training/folder.py").open("a") as module:
        module.write(
            "def train_in_folder(*arguments):\n"
            "    import logging\n"
            "    logging.getLogger(__name__).warning('a fallback')\n"
            "    return [][1]\n"
        )
    store = shutil.copytree(finished.store, tmp_path / "store")
    (long_directory := tmp_path / ("t" * 80)).mkdir()
    variables = {"PYTHONPATH": str(tmp_path / "source"), "TMPDIR": str(long_directory)}
    # The current directory holds the unedited code, which the workers must not import.
    done = cmi(*finished.arguments, "--store", store, cwd=PACKAGES[0].parent, **variables)
    assert done.returncode == 1
    assert "add --allow-stale-cache" in done.stderr
    assert 'folder.py", line' in done.stderr
    assert [done.stderr.count(text) for text in ("IndexError", "Warning: a fallback", "crashed")] == [1, 1, 0]
    [failed] = (run for run in runs(store) if run.info.status == "FAILED")
    logs = list(store.glob(f"artifacts/{failed.info.run_id}/artifacts/logs/*"))
    assert len(logs) >= 2
    assert all("IndexError" in path.read_text() for path in logs if "worker-1" not in path.name)
    assert "IndexError" in max(store.glob("logs/*")).read_text()


def test_an_initial_model_gives_its_network_and_is_recorded(finished, scenes, tmp_path, monkeypatch):
    def train_here(config, shards, store, cluster, request, directory, report):
        train_in_folder(config, shards, directory, torch.device("cpu"))

    monkeypatch.setattr(workflow, "launch", train_here)
    store = shutil.copytree(finished.store, tmp_path / "store")
    options = tiny_options("model.channels=16", "train.max_steps=1", "train.lr=1e-9")
    result = here(
        "train", "--data", scenes, "--store", store, *options, "--initial-model", "models:/cminet@challenger"
    )
    assert result["validation"]["s_measure"] == pytest.approx(
        finished.result["validation"]["s_measure"], abs=0.03
    )
    run = client(store).get_run(result["run_id"]).data
    assert (run.tags["cmi.initial_model"], run.params["model.channels"]) == ("models:/cminet/1", "8")


def test_verbose_shows_the_traceback_of_a_refusal(tmp_path):
    for options in ([], ["--verbose"]):
        done = cmi("store", "list", *options, cwd=tmp_path)
        assert ("There is no store" in done.stderr, "Traceback" in done.stderr) == (True, bool(options))


def test_shards_written_on_ray_equal_those_written_here(tmp_path):
    write_scenes(tmp_path / "data", 400, 0, (24, 32))
    result = cmi_json("shard", tmp_path / "data", "--store", tmp_path / "store", *tiny_options())
    assert result["sets"]["train"]["samples"] == 400
    survey(discover(tmp_path / "data"), tiny_config().data, tmp_path / "here")
    paths = [path for path in Path(result["folder"]).iterdir() if path.name != "record.json"]
    assert set(map(Path, result["sets"]["train"]["shards"])) < set(paths)
    assert {path.name: path.read_bytes() for path in paths} == {
        path.name: path.read_bytes() for path in (tmp_path / "here").iterdir()
    }


def test_a_changed_file_is_sharded_again(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")

    def shard():
        return cmi_json("shard", data, *tiny_options(), cwd=tmp_path)["stages"]["shard"]

    assert [shard(), shard()] == ["ran", "cached"]
    shutil.copy2(data / "train/GT/scene_0_1.png", data / "train/GT/scene_0_0.png")
    assert shard() == "ran"


def test_check_and_run_list_every_problem(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    assert cmi_json("check", data)["problems"] == []
    (data / "train/GT/scene_0_3.png").rename(data / "train/GT/orphan.png")
    (data / "test/first/RGB/scene_1_3.jpg").write_bytes(b"junk")
    checked = cmi("check", data, "--json")
    assert checked.returncode == 1
    paths = [problem["path"] for problem in json.loads(checked.stdout)["problems"]]
    assert paths == ["test/first/RGB/scene_1_3.jpg", "train/GT/orphan.png", "train/RGB/scene_0_3.jpg"]
    message = refusal("run", "--data", data, *tiny_options(), cwd=tmp_path)
    assert all(path in message for path in paths)
    assert not (tmp_path / ".cmi/train").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--gpus", 99], "GPUs asked for: 99"),
        (["run", "--set", "train.epoch=1"], "Did you mean train.epochs"),
        (["train", "--data", "nowhere", "--recipe", "quick"], "nowhere is not a folder"),
        (["tune", "--set", "tune.space={model.latent_dim: {low: 2, high: 9}}"], "integer: true"),
        (["evaluate", "models:/cminet/1", "--data", "."], "There are no runs"),
        (["evaluate", ".", "--data", "."], "not a cmi model"),
        (["shard", ".", "--store", "gs://bucket"], "a path or an s3:// URL"),
    ],
)
def test_a_mistake_gets_one_message(arguments, message, tmp_path):
    assert message in here(*arguments, cwd=tmp_path, status=1)["error"]


def test_a_dead_server_is_refused_without_showing_its_password(scenes, tmp_path):
    uri = "http://me:hunter2@127.0.0.1:9"
    done = cmi("run", "--data", scenes, *tiny_options(), cwd=tmp_path, MLFLOW_TRACKING_URI=uri)
    assert done.returncode == 1
    assert "MLflow could not" in done.stderr
    assert "hunter2" not in done.stderr + done.stdout
