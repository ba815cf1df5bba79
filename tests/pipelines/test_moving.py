"""A store is a directory that can be copied, moved, made read-only and pruned."""

import logging
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from logging.handlers import BufferingHandler

import mlflow
import pytest

from cmi.errors import UserError
from cmi.files import write_json
from pipelines import database
from pipelines.cli.running import _explain
from pipelines.store import Store
from pipelines.tracking import Tracker
from pipelines.workspace import Workspace
from tests.support import here


@pytest.fixture
def store_copy(finished, tmp_path):
    return shutil.copytree(finished.store, tmp_path / "copy é")


def list_files(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*") if path.is_file()}


def run_again(finished, store, *options, status=0):
    """With one worker, so that scoring starts no Ray in this process."""
    return here(*finished.arguments, "--store", store, "--workers", 1, *options, status=status)


def test_a_copy_finds_its_own_models_and_leaves_the_original_alone(finished, store_copy):
    original_files = list_files(finished.store)
    refused = run_again(finished, store_copy, "--promote", "--set", "promote.min_s_measure=0.999", status=3)
    assert set(refused["stages"].values()) == {"cached"}
    assert not refused["promotion"]["passed"]
    assert run_again(finished, store_copy, "--name", "other")["model"] == "models:/other/1"
    assert list_files(finished.store) == original_files

    moved = store_copy.rename(store_copy.with_name("moved"))
    with Workspace(str(moved)) as workspace:
        assert workspace.model("models:/other/1").is_dir()
        assert workspace.tracker.client.list_artifacts(refused["run_id"])


def test_commands_that_read_work_on_a_read_only_store(finished, store_copy, scenes, monkeypatch):
    # Permissions do not bind root, so the test checks that nothing is written.
    monkeypatch.setattr(os, "access", lambda path, mode: not (path == store_copy and mode == os.W_OK))
    files_before, where = list_files(store_copy), ["--store", store_copy]
    assert list(here("registry", "list", *where)["models"]) == ["cminet"]
    assert here("evaluate", "models:/cminet/1", "--data", scenes / "test/second", *where)["metrics"]
    assert here("store", "list", *where)["size_bytes"] == sum(path.stat().st_size for path in files_before)
    for command in (["registry", "promote"], ["store", "prune", "--yes"], finished.arguments):
        assert "is read-only" in here(*command, *where, status=1)["error"]
    assert list_files(store_copy) == files_before


def test_prune_keeps_what_a_version_or_a_running_command_needs(finished, store_copy):
    store, where = Store(str(store_copy)), ["--store", store_copy]
    (store_copy / "notes.txt").write_text("the user's")

    def write(directory):
        write_json(directory / "out", 1)

    def prune(*options):
        return {entry["path"] for entry in here("store", "prune", *where, *options)["entries"]}

    unused, unregistered = (store.stage(stage, "unused", write).folder for stage in ("shard", "train"))
    with Workspace(str(store_copy)) as running:
        in_use = running.store.stage("shard", "in use", write).folder
        files_before, planned = list_files(store_copy), prune()
        assert list_files(store_copy).keys() == files_before.keys()
        assert prune("--yes") == planned
        assert (unused.exists(), in_use.exists(), unregistered.exists()) == (False, True, True)
    assert prune("--yes", "--trainings") == {f"shard/{in_use.name}", f"train/{unregistered.name}"}
    assert not list(store_copy.glob("train/*/checkpoint.safetensors"))
    assert (store_copy / "notes.txt").exists()
    with Workspace(str(store_copy)) as workspace:
        assert workspace.model("models:/cminet/1").is_dir()
    assert [len(list(store_copy.glob(f"{stage}/*/record.json"))) for stage in ("shard", "train")] == [1, 1]


def test_prune_keeps_what_versions_in_another_mlflow_may_need(store_copy):
    (store_copy / "mlflow.db").unlink()
    here("store", "prune", "--yes", "--trainings", "--store", store_copy)
    assert [len(list(store_copy.glob(f"{stage}/*/record.json"))) for stage in ("shard", "train")] == [1, 1]


def test_an_interrupted_creation_leaves_no_database_and_an_older_remainder_is_repaired(tmp_path, monkeypatch):
    def migrate_halfway(uri):
        with closing(sqlite3.connect(uri.removeprefix("sqlite:///"))) as connection:
            connection.executescript("CREATE TABLE experiments (name); CREATE TABLE _alembic_tmp_tags (key)")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(database.mlflow, "MlflowClient", migrate_halfway)
        Tracker(Store(str(tmp_path)))
    assert not (tmp_path / "mlflow.db").exists()
    with pytest.raises(KeyboardInterrupt):
        migrate_halfway(f"sqlite:///{tmp_path}/mlflow.db")
    assert Tracker(Store(str(tmp_path))).experiment("name")


def test_a_full_database_is_one_message_without_a_traceback(tmp_path, monkeypatch):
    def fail(*arguments):
        raise sqlite3.OperationalError("database or disk is full")

    tracker, records = Tracker(Store(str(tmp_path))), BufferingHandler(100)
    monkeypatch.setattr(logging.getLogger("mlflow"), "handlers", [records])
    monkeypatch.setattr("sqlalchemy.engine.default.DefaultDialect.do_execute", fail)
    with pytest.raises(mlflow.MlflowException) as raised:
        tracker.client.create_experiment("name")
    assert "cmi store prune" in _explain(raised.value)
    assert records.buffer == []


def test_a_damaged_database_is_named_and_left_as_it_is(tmp_path):
    (tmp_path / "mlflow.db").write_bytes(b"damaged" * 100)
    with pytest.raises(UserError, match=r"mlflow\.db cannot be used"):
        Tracker(Store(str(tmp_path)))
    assert (tmp_path / "mlflow.db").read_bytes() == b"damaged" * 100


def test_rays_processes_find_the_users_backbones(tmp_path, monkeypatch):
    from pipelines.local_ray import prepare_home

    for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    (tmp_path / "ray").mkdir()
    probe = [sys.executable, "-c", "from huggingface_hub import constants; print(constants.HF_HUB_CACHE)"]
    cache = subprocess.check_output(probe, env=os.environ | prepare_home(tmp_path / "ray"), text=True)
    assert cache.strip() == f"{tmp_path}/user/.cache/huggingface/hub"
