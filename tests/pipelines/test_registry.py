import errno
import json
import os
import shutil

import pytest
from PIL import Image

from cmi.config.workflow import PromoteConfig
from cmi.data.discover import discover
from cmi.data.scenes import write_scenes
from cmi.errors import UserError, is_disk_full
from pipelines.registry import promotion
from pipelines.registry.history import History
from pipelines.registry.versions import register
from pipelines.workspace import Workspace
from tests.support import cmi, cmi_json, finish, here, start, tiny_config, trained_model

NO_FLOORS = PromoteConfig()
CAMERA_METADATA = b"GPS 48.85N 2.29E"


@pytest.fixture(scope="module")
def trainings(workspace, tmp_path_factory):
    """Models with their data. `leaky` was trained on the others' validation images under other names."""
    root = tmp_path_factory.mktemp("trainings")
    write_scenes(root / "data", 70, 5, (48, 64))
    for path in (root / "data").glob("RGB/*"):
        Image.open(path).save(path, quality=95, comment=CAMERA_METADATA)
    for path in (root / "data").glob("*/*"):
        (root / "renamed" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / "renamed" / path.parent.name / f"copy_{path.name}")
    shutil.copytree(root / "data", root / "tested/train")
    write_scenes(root / "tested/test", 12, 6, (48, 64))
    recipes = {
        "unvalidated": ("tested", "train.max_steps=1", "data.validation_fraction=0"),
        "poor": ("data", "train.max_steps=1"),
        "fair": ("data", "train.max_steps=12"),
        "good": ("data", "train.epochs=8", "data.size=48"),
        "leaky": ("renamed", "train.epochs=4", "data.validation_fraction=0.1"),
    }
    found = {}
    for name, (data, *settings) in recipes.items():
        config, layout = tiny_config(*settings), discover(root / data)
        shards = workspace.shard(layout, config.data).folder
        found[name] = config, trained_model(config, shards, root / name), layout, shards
    # After sharding, nothing may depend on the source files.
    for data in ("data", "renamed", "tested"):
        (root / data).rename(root / f"moved-{data}")
    return found


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    with Workspace(str(tmp_path_factory.mktemp("registry"))) as opened:
        yield opened


@pytest.fixture
def registered(trainings, workspace, request):
    """Registers models under the test's own name, as versions 1, 2 and so on."""
    name, tracker = request.node.originalname[:60], workspace.tracker

    def add(*models):
        for model in models:
            config, *made = trainings[model]
            run = tracker.run(tracker.experiment(name), model, config, {"cmi.data_digest": model})
            register(tracker, name, run.id, *made)
        return name

    return add


def champion(workspace, name):
    return int(workspace.tracker.client.get_model_version_by_alias(name, "champion").version)


def test_the_better_is_promoted_the_worse_refused_and_force_rolled_back(registered, workspace):
    name = registered("poor", "good", "fair")
    where = ["--name", name, "--store", workspace.store.root]
    assert promotion.promote(workspace, name, "1", NO_FLOORS)["promoted"]
    assert promotion.promote(workspace, name, "2", NO_FLOORS, dry_run=True)["passed"]
    assert champion(workspace, name) == 1
    evidence = promotion.promote(workspace, name, "2", NO_FLOORS)["evidence"]
    assert evidence["gain_interval"][0] > 0
    assert evidence["resized_image_count"] == 0  # The models differ in size, and each has its own copies.

    refused = cmi("registry", "promote", *where)
    assert refused.returncode == 1
    assert f"{evidence['candidate']['s_measure']:.4f}" in refused.stdout
    assert "Version 3" in refused.stdout
    with pytest.raises(UserError, match="--reason"):
        promotion.promote(workspace, name, "3", NO_FLOORS, force=True)
    assert champion(workspace, name) == 2
    promotion.promote(workspace, name, "3", NO_FLOORS, force=True, reason="it's «smaller»")
    assert champion(workspace, name) == 3

    assert (
        cmi_json("registry", "rollback", *where, LOGNAME="tester")["version"]
        == champion(workspace, name)
        == 2
    )
    assert promotion.rollback(workspace, name, None, False)["version"] == champion(workspace, name) == 1
    with pytest.raises(UserError, match="no earlier champion"):
        promotion.rollback(workspace, name, None, False)

    listed = cmi_json("registry", "list", "--store", workspace.store.root)["models"][name]
    moves = listed["history"]
    assert [(move["action"], move["previous"], move["version"]) for move in moves] == [
        *(("promote", None, 1), ("promote", 1, 2), ("force", 2, 3), ("rollback", 3, 2), ("rollback", 2, 1))
    ]
    assert (moves[1]["evidence"], moves[2]["reason"], moves[3]["who"]) == (
        evidence,
        "it's «smaller»",
        "tester",
    )
    assert [(one["aliases"], one["data_digest"]) for one in listed["versions"]] == [
        *((["champion"], "poor"), ([], "good"), (["challenger"], "fair"))
    ]


def test_a_model_trained_on_the_champions_validation_images_cannot_win_on_them(registered, workspace):
    name = registered("poor", "leaky")
    images = promotion.promote(workspace, name, "1", NO_FLOORS)["evidence"]["images"]
    result = promotion.promote(workspace, name, "2", NO_FLOORS)
    assert not result["passed"]
    assert result["evidence"]["validation_of"] == 1
    assert result["evidence"]["left_out_as_trained_on"] == images - result["evidence"]["images"] > images / 2


def test_a_version_that_does_not_load_cannot_even_be_forced(registered, workspace):
    name = registered("poor")
    model_id = workspace.tracker.client.get_model_version(name, "1").source.removeprefix("models:/")
    next(workspace.store.root.glob(f"artifacts/**/{model_id}/**/weights.safetensors")).write_bytes(b"")
    with pytest.raises(UserError, match="does not load"):
        promotion.promote(workspace, name, "1", NO_FLOORS, force=True, reason="because")
    assert History(workspace.tracker, name).champion is None


def test_two_machines_promote_at_once(registered, workspace, tmp_path):
    name = registered("poor", "fair", "good")
    promotion.promote(workspace, name, "1", NO_FLOORS)
    # Stores of their own, so that no lock is shared.
    rivals = [
        start(
            "registry",
            "promote",
            version,
            "--name",
            name,
            "--store",
            tmp_path / version,
            "--json",
            MLFLOW_TRACKING_URI=workspace.tracker.uri,
        )
        for version in "23"
    ]
    results = [json.loads(finish(rival).stdout) for rival in rivals]
    assert champion(workspace, name) == 3
    assert [move.version for move in History(workspace.tracker, name).moves] == (
        [1, 2, 3] if results[0]["promoted"] else [1, 3]
    )


def test_a_stale_move_loses_a_killed_one_is_finished_and_one_by_hand_is_kept(
    registered, workspace, monkeypatch
):
    name, tracker = registered("poor", "fair", "good"), workspace.tracker
    first, stale = History(tracker, name), History(tracker, name)
    assert first.move("promote", 2, None, None)
    assert not stale.move("promote", 1, None, None)
    assert champion(workspace, name) == 2

    with monkeypatch.context() as killed:
        killed.setattr(History, "settle", lambda _: None)
        History(tracker, name).move("promote", 3, None, None)
    assert (champion(workspace, name), History(tracker, name).champion) == (2, 3)
    assert not promotion.promote(workspace, name, "2", NO_FLOORS)["passed"]
    assert champion(workspace, name) == 3

    tracker.client.set_registered_model_alias(name, "champion", "1")
    assert promotion.rollback(workspace, name, None, False)["version"] == champion(workspace, name) == 3
    assert [move.action for move in History(tracker, name).moves][-2:] == ["outside", "rollback"]


def test_mlflow_holds_no_original_file_metadata_or_name(registered, trainings, workspace):
    version = workspace.tracker.client.get_model_version(registered("poor"), "1")
    artifacts = (workspace.store.root / "artifacts" / version.run_id).rglob("*")
    uploaded = b"".join(path.read_bytes() for path in artifacts if path.is_file())
    originals = [path.read_bytes() for path in trainings["poor"][1].parents[2].glob("moved-data/*/*")]
    assert len(originals) == 3 * 70
    assert any(CAMERA_METADATA in original for original in originals)
    assert not [secret[:20] for secret in (CAMERA_METADATA, b"scene_5", *originals) if secret in uploaded]


def test_floors_stay_with_the_model_until_a_command_changes_them(registered, workspace, tmp_path):
    name = registered("poor")
    command = ["registry", "promote", "1", "--name", name, "--store", workspace.store.root]
    (tmp_path / "saved.yaml").write_text("promote: {min_s_measure: 0, max_mae: 1}")
    here(*command, "--set", "promote.min_s_measure=0.999", status=1)
    assert here(*command, "--set", "promote.min_s_measure=0", "--dry-run")["passed"]
    refused = here(*command, "--recipe", tmp_path / "saved.yaml", status=1)
    assert "below promote.min_s_measure, 0.999" in refused["evidence"]["objections"][0]
    assert promotion.overview(workspace, name)["models"][name]["floors"] == {"min_s_measure": 0.999}
    assert here(*command, "--set", "promote.min_s_measure=0")["promoted"]


def test_a_deleted_champion_lets_nothing_in_and_can_be_rolled_back(registered, workspace):
    name, client = registered("fair", "good", "poor"), workspace.tracker.client
    for version in (1, 2):
        History(workspace.tracker, name).move("promote", version, None, None)
    client.delete_model_version(name, "2")
    client.delete_experiment(client.get_experiment_by_name("cmi-promotions").experiment_id)
    assert (
        "version 2, was deleted"
        in promotion.promote(workspace, name, "3", NO_FLOORS)["evidence"]["objections"][0]
    )
    assert promotion.rollback(workspace, name, None, False)["version"] == champion(workspace, name) == 1
    with pytest.raises(UserError, match="no earlier champion"):
        promotion.rollback(workspace, name, None, False)

    client.delete_registered_model_alias(name, "champion")
    refused = promotion.promote(workspace, name, "3", NO_FLOORS)
    assert (refused["passed"], refused["evidence"]["gain"] < 0) == (False, True)


def test_a_champion_without_validation_images_is_challenged_on_others(registered, workspace, tmp_path):
    name = registered("unvalidated", "good")
    assert promotion.promote(workspace, name, "1", NO_FLOORS)["promoted"]
    # The champion was trained on the candidate's validation images.
    result = promotion.promote(workspace, name, "2", NO_FLOORS, dry_run=True)
    evidence = result["evidence"]
    assert (result["passed"], evidence["images_from"]) == (True, "the test images of version 1")
    assert evidence["images"] == evidence["resized_image_count"] == 12

    write_scenes(tmp_path, 11, 7, (48, 64))
    result = here("registry", "promote", "--data", tmp_path, "--name", name, "--store", workspace.store.root)
    evidence = result["evidence"]
    assert (result["promoted"], evidence["images"], evidence["resized_image_count"]) == (True, 11, 0)


def test_a_full_disk_at_registration_leaves_no_partial_model(registered, workspace, monkeypatch):
    def list_model_files():
        return sorted(workspace.store.root.glob("artifacts/models/**/*.*"))

    def copy_until_full(source, target, **options):
        if "artifacts/models" in str(target) and str(target).endswith(".safetensors"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), target)
        return copy_file(source, target, **options)

    files_before, copy_file = list_model_files(), shutil.copyfile
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space") as raised:
        patch.setattr(shutil, "copyfile", copy_until_full)
        registered("poor")
    assert is_disk_full(raised.value)
    assert list_model_files() == files_before
    name = registered("poor")
    assert [
        version["version"] for version in promotion.overview(workspace, name)["models"][name]["versions"]
    ] == [1]
