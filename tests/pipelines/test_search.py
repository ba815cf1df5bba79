import json
import shutil
from pathlib import Path

import psutil
import pytest

from cmi.machine import usable_cores
from cmi.recipes import load_config
from pipelines.stages.ablate import ROWS
from pipelines.store import Store
from pipelines.tracking import Tracker
from tests.support import cmi_json, finish, start, tiny_options, wait_for

STATUS = {"finished": "FINISHED", "pruned": "KILLED", "diverged": "FAILED"}


def children(store, parent):
    client = Tracker(Store(str(store))).client
    experiment = client.get_run(parent).info.experiment_id
    found = client.search_runs([experiment], f"tags.mlflow.parentRunId = '{parent}'")
    return client, sorted(found, key=lambda run: int(run.data.tags["cmi.trial"]))


def test_a_search_survives_a_kill_and_a_divergence_and_feeds_a_run(scenes, tmp_path):
    data, store = shutil.copytree(scenes, tmp_path / "data"), tmp_path / "store"
    (data / "test/first/RGB/scene_1_0.jpg").write_bytes(b"a search must not read this")
    space = "tune.space={train.lr: [1.0e+30, 2.0e-3, 1.0e-6], model.latent_dim: [3, 6]}"
    options = ["--data", data, "--store", store]
    options += tiny_options(space, "train.lr=1e-6", "tune.trials=6", "tune.epochs=6", "train.epochs=7")

    def ended():
        trials = [
            t for path in store.glob("tune/*/ledger.json") for t in json.loads(path.read_text())["trials"]
        ]
        return [trial for trial in trials if trial["state"] != "running"]

    process = start("tune", *options)
    wait_for(lambda: len(ended()) >= 2, process)
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    finish(process)
    psutil.wait_procs(family, timeout=10)
    before = ended()

    result = cmi_json("tune", *options)
    trials = result["trials"]
    assert all(trial.items() <= trials[trial["number"]].items() for trial in before)
    assert len({json.dumps(trial["settings"]) for trial in trials}) == 6
    assert trials[0]["settings"] == {"train.lr": 1e-6, "model.latent_dim": 6}
    assert [trial["state"] for trial in trials].count("diverged") == 2
    assert result["best"]["train.lr"] == 2e-3
    assert (len(result["repeats"]), "seed noise" in result["summary"]) == (2, True)

    client, found = children(store, result["run_id"])
    everything = sorted(trials + result["repeats"], key=lambda trial: trial["number"])
    assert [run.info.status for run in found] == [STATUS[trial["state"]] for trial in everything]
    assert client.get_run(result["run_id"]).info.status == "FINISHED"
    assert {"best.yaml", "scores.png", "curves.png"} <= {
        file.path for file in client.list_artifacts(result["run_id"])
    }
    best = load_config(client.download_artifacts(result["run_id"], "best.yaml", str(tmp_path)))
    assert (best.train.lr, best.train.epochs) == (2e-3, 7)

    shutil.rmtree(data / "test")
    run = cmi_json("run", "--tune", "--promote", *options)
    assert (run["stages"]["tune"], run["stages"]["train"]) == ("cached", "ran")
    assert run["tune"]["adopted"] == result["best"]
    assert client.get_run(run["run_id"]).data.params["train.lr"] == "0.002"
    assert run["promotion"]["promoted"]
    assert result["summary"] in Path(run["report"]).read_text()


@pytest.mark.slow
def test_a_time_budget_pauses_trials_and_a_larger_one_finishes_them(scenes, tmp_path):
    def search(minutes):
        options = tiny_options(
            f"tune.minutes={minutes}", "tune.trials=2", "tune.rungs=0", "tune.repeats=0", "train.epochs=6"
        )
        return cmi_json("tune", "--data", scenes, "--store", tmp_path, *options)["trials"]

    if usable_cores() < 2:
        pytest.skip("two trials must run at once")
    baseline, proposal = search(0.08)  # Less than a worker takes to start.
    assert baseline["settings"] == {"loss.mi_weight": 0.1, "model.latent_dim": 6}
    assert (baseline["state"], proposal["state"], proposal["pruned"]) == ("finished", "paused", False)
    assert [(trial["state"], trial["steps"]) for trial in search(60)] == [("finished", baseline["steps"])] * 2


@pytest.mark.slow
def test_an_ablation_has_every_row_and_grows_by_seeds(scenes, tmp_path):
    options = ["ablate", "--data", scenes, "--store", tmp_path, *tiny_options("train.epochs=1")]
    first = cmi_json(*options, "--seeds", 1)
    assert list(first["rows"]) == list(ROWS)
    assert len({row["first"]["mae"]["mean"] for row in first["rows"].values()}) == len(ROWS)

    more = cmi_json(*options, "--seeds", 2, "--row", "S_rgb")
    one, two = more["rows"]["S_rgb"]["first"]["mae"]["values"]
    assert one == first["rows"]["S_rgb"]["first"]["mae"]["mean"]
    assert more["rows"]["S_rgb"]["first"]["mae"]["std"] == pytest.approx(abs(one - two) / 2**0.5)
    assert f"{(one + two) / 2:.4f} ±" in Path(more["tables"][1]).read_text()
    assert len(children(tmp_path, more["run_id"])[1]) == len(ROWS) + 1
    assert set(cmi_json(*options, "--seeds", 1)["stages"].values()) == {"cached"}
