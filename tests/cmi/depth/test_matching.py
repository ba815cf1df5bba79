from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.depth import bad, channels, knocked, scenes
from cmi.data.depth_files import decode_depth
from cmi.data.input_format import InputFormat
from cmi.depth.alignment import Unmatched
from cmi.depth.dense import fill
from cmi.depth.maps import as_npy, as_png
from cmi.depth.matching import disparity
from tests.support import encoded, here, two_views


@settings(max_examples=12)
@given(
    seed=st.integers(0, 99),
    far=st.integers(-25, 10),
    degrees=st.floats(-3, 3),
    down=st.floats(-8, 8),
    zoom=st.floats(0.98, 1.02),
)
def test_it_keeps_the_horizontal_displacement_of_views_out_of_line(seed, far, degrees, down, zoom):
    left, right, truth = knocked(two_views(seed, far, far + 14), degrees, down, zoom=zoom)
    found = disparity(left, right)
    assert found.dtype == np.float32
    assert np.isfinite(found).all()
    assert bad(found, truth, 1.5) < 10


def test_the_right_views_map_has_the_object_where_that_view_does():
    left, right, truth = two_views(0, -6, 12)
    expected = np.where(np.roll(truth, -12, axis=1) == 12, 12, -6)
    assert bad(disparity(left, right, "right"), expected, 1) < 3 < bad(truth, expected)


def test_levelling_takes_out_the_slope_of_a_rotation():
    left, right, truth = knocked(two_views(0, 0, 12), 3, 0, exact=False)
    assert (
        bad(disparity(left, right, level=True), truth, 1.5) < 8 < 40 < bad(disparity(left, right), truth, 1.5)
    )


def test_disparity_is_in_the_pixels_of_its_own_view_at_any_size():
    left, right, truth = two_views(0, -6, 12)
    large, other = (cv2.resize(view, None, fx=k, fy=k) for view, k in ((left, 5), (right, 2)))
    assert bad(disparity(large, other), 5 * np.kron(truth, np.ones((5, 5))), 4) < 8


def test_an_object_may_swap_dark_and_bright():
    left, right, truth = two_views(0, 0, 12)
    left = np.where((truth == 12)[..., None], 255 - left, left)
    assert np.median(disparity(left, right)[truth == 12]) == pytest.approx(12, abs=0.3)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (two_views(1, 0, 5)[1], "too few features"),
        (np.full((150, 200, 3), 90, np.uint8), "too few features"),
        (two_views(0, 0, 5)[1][::-1].copy(), "too few features"),
        (two_views(0, 0, 5)[1][:, :150], "different proportions"),
        (np.zeros((3, 4, 3), np.uint8), "a side below"),
    ],
    ids=["another scene", "blank", "upside down", "cropped", "tiny"],
)
def test_a_pair_that_cannot_be_matched_is_refused(other, message):
    with pytest.raises(Unmatched, match=message):
        disparity(two_views(0, 0, 5)[0], other)


def test_a_gap_takes_its_farther_end():
    values = np.array([[9, 2, 9, 9, 5, 9], [9] * 6], np.float32)
    assert fill(values, values != 9).tolist() == [[2, 2, 2, 2, 5, 5]] * 2


def test_a_png_has_near_bright_and_no_holes():
    assert decode_depth(as_png(np.array([[-4, 0, 4]], np.float32))).pixels.tolist() == [[1, 32768, 65534]]


def test_views_with_no_parallax_give_a_flat_map():
    view = two_views(0, 0, 0)[0]
    assert np.ptp(decode_depth(as_png(disparity(view, view))).pixels) == 0


def test_the_targets_on_middlebury(real_data: Path):
    changes = {
        12.4: lambda c: c,
        9.6: lambda c: knocked(c, 0.5, 3, exact=False),
        15.5: lambda c: channels(c, 0, 2),
    }
    for target, change in changes.items():
        cases = [change(case) for _, case in scenes(real_data / "stereo")]
        assert np.mean([bad(disparity(left, right), truth) for left, right, truth in cases]) < target


def test_cmi_depth_gives_a_model_the_input_that_a_run_does(tmp_path):
    for role, view in zip(("left", "right"), knocked(two_views(0, 0, 12), 2, 0, exact=False), strict=False):
        (tmp_path / role).mkdir()
        (tmp_path / role / "a.png").write_bytes(encoded(view))
    (tmp_path / "GT").mkdir()
    (tmp_path / "GT/a.png").write_bytes(
        encoded(np.pad(np.full((50, 60), 255, np.uint8), ((50, 50), (70, 70))))
    )
    here("shard", ".", "--store", tmp_path.parent / f"{tmp_path.name}-store", cwd=tmp_path)
    [in_run] = tmp_path.parent.glob(f"{tmp_path.name}-store/depth/*/*.png")
    here("depth", "left/a.png", "right/a.png", "--out", "d.png", cwd=tmp_path)
    assert (tmp_path / "d.png").read_bytes() == in_run.read_bytes()
    for data in (in_run.read_bytes(), as_npy(np.eye(4))):
        assert (
            InputFormat(forced_depth_encoding="distance").get_depth_encoding(decode_depth(data))
            == "inverse_depth"
        )


def test_cmi_depth_replaces_only_its_own_unedited_output(tmp_path):
    for name, view in zip(("left.png", "right.png"), two_views(0, 0, 12), strict=False):
        (tmp_path / name).write_bytes(encoded(view))
    arguments = "depth", "left.png", "right.png", "--out"
    for view in ("left", "right"):
        assert here(*arguments, "edited.png", "--view", view, cwd=tmp_path)["view"] == view
    contents = encoded(np.full((150, 200), 1234, np.uint16))
    for name in ("edited.png", "sensor.png"):
        (tmp_path / name).write_bytes(contents)
        assert "Give another --out" in here(*arguments, name, cwd=tmp_path, status=1)["error"]
        assert (tmp_path / name).read_bytes() == contents
