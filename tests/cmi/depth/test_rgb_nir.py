import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.metrics import structural_similarity

from cmi.config.training import NirConfig
from cmi.data.discover import discover
from cmi.data.images import BadImage
from cmi.data.stereo_scenes import draw_nir_scene
from cmi.data.survey import survey
from cmi.depth import losses
from cmi.depth.evaluation import compute_match, count_errors, error_scores
from cmi.depth.files import decode_disparity, decode_keypoints, decode_materials, decode_nir
from cmi.depth.guess import edge_directions
from cmi.depth.layout import PAIR
from cmi.depth.networks import CrossSpectral, Hourglass, Prediction, normalise
from cmi.depth.pairs import PairReader
from cmi.models.cost_volume import correlate
from cmi.models.filters import local_mean
from cmi.recipes import load_config
from cmi.training.optimiser import learning_rate
from tests.support import encoded, tiny_config

SMALL = NirConfig(channels=4, stages=4)


def test_preprocessing_is_the_supplements():
    image = torch.full((1, 10, 10), 2, dtype=torch.uint8)
    image[0, 0, :3] = torch.tensor([255, 12, 0])
    factor = 0.5 / ((1 + 10 / 253) / 100 + 0.001)
    normalised, found = normalise(image)
    assert found.item() == pytest.approx(factor)
    assert normalised[0, 0, 0, :4].tolist() == pytest.approx([5, factor * 10 / 253, 0, 0])


@settings(max_examples=25)
@given(height=st.integers(16, 40), width=st.integers(32, 71), seed=st.integers(0, 99), training=st.booleans())
def test_mirroring_the_translations_input_mirrors_its_output(height, width, seed, training):
    torch.manual_seed(seed)
    network = CrossSpectral(tiny_config("task=rgb_nir")).translation.double().train(training)
    images = torch.rand(2, 3, height, width, dtype=torch.double)
    for straight, mirrored in zip(network(images), network(images.flip(3)), strict=True):
        assert (straight - straight.flip(3)).abs().max() > 1e-5
        torch.testing.assert_close(mirrored.flip(3), straight)


def test_ordinary_kernels_lack_that_property():
    network, images = Hourglass(3, 3, 1, 1, SMALL, symmetric=False).eval(), torch.rand(1, 3, 32, 33)
    assert not torch.allclose(network(images.flip(3))[0].flip(3), network(images)[0], atol=1e-2)


def test_the_papers_network_and_schedule():
    config = load_config("paper", ["task=rgb_nir"])
    with torch.device("meta"):
        model = CrossSpectral(config)
        disparities, weights, _ = model(
            torch.zeros(2, 3, 429, 582), torch.zeros(2, 1, 429, 582), torch.ones(2, 2)
        )
    sizes = [(429 >> scale, 582 >> scale) for scale in range(4)]
    assert [one.shape[1:] for one in disparities + weights] == [(n, *size) for n in (2, 3) for size in sizes]
    assert [stage[0][0].out_channels for stage in model.disparity.down] == [32, 64, 128, 256, 512, 512, 512]
    assert [block[0].out_channels for block in model.disparity.up][::-1] == [512, 512, 256, 128, 64, 32, 16]
    rates = [learning_rate(config.train, epoch, config.train.epochs) for epoch in (15, 16, 32)]
    assert rates == pytest.approx([5e-5, 1e-5, 2e-6])


@given(seed=st.integers(0, 99), low=st.integers(-5, 0), high=st.integers(0, 5))
def test_the_cost_volume_is_the_product_of_shifted_maps(seed, low, high):
    torch.manual_seed(seed)
    first, second = torch.randn(2, 2, 3, 4, 9)
    padded = F.pad(second, (5, 5))
    expected = [(first * padded[..., 5 + shift : 14 + shift]).sum(dim=1) for shift in range(low, high + 1)]
    torch.testing.assert_close(correlate(first, second, low, high), torch.stack(expected, dim=1))


@given(seed=st.integers(0, 99))
def test_warping_is_bilinear_and_zero_outside(seed):
    torch.manual_seed(seed)
    maps, shift = torch.rand(2, 2, 5, 12), torch.randn(2, 1, 5, 12) / 2
    grid = F.affine_grid(torch.eye(2, 3).expand(2, 2, 3), [2, 1, 5, 12], align_corners=False)
    grid[..., 0] += 2 * shift[:, 0]
    torch.testing.assert_close(losses.warp(maps, shift), F.grid_sample(maps, grid, align_corners=False))


def test_alignment_is_ssim_and_the_difference():
    first, second = torch.rand(2, 1, 1, 12, 14, dtype=torch.double)
    pair = first[0, 0].numpy(), second[0, 0].numpy()
    _, ssim = structural_similarity(*pair, win_size=5, data_range=1, use_sample_covariance=False, full=True)
    expected = 0.85 * np.pad((1 - ssim[2:-2, 2:-2]) / 2, 2) + 0.15 * np.abs(pair[0] - pair[1])
    assert losses.misalignment(first, second)[0, 0].numpy() == pytest.approx(expected)


def test_roughness_is_damped_by_the_sobel_gradient():
    ramp = torch.arange(5.0).expand(1, 1, 5, 5)
    assert losses.roughness(2 * ramp, 0.1 * ramp)[0, 0, 2].tolist() == pytest.approx(
        [0, *[2 * np.exp(-0.8)] * 3, 0]
    )


def test_confidence_moves_only_the_less_trusted_neighbour():
    disparity = torch.tensor([0.0, 0.5, 1]).repeat(1, 1, 3, 1).requires_grad_()
    value = losses.trusting_roughness(disparity, torch.tensor([0.0, 1, 1]).expand(1, 1, 3, 3))
    torch.testing.assert_close(value, losses.roughness(disparity, torch.zeros(1, 1, 3, 3)))
    value[0, 0, 1].sum().backward()
    assert disparity.grad[0, 0, 1].tolist() == pytest.approx([-0.5, 0, 0], abs=1e-6)


def terms_at(pixels, material=None):
    """Of a pair whose true disparity is 3 px, and the two networks' outputs."""
    torch.manual_seed(0)
    scene = F.interpolate(torch.rand(1, 1, 8, 17), (32, 67), mode="bilinear")
    disparity = (torch.rand(1, 2, 32, 64) / 1e4 + pixels / 64).requires_grad_()
    weights = torch.full((1, 3, 32, 64), 0.3, requires_grad=True)
    materials = (
        None
        if material is None
        else torch.eye(8)[material].view(-1, 8).mean(dim=0).view(1, 1, 8, 1, 1).expand(1, 2, 8, 4, 4)
    )
    rgb, nir = scene[..., :64].expand(1, 3, 32, 64), scene[..., 3:]
    return (
        losses.pair_losses(Prediction([disparity], [weights]), rgb, nir, 1, materials, SMALL),
        disparity,
        weights,
    )


def test_alignment_is_least_at_the_true_disparity():
    assert np.argmin([terms_at(pixels)[0]["alignment"].item() for pixels in range(-3, 7)]) - 3 == 3


def test_each_term_trains_one_network():
    terms, *outputs = terms_at(2, material=[0, 3])
    for name, term in terms.items():
        gradients = torch.autograd.grad(term.sum(), outputs, retain_graph=True, materialize_grads=True)
        assert [bool(one.any()) for one in gradients] == [name != "translation", name == "translation"]


def test_lights_and_glass_are_smoothed_and_not_aligned():
    plain, common, light, glass, glossy = (terms_at(2, material)[0] for material in (None, 0, 1, 2, 3))
    torch.testing.assert_close(common, plain | {"materials": torch.zeros(1)})
    assert light["alignment"] == glass["alignment"] == 0 < glossy["alignment"] == plain["alignment"]
    ratios = [(one["materials"] / glossy["materials"]).item() for one in (light, glass)]
    assert ratios == pytest.approx([3000 / 80, 1000 / 80], rel=1e-3)


def saved(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


@pytest.fixture
def pitts(tmp_path):
    keypoints = "0.25 0.5 0.03125 0\r\n1 1 0.0625 0\r\n0.5 0.25 0.109375 2\r\n"
    for seed, collection in enumerate(["20170221_1357", "20170222_0951", "20170224_0742"]):
        rgb, nir, *_ = draw_nir_scene(np.random.default_rng(seed), (48, 64))
        glass = np.eye(8)[2][:, None, None] * np.ones((8, 6, 8))
        files = {
            "RGBResize.png": encoded(rgb),
            "NIRResize.png": encoded(nir),
            "Material.npz": saved(np.savez, rgb=glass, nir=np.roll(glass, 1, axis=0)),
            "Keypoint.txt": keypoints.encode("utf-8-sig"),
        }
        for name, data in files.items():
            path = tmp_path / "data" / collection / name.partition(".")[0] / f"220951_000457_{name}"
            path.parent.mkdir(parents=True)
            path.write_bytes(data)
        (tmp_path / "lists").mkdir(exist_ok=True)
        (tmp_path / "lists" / f"{collection}.txt").write_text(f"{collection} 220951_000457 100 400 1.5 2\n\n")
    return tmp_path


def test_pittsstereo_is_read_and_scored_as_published(pitts, tmp_path_factory):
    layout, shards = discover(pitts, roles_needed=PAIR), tmp_path_factory.mktemp("pitts")
    assert [(one.split, len(one.samples)) for one in layout.sets] == [("train", 1), ("test", 2)]
    assert survey(layout, tiny_config("task=rgb_nir").data, shards).problems == []
    reader = PairReader(shards, "test")
    assert reader[0].camera.tolist() == [100, 400, 1.5, 2]
    assert reader[0].materials.argmax(axis=1)[:, 0, 0].tolist() == [2, 3]
    truth = reader.truth(0)
    assert [one.tolist() for one in truth[1:]] == [[23, 47, 11], [15, 63, 31], [2, 4, 7], [0, 0, 2]]
    scores = error_scores(count_errors(np.zeros((48, 64)), truth))
    assert (scores["common/rmse"], scores["glass/rmse"]) == pytest.approx((10**0.5, 7))
    assert (scores["rmse"], scores["bad_3"], scores["bad_5"]) == pytest.approx(((10**0.5 + 7) / 2, 75, 50))


def test_a_bad_list_and_a_lone_view_are_named(pitts):
    (pitts / "lists/20170221_1357.txt").write_text("20170221_1357 220951_000457 0 400")
    next(pitts.glob("data/20170224_0742/NIRResize/*")).unlink()
    first, second = map(str, discover(pitts, roles_needed=PAIR).problems)
    assert "20170221_1357.txt needs, on line 1" in first
    assert "has no NIR view" in second


@pytest.mark.parametrize(
    "paths",
    [
        "rgb/a.png nir/a.png",
        "left/a.jpg right/a.png",
        "a_RGB.png a_NIR.png",
        "rgb_nir/a/left.png rgb_nir/a/right.png",
    ],
)
def test_plain_folders_of_pairs(paths, tmp_path):
    for path in paths.split():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    [found] = discover(tmp_path, roles_needed=PAIR).sets
    assert (found.split, [(one.name, *one.files.values()) for one in found.samples]) == (
        "train",
        [("a", *paths.split())],
    )


@pytest.mark.parametrize(
    ("decode", "data", "message"),
    [
        (decode_nir, encoded(draw_nir_scene(np.random.default_rng(0), (48, 64))[0]), "is coloured"),
        (decode_materials, saved(np.savez, rgb=np.zeros((8, 2, 2))), "rgb and nir"),
        (
            decode_materials,
            saved(np.savez, rgb=np.full((8, 2, 2), 255), nir=np.zeros((8, 2, 2))),
            "up to 255",
        ),
        (decode_disparity, saved(np.save, np.array([{}])), "array of numbers"),
        (
            decode_disparity,
            saved(np.save, np.zeros((4, 4))).replace(b"(4, 4), }    ", b"(9999,9999),}"),
            "between",
        ),
        (decode_keypoints, b"100 200 3 0", "shares of the size"),
    ],
    ids=["swapped", "one view", "levels", "pickle", "huge", "pixels"],
)
def test_a_bad_file_is_refused(decode, data, message):
    with pytest.raises(BadImage, match=message):
        decode(data)


@pytest.mark.parametrize("seed", range(3))
def test_match_prefers_the_true_disparity_to_noisier_and_blurrier_maps(seed):
    rgb, nir, truth = draw_nir_scene(np.random.default_rng(seed), (120, 160))[:3]
    left, right = (normalise(torch.from_numpy(view[None]))[0] for view in (rgb, nir))
    truth = torch.tensor(truth, dtype=torch.float32)[None, None] / 160
    offsets = torch.arange(-2, 2.1, 0.5) / 160
    ours, theirs = edge_directions(left), edge_directions(right)
    volume = torch.cat(
        [(ours * losses.warp(theirs, -truth - one)).sum(1, keepdim=True) for one in offsets], 1
    )
    # Each of these aligns the edges better than the truth does, by fitting noise in a window.
    overfitted = [truth + offsets[local_mean(volume, side).argmax(1, keepdim=True)] for side in (3, 5, 9, 15)]
    noisy = truth + torch.randn(truth.shape, generator=torch.Generator().manual_seed(seed)) / 800
    for other in (*overfitted, noisy, local_mean(truth, 9), truth * 0):
        assert compute_match(left, right, other) < compute_match(left, right, truth)
