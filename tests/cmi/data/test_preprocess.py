import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cmi.data.inputs import prepare
from cmi.data.preprocess import normalise_depth
from cmi.errors import UserError
from tests.support import encoded, scene


def difference(first, second):
    return np.abs(first.astype(float) - second) / 65535


@given(seed=st.integers(0, 999), size=st.integers(32, 90))
def test_depth_is_the_same_in_any_units_and_either_encoding(seed, size):
    depth = (scene(seed)[1] // 24).astype(np.uint8)
    expected = normalise_depth(depth, size)
    assert difference(normalise_depth(255 - depth, size, "inverse_depth"), expected).max() < 1e-3
    for variant in (depth.astype(np.uint16) * 257, depth.astype(np.uint16) + 9000, depth / 50):
        assert difference(normalise_depth(variant, size), expected).max() < 1e-3


def test_near_comes_out_bright():
    _, depth, mask = scene(shape=(64, 64))
    normalised = normalise_depth(depth, 64)
    assert normalised[mask > 0].min() > normalised[mask == 0].max()


def test_a_narrow_16_bit_range_keeps_its_levels():
    depth = np.tile(np.arange(40_000, 40_512, dtype=np.uint16)[:, None], 512)
    assert len(np.unique(normalise_depth(depth, 512))) == 512


@given(seed=st.integers(0, 999), size=st.sampled_from([48, 160]))
def test_holes_are_filled_from_their_surroundings(seed, size):
    depth = scene(seed, (120, 160))[1]
    holed = np.where(np.random.default_rng(seed).random(depth.shape) < 0.05, 0, depth)
    holed[5:15, 5:25] = 0
    assert difference(normalise_depth(holed, size), normalise_depth(depth, size)).mean() < 0.02


HOLE_MARKERS = [
    *((np.uint16, marker) for marker in (0, 65535)),
    *((np.float32, marker) for marker in (0, np.nan, np.inf, -np.inf, 1e10)),
    (np.uint8, 0),
]


@settings(max_examples=50)
@given(
    seed=st.integers(0, 999),
    marker=st.sampled_from(HOLE_MARKERS),
    top=st.integers(1, 30),
    left=st.integers(1, 30),
    height=st.integers(1, 32),
    width=st.integers(1, 32),
    encoding=st.sampled_from(["distance", "inverse_depth"]),
)
def test_a_hole_is_never_nearer_than_its_surroundings(seed, marker, top, left, height, width, encoding):
    depth = scene(seed, (64, 64))[1] // (24 if marker[0] == np.uint8 else 1)
    depth = (depth if encoding == "distance" else depth.max() + depth.min() - depth).astype(marker[0])
    hole = np.zeros((64, 64), np.uint8)
    hole[top : top + height, left : left + width] = 1
    depth[hole > 0] = marker[1]
    nearness = normalise_depth(depth, 64, encoding)
    surroundings = nearness[cv2.dilate(hole, np.ones((3, 3))) > hole]
    assert nearness[hole > 0].max() <= surroundings.max()
    assert nearness[hole > 0].mean() <= surroundings.mean()
    assert np.ptp(nearness[hole == 0]) == 65535


def test_zero_is_the_nearest_level_of_a_min_max_normalised_map():
    radius = np.hypot(*np.mgrid[-32:32, -32:32])
    smooth, layered = (6 * (radius - 8)).clip(0, 255), 28 * (radius // 6)
    for depth in (smooth, layered):
        assert normalise_depth(depth.astype(np.uint8), 64)[32, 32] == 65535


@pytest.mark.parametrize("fraction", [0.001, 0.008, 0.03, 0.08])
def test_far_outliers_do_not_flatten_the_scene(fraction):
    depth = scene(shape=(64, 64))[1]
    is_outlier = np.random.default_rng(0).random(depth.shape) < fraction
    nearness = normalise_depth(np.where(is_outlier, 60_000, depth).astype(np.uint16), 64)
    assert np.ptp(np.percentile(nearness[~is_outlier], (1, 99))) > 0.55 * 65535
    assert nearness[is_outlier].max() < nearness[~is_outlier].min()


@pytest.mark.parametrize("offset", [-800, 800])
def test_an_object_within_the_outer_percentile_stands_out(offset):
    depth = np.random.default_rng(0).normal(3000, 5, (128, 128))
    depth[60:68, 60:68] += offset
    nearness = normalise_depth(depth.astype(np.uint16), 128).astype(int) * -np.sign(offset)
    assert nearness[60:68, 60:68].min() > np.percentile(nearness[:50], 99) + 0.1 * 65535


def test_a_sparse_map_is_made_dense():
    _, depth, mask = scene(shape=(128, 128))
    sparse = depth * (np.random.default_rng(0).random(depth.shape) < 0.05)
    errors = difference(normalise_depth(sparse, 64), normalise_depth(depth, 64))
    assert np.median(errors) < 0.1
    assert errors[mask[::2, ::2] > 0].min() < 0.05


def test_a_sky_of_zeros_is_the_farthest():
    depth = np.tile(np.linspace(1, 120, 64)[:, None], 64).astype(np.uint8)
    depth[:20], depth[10:50, 25:40] = 0, 250
    normalised = normalise_depth(depth, 64, "inverse_depth")
    assert normalised[5, 32] == 0
    assert normalised[12, 32] == 65535


def test_flat_and_two_level_depth():
    mask = scene(shape=(64, 64))[2]
    for value in (np.uint8(77), np.uint8(0), np.uint16(65535), np.float32("nan")):
        assert not normalise_depth(np.full((50, 70), value), 32).any()
    assert np.array_equal(normalise_depth(255 - mask, 64) > 0, mask > 0)
    assert np.array_equal(normalise_depth(mask, 64, "inverse_depth") > 0, mask > 0)


def test_depth_follows_a_turned_photo_however_it_was_made():
    rgb, depth, _ = scene()
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = encoded(np.rot90(rgb), exif=exif)
    clean = prepare(encoded(rgb), encoded(depth), 32)
    for data in (encoded(depth), encoded(np.rot90(depth)), encoded(np.rot90(depth), exif=exif)):
        inputs = prepare(turned, data, 32)
        assert np.array_equal(inputs.rgb, clean.rgb)
        assert np.array_equal(inputs.second, clean.second)
        assert inputs.shape == (48, 64)
    with pytest.raises(UserError, match="rotated by 90"):
        prepare(encoded(rgb), encoded(np.rot90(depth)), 32)
