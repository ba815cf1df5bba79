"""Prediction, export, serving and reports, all from the one registered model."""

import base64
import html
import json
import os
import shutil
import site
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
import requests
from PIL import ExifTags, Image

from cmi.data.images import decode_prediction, encode_png
from cmi.data.scenes import write_scenes
from pipelines.cli import summaries
from pipelines.models import load
from pipelines.workspace import Workspace
from tests.pipelines.watching import can_watch, contacts, watched
from tests.support import cmi_json, finish, here, start, tiny_options, wait_for

MODEL = "models:/cminet@challenger"


def maps_in(folder):
    return {str(path.relative_to(folder)): np.asarray(Image.open(path)) for path in folder.rglob("*.png")}


def assert_alike(found, expected):
    assert found.shape == expected.shape
    assert cv2.absdiff(found, expected).max() <= 1


@pytest.fixture(scope="module")
def maps(finished, scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("maps")
    assert (
        cmi_json("predict", MODEL, scenes / "test", "--out", out, "--store", finished.store)["images"] == 14
    )
    return out


@pytest.fixture(scope="module")
def pair(scenes, maps):
    """Two files and their map."""
    folder = scenes / "test/first"
    return folder / "RGB/scene_1_0.jpg", folder / "depth/scene_1_0.png", maps_in(maps)["first/scene_1_0.png"]


def test_saved_maps_score_as_the_run_did(finished, scenes, maps):
    scores = here("score", maps / "first", scenes / "test/first/GT")
    assert scores == pytest.approx(finished.result["metrics"]["first"], abs=1e-5)


def test_a_new_test_set_costs_only_an_evaluation_and_its_overlap_is_reported(
    finished, scenes, tmp_path, monkeypatch
):
    data, store = (
        shutil.copytree(scenes, tmp_path / "data"),
        shutil.copytree(finished.store, tmp_path / "store"),
    )
    write_scenes(data / "test/added", 3, 7, (48, 64))
    for path in data.glob("train/*/scene_0_[12].*"):
        shutil.copy(path, data / "test/added" / path.parent.name)
    assert here("check", data, *tiny_options())["sets"]["added"]["train_overlap_count"] == 2
    shard = Workspace.shard

    def shard_and_delete_the_sources(*arguments):
        record = shard(*arguments)
        shutil.rmtree(data)
        return record

    monkeypatch.setattr(Workspace, "shard", shard_and_delete_the_sources)
    result = here("run", "--data", data, "--store", store, *tiny_options("train.epochs=12"))
    assert (result["stages"]["train"], result["stages"]["evaluate"]) == ("cached", "ran")
    for name, scores in finished.result["metrics"].items():
        assert result["metrics"][name] == pytest.approx(scores, abs=1e-5)
        assert result["sets"][name]["train_overlap_count"] == 0
    assert result["sets"]["added"]["train_overlap"] == ["scene_0_1", "scene_0_2"]
    unseen = result["metrics_without_overlap"]["added"]
    assert (result["metrics"]["added"]["images"], unseen["images"]) == (5, 3)
    assert f"{unseen['s_measure']:.4f}" in Path(result["report"]).read_text()


def test_evaluating_the_training_set_says_so(finished, scenes, tmp_path, capsys):
    data = shutil.copytree(scenes / "train", tmp_path / "data")
    result = here("evaluate", MODEL, "--data", data, "--store", finished.store)
    assert (result["sets"]["data"]["train_overlap_count"], result["metrics_without_overlap"]) == (30, {})
    summaries.run(result)
    assert "scores on its training data" in capsys.readouterr().out


def test_dropping_depth_scores_as_images_without_depth_do(model, scenes, tmp_path):
    data = shutil.copytree(scenes / "test/first", tmp_path / "data")
    command = ["evaluate", model, "--data", data, "--store", tmp_path / "store"]
    with_depth, dropped = (
        here(*command, *options)["metrics"]["data"] for options in ([], ["--drop-modality", "depth"])
    )
    assert dropped["mae"] != with_depth["mae"]
    missing = ["scene_1_3", "scene_1_4"]
    for name in missing:
        (data / f"depth/{name}.png").unlink()
    result = here(*command)
    assert (result["sets"]["data"]["without_depth"], result["metrics"]["data"]["images"]) == (missing, 11)
    assert here(*command, "--drop-modality", "depth")["metrics"]["data"] == pytest.approx(dropped)
    assert here("predict", model, data, "--out", tmp_path / "maps")["without_depth"] == missing
    assert here("score", tmp_path / "maps", data / "GT") == pytest.approx(result["metrics"]["data"], abs=1e-5)


def test_predict_and_score_agree_with_evaluate_on_rotated_images_with_void(model, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write_scenes(tmp_path / "data", 4, 3, (48, 64))
    for path in (tmp_path / "data").glob("*/*"):
        pixels = np.rot90(np.asarray(Image.open(path)))
        if path.parent.name == "GT":
            border = cv2.dilate(pixels, np.ones((3, 3), np.uint8)) > pixels
            pixels = np.where(border, 255, pixels > 0).astype(np.uint8)
        Image.fromarray(pixels).save(path, **({"exif": exif} if path.parent.name == "RGB" else {}))
    expected = here("evaluate", model, "--data", "data", cwd=tmp_path)["metrics"]["data"]
    assert expected["s_measure"] > 0.6
    here("predict", model, "data", "--out", "maps", cwd=tmp_path)
    assert here("score", "maps", "data/GT", cwd=tmp_path) == pytest.approx(expected, abs=1e-5)
    report = here("report", "maps", "--data", "data", cwd=tmp_path)
    assert report["methods"]["maps"]["data"] == pytest.approx(expected, abs=1e-5)


def test_check_previews_the_samples_and_replaces_no_other_file(scenes, tmp_path):
    result = here("check", scenes, "--preview", tmp_path / "sheet.png")
    assert result["sets"]["train"]["depth_encoding"] == "distance"
    assert Image.open(result["preview"]).width > 1000
    (tmp_path / "sheet.png").write_bytes(b"the user's")
    assert "did not write" in here("check", scenes, "--preview", tmp_path / "sheet.png", status=1)["error"]


def test_python_gives_the_same_map(finished, pair):
    assert_alike(load(MODEL, str(finished.store)).predict(*pair[:2]), pair[2])


def test_onnx_gives_the_same_maps_and_tells_no_one(finished, scenes, maps, tmp_path):
    prefix = watched(tmp_path / "calls") if can_watch() else []
    cmi_json("export", MODEL, "--store", finished.store, cwd=tmp_path, prefix=prefix)
    assert not prefix or contacts(tmp_path / "calls") == set()
    assert sys.prefix.encode() not in (tmp_path / "cminet.onnx").read_bytes()
    here("predict", "cminet.onnx", scenes / "test", "--out", "out", cwd=tmp_path)
    found = maps_in(tmp_path / "out")
    for name, expected in maps_in(maps).items():
        assert_alike(found[name], expected)


def test_ray_gives_the_same_maps(finished, scenes, maps, tmp_path):
    cmi_json("predict", MODEL, scenes / "test", "--out", tmp_path, "--store", finished.store, "--workers", 2)
    found = maps_in(tmp_path)
    for name, expected in maps_in(maps).items():
        assert_alike(found[name], expected)


def test_prediction_resumes_names_bad_files_and_replaces_nothing_of_the_users(model, scenes, tmp_path):
    data = shutil.copytree(scenes / "test/second", tmp_path / "data")
    command = ["predict", model, data / "RGB", "--depth", data / "depth", "--overlays", "--cutouts", "--out"]
    masks = maps_in(data / "GT")
    assert "cmi did not write it" in here(*command, data / "GT", status=1)["error"]
    np.testing.assert_equal(maps_in(data / "GT"), masks)

    (data / "depth/scene_2_1.png").write_bytes(b"junk")
    assert "scene_2_1.png is not an image" in here(*command, data / "out", status=1)["error"]
    shutil.copy(scenes / "test/second/depth/scene_2_1.png", data / "depth")
    assert here(*command, data / "out")["written"] == 1
    assert here(*command, data / "out", "--half")["written"] == 3
    assert here(*command, data / "out")["written"] == 3
    found = maps_in(data / "out")
    assert len(found) == 9
    assert found["overlays/scene_2_1.png"].shape == (48, 64, 3)
    assert np.array_equal(found["cutouts/scene_2_1.png"][..., 3], found["scene_2_1.png"])

    here(
        "predict",
        model,
        data / "RGB/scene_2_1.jpg",
        "--depth",
        data / "depth/scene_2_1.png",
        "--out",
        tmp_path / "one",
    )
    assert_alike(maps_in(tmp_path / "one")["scene_2_1.png"], found["scene_2_1.png"])


def test_prediction_keeps_corrections_and_leaves_no_stale_overlay(model, scenes, tmp_path):
    data, out = shutil.copytree(scenes / "test/second", tmp_path / "data"), tmp_path / "out"
    here("predict", model, data, "--out", out, "--overlays")
    shutil.copy(data / "GT/scene_2_0.png", out)
    for index in range(3):
        for role, suffix in (("RGB", "jpg"), ("depth", "png")):
            shutil.copy(
                scenes / f"test/first/{role}/scene_1_{index}.{suffix}",
                data / f"{role}/scene_2_{index}.{suffix}",
            )
    (data / "RGB/scene_2_2.jpg").write_bytes(b"junk")
    assert "scene_2_2.jpg" in here("predict", model, data, "--out", out, status=1)["error"]
    here("predict", model, scenes / "test/first", "--out", tmp_path / "expected", "--overlays")
    found, expected = maps_in(out), maps_in(tmp_path / "expected")
    assert not [name for name in found if "scene_2_2" in name]
    assert_alike(found["overlays/scene_2_1.png"], expected["overlays/scene_1_1.png"])

    shutil.copy(scenes / "test/second/RGB/scene_2_2.jpg", data / "RGB")
    result = here("predict", model, data, "--out", out, "--cutouts")
    assert (result["written"], result["kept"]) == (2, [str(out / "scene_2_0.png")])
    assert (out / "scene_2_0.png").read_bytes() == (data / "GT/scene_2_0.png").read_bytes()
    assert np.array_equal(maps_in(out)["cutouts/scene_2_0.png"][..., 3], found["scene_2_0.png"])


def test_prediction_takes_over_the_unedited_outputs_of_a_format_1_journal(model, scenes, tmp_path):
    old_map = np.zeros((48, 64), np.uint8)
    for index in range(3):
        (tmp_path / f"scene_2_{index}.png").write_bytes(encode_png(old_map))
    Image.fromarray(old_map + 1).save(tmp_path / "scene_2_1.png")
    (tmp_path / ".cmi-predictions").write_text(
        json.dumps({f"scene_2_{index}": "stamp" for index in range(3)})
    )
    os.utime(tmp_path / "scene_2_2.png", (time.time() + 5,) * 2)
    result = here("predict", model, scenes / "test/second", "--out", tmp_path)
    assert [Path(path).name for path in result["kept"]] == ["scene_2_1.png", "scene_2_2.png"]
    assert maps_in(tmp_path)["scene_2_0.png"].any()


def test_maps_are_not_matched_to_another_dataset_with_the_same_names(model, scenes, tmp_path):
    for name in ("first", "second"):
        for path in sorted((scenes / "test" / name).glob("*/*_[012].*")):
            target = tmp_path / "data" / name / path.parent.name / path.name.rpartition("_")[2]
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    here("predict", model, "data/first", "--out", "maps", cwd=tmp_path)
    assert here("score", "maps", "data/first/GT", cwd=tmp_path) == here(
        "score", "maps", "data/first", cwd=tmp_path
    )
    for command in (["score", "maps", "data/second/GT"], ["report", "maps", "--data", "data/second"]):
        assert "another dataset" in here(*command, cwd=tmp_path, status=1)["error"]
    error = here("report", "data/first/GT", "--data", "data", cwd=tmp_path, status=1)["error"]
    assert "both first and second" in error


@contextmanager
def serving(*arguments, path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process, url = start(*arguments, "--port", port), f"http://127.0.0.1:{port}"

    def answers():
        try:
            return requests.get(url + path, timeout=30).ok
        except requests.ConnectionError:
            return False

    try:
        wait_for(answers, process)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        sockets = [one for member in family for one in member.net_connections() if one.status == "LISTEN"]
        assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
        yield url
    finally:
        process.terminate()
        finish(process)


def test_http_gives_the_same_map_and_refuses_bad_requests(finished, pair):
    files = {"rgb": pair[0].read_bytes(), "depth": pair[1].read_bytes()}
    record = {name: base64.b64encode(contents).decode() for name, contents in files.items()}
    as_json = {"Content-Type": "application/json"}
    with serving("serve", MODEL, "--store", finished.store, path="/ping") as url:
        assert_alike(decode_prediction(requests.post(f"{url}/predict", files=files).content).pixels, pair[2])
        answer = requests.post(f"{url}/invocations", json={"dataframe_records": [record]}).json()
        assert_alike(decode_prediction(base64.b64decode(answer["predictions"][0]["map"])).pixels, pair[2])
        for path, request, status, cause in [
            ("predict", {"files": files | {"depth": b"junk"}}, 400, "depth is not an image"),
            ("predict", {"files": {"rgb": files["rgb"]}}, 400, "needs a depth map"),
            ("predict", {"files": {"depth": files["depth"]}}, 422, "rgb"),
            ("predict", {"data": {"rgb": str(pair[0]), "depth": str(pair[1])}}, 400, "rgb is not an image"),
            ("predict", {"data": bytes(65 << 20)}, 413, "64 MB"),
            ("predict", {"data": iter([b"x"])}, 411, "Content-Length"),
            ("predict", {"files": files, "headers": {"Host": "example.org"}}, 400, "host"),
            (
                "invocations",
                {"json": {"dataframe_records": [record | {"rgb": "AAAA"}]}},
                400,
                "rgb is not an image",
            ),
            ("invocations", {"json": {"dataframe_records": [{"rgb": record["rgb"]}]}}, 400, "depth"),
            ("invocations", {"json": {"dataframe_records": [record | {"depth": None}]}}, 400, "depth"),
            ("invocations", {"data": "{", "headers": as_json}, 400, "JSON"),
            ("invocations", {"data": "[" * 100_000, "headers": as_json}, 400, "nested"),
            ("invocations", {"data": "a,b"}, 415, "application/json"),
        ]:
            response = requests.post(f"{url}/{path}", **request)
            assert (response.status_code, cause in response.text) == (status, True), response.text[:500]


def test_mlflow_alone_loads_the_model_without_pickle_or_this_package(finished, pair, tmp_path):
    [stored] = finished.store.glob("artifacts/**/MLmodel")
    assert not [path for path in stored.parent.rglob("*") if path.suffix in (".pkl", ".pt", ".pth")]
    code = f"""
import sys
sys.path.append({site.getsitepackages()[0]!r})
import mlflow, pandas
model = mlflow.pyfunc.load_model({str(stored.parent)!r})
row = {{"rgb": open({str(pair[0])!r}, "rb").read(), "depth": open({str(pair[1])!r}, "rb").read()}}
open("map.png", "wb").write(model.predict(pandas.DataFrame([row]))["map"][0])
print(sys.modules["cmi"].__file__, "ray" in sys.modules)
"""
    # Without `site`, Python does not see the checkout that is installed in this environment.
    variables = {"MLFLOW_ALLOW_PICKLE_DESERIALIZATION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    done = subprocess.run(
        [sys.executable, "-S", "-c", code], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.stdout.strip() == f"{stored.parent}/code/cmi/__init__.py False", done.stderr
    assert_alike(maps_in(tmp_path)["map.png"], pair[2])


@pytest.mark.slow
def test_the_ui_shows_this_stores_model(finished):
    with serving("ui", "--store", finished.store, path="/health") as url:
        found = requests.get(f"{url}/api/2.0/mlflow/registered-models/search").json()
    assert [model["name"] for model in found["registered_models"]] == ["cminet"]


def test_a_report_compares_models_and_maps_and_keeps_names_as_text(finished, scenes, maps, tmp_path):
    hostile = "=1+1 <img src=x onerror=alert(1)> $\\x_"
    shutil.copytree(scenes / "test/first", tmp_path / "data/COME-E")
    shutil.copytree(maps / "first", tmp_path / hostile / "COME-E")
    result = here("report", MODEL, hostile, "--data", "data", "--store", finished.store, cwd=tmp_path)
    for method in (MODEL, hostile):
        assert result["methods"][method]["COME-E"] == pytest.approx(
            finished.result["metrics"]["first"], abs=1e-5
        )
    page = (tmp_path / "report.html").read_text()
    assert html.escape(hostile) in page
    assert "CMINet (published)" in page
    assert page.count("<img ") == page.count('<img src="data:image/') == 1 + 2 * 6 + 1
    assert f"'{hostile}" in (tmp_path / "report-scores.csv").read_text()
    assert {Path(table).suffix for table in result["tables"]} == {".csv", ".md", ".tex"}


def test_a_report_defaults_to_the_latest_model_on_its_own_data(finished, tmp_path):
    result = here("report", "--store", finished.store, cwd=tmp_path)
    assert result["methods"] == {"models:/cminet/1": finished.result["metrics"]}
