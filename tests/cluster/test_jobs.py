import json
import signal
import time
from pathlib import Path

import pytest
import requests

from cmi.data.stereo_scenes import write_stereo_scenes
from cmi.files import file_sizes, remove_folder, writable
from infra.stack import WORKERS
from infra.stack.layout import JOBS_URL
from pipelines.locations import locate
from tests.cluster.support import DATA, processes, store_of, stored, training_options
from tests.support import cmi, cmi_json, finish, here, refusal, tiny_options


def test_a_job_shards_trains_on_both_nodes_evaluates_and_registers(undisturbed, client):
    result = undisturbed.result
    assert undisturbed.nodes == list(WORKERS)
    assert result["stages"] == dict.fromkeys(("shard", "train", "evaluate", "register", "report"), "ran")
    assert result["metrics"]["first"]["images"] == 12
    assert result["metrics"]["first"]["s_measure"] > 0.7
    assert client.get_model_version_by_alias("undisturbed", "champion").run_id == result["run_id"]
    assert client.get_run(result["run_id"]).info.status == "FINISHED"
    assert b"first" in locate(result["report"]).read_bytes()
    assert any(path.endswith("weights.safetensors") for path in file_sizes(locate("s3://mlflow")))


def test_each_node_keeps_a_copy_of_its_shards(undisturbed):
    shard = stored("undisturbed", "train-00000.tar")
    assert [shard in copies for copies in undisturbed.caches.values()] == [True, True]


def test_no_secret_is_in_the_job_its_log_or_mlflow(undisturbed, stack, client, submit):
    job = submit("check", DATA, MLFLOW_TRACKING_URI="https://me:hunter2@mlflow.example")
    assert job.answer()["result"]["sets"]["train"]["samples"] == 330
    token = {"Authorization": f"Bearer {stack.settings.ray_token}"}
    run = undisturbed.result["run_id"]
    shown = [
        requests.get(f"{JOBS_URL}/api/jobs/", headers=token).text,
        job.log + undisturbed.job.log,
        json.dumps(client.get_run(run).to_dictionary()),
    ]
    assert job.name in shown[0]
    everything = "".join(shown).encode()
    for folder in (locate("s3://mlflow"), store_of("undisturbed")):
        everything += b"".join((folder / path).read_bytes() for path in file_sizes(folder))
    for secret in ("hunter2", stack.settings.secret_key, stack.settings.access_key, stack.settings.ray_token):
        assert secret.encode() not in everything


def test_jobs_are_listed_and_their_logs_kept(undisturbed):
    name = undisturbed.job.name
    [listed] = [job for job in cmi_json("jobs", "list")["jobs"] if job["job"] == name]
    assert (listed["status"], listed["command"][:8]) == ("succeeded", "cmi run ")
    again = cmi("jobs", "logs", name)
    assert json.loads(again.stdout) == undisturbed.result
    assert again.stderr.count("From step 0") == 1


def test_the_laptop_predicts_from_and_to_s3_with_the_jobs_model(undisturbed, bucket):
    command = ["predict", "models:/undisturbed@champion", f"{DATA}/test/first", "--out", bucket]
    assert here(*command)["written"] == 12
    scores = here("score", bucket, f"{DATA}/test/first/GT")
    assert scores == pytest.approx(undisturbed.result["metrics"]["first"], abs=1e-4)


@pytest.mark.slow
def test_a_search_with_a_recipe_file_outlives_the_laptop_and_a_trials_process(
    submit, stack, client, tmp_path
):
    recipe = tmp_path / "my recipe; $HOME.yaml"
    recipe.write_text("extends: demo\ntune: {trials: 2, repeats: 0, rungs: 0}\ntrain: {max_steps: 60}")
    options = [*tiny_options("train.checkpoint_minutes=0")[2:], "--recipe", recipe]
    job = submit("tune", "--data", DATA, "--store", store_of("search"), "--name", "search", *options)
    job.wait_for_line("Submitted")
    job.process.send_signal(signal.SIGINT)
    finish(job.process)
    assert "The job goes on" in job.log

    def both_train():
        ledger = any(path.endswith("ledger.json") for path in file_sizes(store_of("search")))
        trials = json.loads(stored("search", "ledger.json"))["trials"] if ledger else []
        return [trial["startup_seconds"] is not None for trial in trials] == [True, True]

    deadline = time.monotonic() + 200
    while not both_train():
        assert time.monotonic() < deadline, cmi("jobs", "logs", job.name).stderr
        time.sleep(0.1)
    for process in processes(stack, "worker-2", "ImplicitFunc"):
        process.kill()
    followed = cmi("jobs", "logs", job.name, "--follow")
    assert followed.returncode == 0, followed.stderr
    assert "was cut short" in followed.stderr
    assert "Traceback" not in followed.stderr
    assert [trial["state"] for trial in json.loads(followed.stdout)["trials"]] == ["finished", "finished"]
    runs = client.search_runs([client.get_experiment_by_name("search").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * 3


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        pytest.param(["--store", ".cmi"], {}, "deleted with it", marks=pytest.mark.slow),
        (["--store", "/tmp/store"], {}, "is local to one of the cluster's nodes"),
        ([], {"MLFLOW_TRACKING_URI": "sqlite:////tmp/runs.db"}, "SQLite"),
        (["--store", "s3://missing/store"], {}, "there is no bucket missing"),
        ([], {"MLFLOW_TRACKING_URI": "http://10.77.0.1:9"}, "could not reach MLFLOW_TRACKING_URI"),
        (["--gpus", 1], {}, "GPUs there are or can be: 0"),
    ],
)
def test_what_cannot_work_on_several_nodes_is_refused_before_any_stage(options, variables, message, submit):
    job = submit("run", *training_options("refused"), *options, **variables)
    answer = job.answer()
    assert (answer["status"], answer["exit_code"]) == ("failed", 1)
    assert message in answer["result"]["error"]
    assert "Traceback" not in job.log
    assert file_sizes(store_of("refused")) == {}


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["submit", "--json", "--", "run", "--set", "train.epoch=1"], {}, "Did you mean"),
        (["submit", "--json", "--", "run", "--store", "s3://key:hunter2@cmi"], {}, "holds credentials"),
        (["jobs", "list", "--json"], {"RAY_AUTH_TOKEN": "wrong"}, "needs its token"),
        (["jobs", "list", "--json", "--address", "http://127.0.0.1:9"], {}, "No Jobs API answers"),
        (["jobs", "stop", "--json", "nothing"], {}, "does not exist"),
    ],
)
def test_a_mistake_is_caught_on_the_laptop(arguments, variables, message):
    done = cmi(*arguments, **variables)
    assert done.returncode == 1
    assert message in json.loads(done.stdout)["error"]
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.slow
def test_one_machine_can_use_s3_with_no_cluster_and_no_server(scenes, bucket, tmp_path):
    command = ["train", "--data", scenes, "--store", bucket, *tiny_options()]
    model = cmi_json(*command, cwd=tmp_path, MLFLOW_TRACKING_URI="")["model"]
    assert locate(f"{model}/weights.safetensors").exists()
    assert any(path.endswith("predictions.png") for path in file_sizes(bucket / "artifacts"))
    assert len(list(Path(tmp_path, ".cmi").rglob("mlflow.db"))) == 1
    assert "not a cmi model" in refusal("evaluate", bucket, "--data", scenes)


@pytest.mark.slow
def test_a_job_makes_depth_and_model_labels_for_derived_scribbles_on_s3(submit, bucket):
    with writable(bucket / "full") as folder:
        for seed, (name, count) in enumerate({"train": 70, "unlabelled": 12, "test": 4}.items()):
            write_stereo_scenes(folder / name, count, seed)
    remove_folder(bucket / "full/unlabelled/GT")
    here("labels", "weaken", bucket / "full", "--kind", "scribble", "--out", bucket / "weak")
    assert (
        here("depth", bucket / "full/test/left", bucket / "full/test/right", "--out", bucket / "maps")[
            "written"
        ]
        == 4
    )
    options = tiny_options("train.epochs=15", "teacher.confidence=0.6")
    job = submit("run", "--data", bucket / "weak", "--store", bucket / "store", "--name", "frugal", *options)
    answer = job.answer()
    assert answer["exit_code"] == 0, job.log
    assert list(answer["result"]["stages"])[:5] == ["depth", "shard", "teacher", "label", "train"]
    assert list(answer["result"]["labels"]["train"]) == ["derived scribble", "model-labelled"]
