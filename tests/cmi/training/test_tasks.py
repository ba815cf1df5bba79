import shutil

import numpy as np
import pytest
import torch

from cmi.config.training import LossConfig, ScribbleConfig
from cmi.data import images
from cmi.data.discover import discover
from cmi.data.stereo_scenes import draw_stereo_scene
from cmi.data.survey import survey
from cmi.export import export_onnx
from cmi.files import read_json
from cmi.losses.saliency import map_losses
from cmi.losses.scribble import incoherence, scribble_losses, smoothness
from cmi.metrics.saliency import score_image, score_strokes
from cmi.models.cost_volume import StereoDepth
from cmi.prediction import Predictor
from cmi.training import files
from tests.support import encoded, scene, task_config, trained_model, two_views


def test_unlabelled_pixels_give_no_gradient_and_an_unlabelled_batch_a_finite_loss():
    logits, mask = torch.randn(2, 3, 16, 16, requires_grad=True), torch.rand(2, 2, 16, 16).round()
    mask[1, 1] = 0
    losses = map_losses(logits, mask, LossConfig(iou_weight=1, boundary_weight=5))
    losses.sum().backward()
    assert torch.equal(logits.grad != 0, mask[:, 1:].expand_as(logits) > 0)
    assert not losses[1].any()
    rgb, config = torch.rand(2, 3, 16, 16), ScribbleConfig(coherence_weight=1)
    terms = scribble_losses(logits, rgb, rgb[:, :1], 0 * mask, config, torch.ones(()))
    assert all(term.isfinite().all() for term in terms.values())


def test_a_mask_with_no_gaps_gives_the_full_loss():
    logits, mask, config = torch.randn(2, 4, 16, 16), torch.rand(2, 1, 16, 16), LossConfig(iou_weight=1)
    known = torch.cat([mask, torch.ones_like(mask)], dim=1)
    torch.testing.assert_close(map_losses(logits, known, config), map_losses(logits, mask, config))


@pytest.mark.parametrize("penalty", [smoothness, lambda maps, grey: incoherence(maps, 10 * grey)])
def test_a_map_may_change_where_the_photo_does(penalty):
    step = (torch.arange(56) > 20).float().expand(1, 1, 56, 56)
    assert penalty(step, step) < 0.2 * penalty(step.roll(9, 3), step)


def test_stroke_accuracy_weighs_both_classes_alike_and_ignores_the_rest():
    strokes = np.array([[[255, 255], [0, 255], [0, 255], [0, 255], [128, 0]]], np.uint8)
    assert score_strokes(np.array([[51, 0, 0, 0, 99]], np.uint8), strokes).values == {"stroke_accuracy": 0.6}


@pytest.mark.parametrize("task", ["scribble", "polygon"])
def test_weak_labels_teach_the_whole_object_with_no_training_mask_read(
    task, task_data, scenes, tmp_path, monkeypatch
):
    data, config = tmp_path / "data", task_config(task, "train.epochs=20")
    shutil.copytree(task_data(task), data)
    for folder in ("GT", "instances", "votes/one"):
        shutil.copytree(scenes / "train/GT", data / "train" / folder)
    read, read_file = [], images.read_file
    monkeypatch.setattr(images, "read_file", lambda path: read.append(path) or read_file(path))
    assert (
        survey(discover(data, roles_needed=config.roles_needed), config.data, tmp_path / "shards").problems
        == []
    )
    model = Predictor.load(trained_model(config, tmp_path / "shards", tmp_path))
    assert {path.parent.name for path in read if "train" in path.parts} == {
        "RGB",
        "depth",
        f"derived_{task}s",
    }
    halved = Predictor.load(tmp_path / files.MODEL, half=True).predict(*map(encoded, scene()[:2]))
    assert np.abs(halved / 255 - model.predict(*map(encoded, scene()[:2])) / 255).mean() < 0.02
    unseen = [scene(seed) for seed in range(100, 110)]
    scores = [score_image(model.predict(encoded(rgb), encoded(depth)), mask) for rgb, depth, mask in unseen]
    assert np.mean([image.values["s_measure"] for image in scores]) > 0.7


@pytest.mark.parametrize(("far", "near", "rise"), [(-8, -2, 0), (-4, 6, 3), (2, 10, -2)])
def test_the_cost_volume_finds_both_signs_despite_a_vertical_offset(far, near, rise):
    torch.manual_seed(0)
    left, right, truth = two_views(0, far, near)
    views = (
        torch.from_numpy(view).permute(2, 0, 1)[None] / 255 for view in (right, np.roll(left, rise, axis=0))
    )
    found = StereoDepth(200, 0.08, 0.02).disparity(*views)[0, 0].detach().numpy()
    on_object = np.roll(truth, -near, axis=1)[::2, ::2] == near
    assert (np.median(found[~on_object]), np.median(found[on_object])) == pytest.approx((far, near), abs=0.5)


def test_a_stereo_model_uses_the_left_view_in_torch_and_in_onnx(task_shards, tmp_path):
    folder = trained_model(task_config("stereo", "train.epochs=10"), task_shards("stereo"), tmp_path)
    export_onnx(folder, tmp_path / "model.onnx")
    model, found = Predictor.load(tmp_path / "model.onnx"), []
    for seed in range(100, 110):
        right, left, mask = draw_stereo_scene(np.random.default_rng(seed), (120, 160))
        maps = [model.predict(encoded(right), left=encoded(other)) for other in (left, right)]
        found.append([score_image(one, mask).values["s_measure"] for one in maps])
    with_parallax, without = np.mean(found, axis=0)
    assert with_parallax > without + 0.15


def test_rgb_nir_learns_with_no_depth_labels(task_shards, tmp_path):
    def last_point(*settings):
        folder = tmp_path / settings[0]
        trained_model(task_config("rgb_nir", *settings), task_shards("rgb_nir"), folder)
        return read_json(folder / files.SUMMARY)["history"][-1][1]

    before, after = last_point("train.max_steps=1", "train.lr=1e-9"), last_point("train.epochs=25")
    assert after["val/bad_1"] < 0.7 * before["val/bad_1"]
    assert after["val/match"] > before["val/match"]
    assert after["loss/materials"] > 0 == before["loss/materials"]
