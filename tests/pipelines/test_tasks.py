import csv
import io
import json
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest
import webdataset
from PIL import Image

from benchmarks.depth import bad
from cmi.data.preprocess import resize
from cmi.data.shards import ShardReader
from cmi.data.stereo_scenes import write_stereo_scenes
from cmi.files import file_sizes
from tests.support import cmi_json, encoded, here, task_config, task_options, trained_model, two_views


@pytest.fixture(scope="module")
def frugal(tmp_path_factory):
    """A run from two views with no depth, scribbles, and unlabelled images. One pair is of two scenes."""
    root = tmp_path_factory.mktemp("frugal")
    for seed, (name, count) in enumerate({"train": 40, "unlabelled": 12, "test/a": 8}.items()):
        write_stereo_scenes(root / "full" / name, count, seed)
    shutil.rmtree(root / "full/unlabelled/GT")
    shutil.copy(root / "full/train/left/scene_0_0.jpg", root / "full/test/a/left/scene_2_3.jpg")
    here("labels", "weaken", "full", "--kind", "scribble", "--out", "data", cwd=root)
    settings = "train.epochs=25", "teacher.confidence=0.6", "data.validation_fraction=0.35"
    arguments = ["run", "--data", root / "data", "--store", root / "store", *task_options(None, *settings)]
    return root, arguments, cmi_json(*arguments, "--promote")


def test_depth_teacher_and_labels_are_cached_stages(frugal):
    root, arguments, result = frugal
    stages = ["depth", "shard", "teacher", "label", "train", "evaluate", "register", "report"]
    assert result["stages"] == dict.fromkeys(stages, "ran")
    [labelled] = root.glob("store/label/*")
    tests, standing_out = ShardReader(labelled, "test"), []
    for _, depth, mask in map(tests.__getitem__, range(8)):
        on = resize(mask, 32) > 127
        standing_out.append(abs(np.median(depth[on]) - np.median(depth[~on])) > 20_000)
    assert standing_out == [name != "scene_2_3" for name in tests.column("name")]
    assert result["metrics"]["a"]["images"] == 8
    unmatched = [json.loads(path.read_text())["result"] for path in root.glob("store/depth/*/record.json")]
    assert any("scene_2_3.jpg has too few features" in fault for faults in unmatched for fault in faults)
    assert here(*arguments)["stages"] == dict.fromkeys(stages, "cached")
    again = here("evaluate", result["model"], "--data", root / "data", "--store", root / "store")
    assert (again["metrics"], again["stages"]["depth"]) == (result["metrics"], "cached")
    assert (
        here("predict", result["model"], "data/test/a", "--out", "maps", "--store", "store", cwd=root)[
            "images"
        ]
        == 8
    )


def test_labels_are_called_what_they_are_everywhere(frugal):
    root, _, result = frugal
    count = result["labels"]["train"]["model-labelled"]
    assert 0 < count <= 12
    assert list(result["labels"]["validation"]) == ["derived scribble"]
    [tar] = root.glob("store/label/*/model-labelled-00000.tar")
    for sample in webdataset.WebDataset([str(tar)], shardshuffle=False):
        assert json.loads(sample["json"])["labels"] == "model-labelled"
        assert np.asarray(Image.open(io.BytesIO(sample["model-labelled.png"]))).max() == 2
    assert ShardReader(tar.parent, "train").labels == result["labels"]["train"]
    said = f"derived scribble and {count} model-labelled"
    client = mlflow.MlflowClient(f"sqlite:///{root}/store/mlflow.db")
    assert said in client.get_run(result["run_id"]).data.tags["cmi.labels"]
    assert (
        said
        in here("registry", "list", "--store", root / "store")["models"]["cminet"]["versions"][0]["labels"]
    )
    assert said in Path(result["report"]).read_text()


def test_scribbles_are_validated_and_promoted_by_their_strokes(frugal):
    result = frugal[2]
    assert set(result["validation"]) == {"images", "stroke_accuracy"}
    assert result["promotion"]["promoted"]
    assert result["promotion"]["evidence"]["candidate"] == pytest.approx(
        {"stroke_accuracy": result["validation"]["stroke_accuracy"]}, abs=1e-3
    )


def test_the_reports_groups_add_up_to_the_sets_score(frugal):
    result = frugal[2]
    rows = list(
        csv.DictReader(
            Path(result["report"]).with_name("report-groups.csv").read_text("utf-8-sig").splitlines()
        )
    )
    for by_size in (False, True):
        own = [row for row in rows if ("object" in row["group"]) == by_size]
        assert sum(int(row["images"]) for row in own) == 8
        assert sum(int(row["images"]) * float(row["S"]) for row in own) / 8 == pytest.approx(
            result["metrics"]["a"]["s_measure"]
        )
    assert [row["images"] for row in rows if row["group"] == "difficult"] == ["2"]


def test_a_stereo_model_is_evaluated_used_and_reported(task_data, task_shards, tmp_path):
    model = trained_model(task_config("stereo"), task_shards("stereo"), tmp_path)
    test = task_data("stereo") / "test"
    scores = here("evaluate", model, "--data", test, cwd=tmp_path)["metrics"]["test"]
    here("predict", model, test / "right", "--left", test / "left", "--out", "maps", cwd=tmp_path)
    assert here("score", tmp_path / "maps", test / "GT") == pytest.approx(scores, abs=1e-4)
    assert (
        "left view, mask"
        in (tmp_path / here("report", model, "--data", test, cwd=tmp_path)["report"]).read_text()
    )
    lone = here("predict", model, next((test / "right").iterdir()), "--out", "x", cwd=tmp_path, status=1)
    assert "--left" in lone["error"]
    assert (
        "task=rgb_nir"
        in here("depth", "a.png", "b.png", "--out", "d.npy", "--model", model, cwd=tmp_path, status=1)[
            "error"
        ]
    )


def test_rgb_nir_trains_on_two_workers_is_promoted_and_makes_depth(task_data, tmp_path):
    data, store = task_data("rgb_nir"), ("--store", tmp_path / "store")
    result = cmi_json("run", "--data", data, *store, *task_options("rgb_nir"), "--workers", 2, "--promote")
    assert (result["model"], result["promotion"]["promoted"]) == ("models:/rgb-nir/1", True)
    champion, test = "models:/rgb-nir@champion", data / "test"
    here(
        "depth",
        test / "rgb",
        test / "nir",
        "--model",
        champion,
        "--format",
        "npy",
        "--out",
        tmp_path / "maps",
        *store,
    )
    squares = []
    for truth in (test / "disparity").iterdir():
        kinds = (
            np.load(test / "material" / f"{truth.stem}.npz")["rgb"].argmax(axis=0).repeat(2, 0).repeat(2, 1)
        )
        squares += ((np.load(tmp_path / "maps" / truth.name) - np.load(truth))[kinds == 0] ** 2).tolist()
    assert np.mean(squares) ** 0.5 == pytest.approx(result["metrics"]["test"]["common/rmse"], rel=0.05)
    assert (
        "cmi depth --model"
        in here("predict", champion, test, "--out", tmp_path / "x", *store, status=1)["error"]
    )


@pytest.fixture
def pairs(tmp_path):
    for seed in range(3):
        for view, pixels in zip(("left", "right"), two_views(seed, -5, 9), strict=False):
            (tmp_path / view).mkdir(exist_ok=True)
            (tmp_path / view / f"{seed}_{view}.png").write_bytes(encoded(pixels))
    return tmp_path


def test_one_pair_gives_the_left_views_signed_disparity(pairs):
    result = here("depth", "left/0_left.png", "right/0_right.png", "--out", "d.npy", cwd=pairs)
    assert bad(np.load(pairs / "d.npy"), two_views(0, -5, 9)[2], 1) < 5
    assert Image.open(result["preview"]).size == (200, 150)
    for out, message in (("left/0_left.png", "would replace"), ("d.jpg", "ends in")):
        assert (
            message
            in here("depth", "left/0_left.png", "right/0_right.png", "--out", out, cwd=pairs, status=1)[
                "error"
            ]
        )


def test_folders_are_matched_on_ray_and_the_unmatched_are_named(pairs):
    arguments = "depth", "left", "right", "--view", "right", "--out", "depth"
    assert cmi_json(*arguments, "--workers", 999, cwd=pairs)["written"] == 3
    assert np.asarray(Image.open(pairs / "depth/1_right.png")).dtype == np.uint16
    (pairs / "GT").mkdir()
    mask = np.pad(np.full((50, 60), 255, np.uint8), ((50, 50), (70, 70)))
    for number in range(3):
        Image.fromarray(mask).save(pairs / f"GT/{number}_right.png")
    checked = here("check", pairs)
    assert (checked["sets"]["train"]["samples"], checked["depth_to_make"]) == (3, [])
    assert here(*arguments, cwd=pairs)["written"] == 0
    shutil.copy(pairs / "left/0_left.png", pairs / "left/2_left.png")
    message = here(*arguments, cwd=pairs, status=1)["error"]
    assert "2 of 3 maps" in message
    assert "2_right.png has too few features" in message
    assert sorted(file_sizes(pairs / "depth")) == [
        f"{kind}{n}_right.png" for kind in ("", "previews/") for n in (0, 1)
    ]
