import json
import shutil

import cv2
import numpy as np
import pytest

from cmi.data.discover import discover
from cmi.data.survey import survey
from cmi.errors import UserError
from cmi.export import export_onnx
from cmi.metrics.saliency import score_image
from cmi.prediction import Predictor
from tests.support import encoded, scene, tiny_config, trained_model


def test_a_map_has_the_photos_size_and_ignores_the_depths_units(model):
    predictor = Predictor.load(model)
    rgb, depth, mask = scene(77, (50, 90))
    depth = (depth[::2, ::2] // 24).astype(np.uint8)
    found = predictor.predict(encoded(rgb), encoded(depth))
    assert (found.shape, found.dtype) == ((50, 90), np.uint8)
    assert score_image(found, mask).values["s_measure"] > 0.7
    for variant in (255 - depth, depth.astype(np.uint16) * 257):
        assert cv2.absdiff(predictor.predict(encoded(rgb), encoded(variant)), found).max() <= 1


def test_a_frame_is_read_as_the_models_training_set_was(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    description = json.loads((copy / "cminet.json").read_text())
    assert description["input_format"]["depth_encodings"] == {"raw uint16 PNG": {"*": "distance"}}
    description["input_format"]["depth_encodings"] = {"raw uint16 PNG": {"*": "inverse_depth"}}
    (copy / "cminet.json").write_text(json.dumps(description))
    rgb, depth, _ = scene()
    expected = Predictor.load(model).predict(encoded(rgb), encoded(depth))
    predictor = Predictor.load(copy)
    assert cv2.absdiff(predictor.predict(encoded(rgb), encoded(9000 - depth)), expected).max() <= 1
    overridden = predictor.with_depth_encoding("distance").predict(encoded(rgb), encoded(depth))
    assert cv2.absdiff(overridden, expected).max() <= 1


def test_a_model_without_an_input_format_reads_raw_depth_as_distance(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    description = json.loads((copy / "cminet.json").read_text())
    del description["input_format"]
    (copy / "cminet.json").write_text(json.dumps(description))
    rgb, depth, mask = (np.flipud(one) for one in scene(shape=(32, 32)))
    nearness = Predictor.load(copy).prepare(encoded(rgb), encoded(depth)).second
    assert nearness[mask > 0].min() > nearness[mask == 0].max()


def test_half_precision_is_used_only_on_request_and_changes_little(model, monkeypatch):
    monkeypatch.setattr("cmi.inference.fastest_precision", lambda device: "bf16")
    files = list(map(encoded, scene()[:2]))
    full, half = Predictor.load(model).predict(*files), Predictor.load(model, half=True).predict(*files)
    assert 0 < cv2.absdiff(full, half).mean() < 2


def test_maps_are_not_stretched(model):
    flat = Predictor(
        Predictor.load(model).config, lambda _: np.linspace(0, 0.2, 1024, dtype="f").reshape(1, 32, 32)
    )
    assert flat.predict(*map(encoded, scene()[:2])).max() == 51


def test_bad_input_is_named(model, tmp_path):
    predictor = Predictor.load(model)
    with pytest.raises(UserError, match="distance or inverse_depth"):
        predictor.with_depth_encoding("near")
    with pytest.raises(UserError, match="needs a depth map"):
        predictor.predict(encoded(scene()[0]))
    with pytest.raises(UserError, match=r"gone\.png cannot be read"):
        predictor.predict(encoded(scene()[0]), tmp_path / "gone.png")


def test_damaged_and_newer_models_are_refused(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / "weights.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match="damaged"):
        Predictor.load(copy)
    with pytest.raises(UserError, match="not an ONNX model"):
        Predictor.load(copy / "cminet.json")
    (copy / "cminet.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="Upgrade cmi"):
        Predictor.load(copy)


def test_an_rgb_only_model_trains_predicts_and_exports_without_depth(scenes, tmp_path):
    data = shutil.copytree(scenes / "train", tmp_path / "data", ignore=shutil.ignore_patterns("depth"))
    config = tiny_config("model.streams=rgb", "data.size=40")
    assert (
        survey(discover(data, roles_needed=config.roles_needed), config.data, tmp_path / "shards").problems
        == []
    )
    folder = trained_model(config, tmp_path / "shards", tmp_path)
    export_onnx(folder, tmp_path / "rgb.onnx")
    maps = [
        Predictor.load(one).predict(data / "RGB/scene_0_0.jpg") for one in (folder, tmp_path / "rgb.onnx")
    ]
    assert maps[0].shape == (48, 64)
    assert cv2.absdiff(*maps).max() <= 1


@pytest.mark.slow
def test_a_transformer_exports_with_attention_in_several_strips(shards, tmp_path, monkeypatch):
    monkeypatch.setattr("cmi.models.blocks._STRIP", 100)
    folder = trained_model(tiny_config("model.backbone=test_vit", "train.max_steps=3"), shards, tmp_path)
    assert export_onnx(folder, tmp_path / "model.onnx") < 1e-4
    assert Predictor.load(tmp_path / "model.onnx").input_format == Predictor.load(folder).input_format


def test_an_export_that_disagrees_is_not_kept(shards, tmp_path, monkeypatch):
    folder = trained_model(tiny_config("model.streams=joined", "train.max_steps=1"), shards, tmp_path)
    monkeypatch.setattr("cmi.onnx_model.DEPTH_MAX", 100)
    with pytest.raises(UserError, match="differs from torch"):
        export_onnx(folder, tmp_path / "out/model.onnx")
    assert list((tmp_path / "out").iterdir()) == []
