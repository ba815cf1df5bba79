import json

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cmi.config.data import DataConfig
from cmi.data.depth_files import decode_depth
from cmi.data.discover import discover
from cmi.data.formats import infer_formats, infer_prediction_formats
from cmi.data.input_format import InputFormat
from cmi.data.inspection import inspect
from cmi.data.polarity import collect_evidence, get_path_hint, segment_encodings
from cmi.data.preview import draw_preview
from cmi.data.shards import ShardReader
from cmi.data.survey import survey
from tests.support import encoded, scene

SIZE = 32


def write_set(root, count=6, name="{}", first_seed=0, depth_directory="depth", **transforms):
    """`transforms` maps `rgb`, `depth` or `mask` to a function of that array and the true mask."""
    for seed in range(first_seed, first_seed + count):
        arrays = dict(zip(("rgb", "depth", "mask"), scene(seed), strict=True))
        for role, directory in (("rgb", "RGB"), ("depth", depth_directory), ("mask", "GT")):
            pixels = transforms[role](arrays[role], arrays["mask"]) if role in transforms else arrays[role]
            (root / directory).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(root / directory / f"{name.format(seed)}.png"), pixels)
    return root


def to_distance_levels(depth, _):
    return (depth // 24).astype(np.uint8)


def to_inverse_levels(depth, _):
    return 255 - to_distance_levels(depth, _)


def to_misleading_levels(depth, mask):
    """The object is near and dark, but the bottom of the image is the farthest."""
    return np.where(mask, 40, np.linspace(100, 250, len(depth))[:, None]).astype(np.uint8)


def decode_all(root, training_format=None, **options):
    layout = discover(root)
    formats = infer_formats(layout, DataConfig(**options), training_format)
    problems = list(formats.problems)
    decoded = [
        inspect(layout.roots, sample, SIZE, problems, formats.sets[one.name])
        for one in layout.sets
        for sample in one.samples
    ]
    assert problems == []
    return decoded, formats


def count_bright_objects(decoded):
    count = 0
    for one in decoded:
        nearness, mask = one.normalise_depth(SIZE), cv2.resize(one.parts["mask"], (SIZE, SIZE)) > 128
        count += nearness[mask].mean() > nearness[~mask].mean()
    return count


def get_fatal_messages(root, **options):
    return [one.message for one in infer_formats(discover(root), DataConfig(**options)).problems if one.fatal]


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (to_distance_levels, "distance"),
        (to_inverse_levels, "inverse_depth"),
        (lambda depth, _: depth, "distance"),
        (lambda depth, _: 65000 - depth, "inverse_depth"),
        (lambda depth, _: cv2.normalize(65535 - depth, None, 0, 65535, cv2.NORM_MINMAX), "inverse_depth"),
    ],
)
def test_one_encoding_holds_for_a_set_including_its_unusual_scenes(tmp_path, transform, expected):
    write_set(tmp_path, depth=transform)
    write_set(tmp_path, 1, first_seed=6, depth=lambda depth, mask: transform(7000 - depth, mask))
    decoded, formats = decode_all(tmp_path)
    assert (
        {one.depth_encoding for one in decoded} == {expected} == {formats.describe("train")["depth_encoding"]}
    )
    assert count_bright_objects(decoded) == 6


@pytest.mark.parametrize("names", [("{:06}_left", "1_02-{}"), ("{}", "{}")], ids=["two patterns", "renamed"])
def test_a_set_that_mixes_both_encodings_is_read_correctly(tmp_path, names):
    write_set(tmp_path, 10, names[0], depth=to_inverse_levels)
    write_set(tmp_path, 5, names[1], 10, depth=to_distance_levels)
    decoded, formats = decode_all(tmp_path)
    assert count_bright_objects(decoded) == 15
    assert formats.describe("train")["depth_encoding"] == "mixed"
    found = formats.training_format.find_depth_encoding("normalised uint8 PNG", "other/3_04-1.png")
    assert found == ("distance" if names[0] != names[1] else None)


@settings(max_examples=20)
@given(seed=st.integers(0, 999), boundary=st.sampled_from([0, 40, 150]))
def test_long_runs_overrule_the_scores_of_single_files(seed, boundary):
    signs = np.where(np.arange(300) < boundary, 1, -1)
    scores = (signs * np.random.default_rng(seed).normal(3.5, 2, 300)).clip(-4, 4)
    found = np.array(segment_encodings(scores.tolist(), [(48, 64)] * 300)) == "inverse_depth"
    assert np.count_nonzero(found != (signs > 0)) <= (2 if boundary else 0)


@given(seed=st.integers(0, 999), has_mask=st.booleans())
@settings(max_examples=20)
def test_evidence_changes_sign_with_the_map(seed, has_mask):
    _, depth, mask = scene(seed, (64, 64))
    own, inverted = (collect_evidence(one, mask > 0 if has_mask else None) for one in (depth, 9000 - depth))
    assert own.layout_score == pytest.approx(-inverted.layout_score, abs=1e-3)
    assert own.object_score == pytest.approx(-inverted.object_score, abs=1e-3)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("train/disparity/1.png", "inverse_depth"),
        ("frames/1_disp.png", "inverse_depth"),
        ("disparity_study/depth/1.png", None),
        ("depth/display.png", None),
        ("depth_mm/1.png", "distance"),
    ],
)
def test_names_that_state_an_encoding(path, expected):
    assert get_path_hint(path) == expected


@pytest.mark.parametrize(("directory", "hole", "road"), [("disparity", 900, 5000), ("depth", 1300, 1000)])
def test_an_object_that_is_farther_than_its_surroundings_stays_dark(tmp_path, directory, hole, road):
    write_set(
        tmp_path,
        depth_directory=directory,
        depth=lambda _, mask: np.where(mask, hole, road).astype(np.uint16),
    )
    assert count_bright_objects(decode_all(tmp_path)[0]) == 0


@pytest.mark.parametrize(
    "transform",
    [
        lambda depth, _: np.tile(np.arange(10, 74, dtype=np.uint8), (48, 1)),
        to_misleading_levels,
        lambda depth, _: 7000 - depth,
    ],
    ids=["no evidence", "masks against gradients", "millimetres against both"],
)
def test_an_ambiguous_encoding_stops_until_it_is_stated(tmp_path, transform):
    write_set(tmp_path, 12, depth=transform)
    [message] = get_fatal_messages(tmp_path)
    assert "data.depth_encoding" in message
    formats = decode_all(tmp_path, depth_encoding="inverse_depth")[1]
    # Evaluation needs no setting for files of the training set's format.
    stored = InputFormat.from_dict(json.loads(json.dumps(formats.training_format.to_dict())))
    assert {one.depth_encoding for one in decode_all(tmp_path, stored)[0]} == {"inverse_depth"}


def test_prediction_follows_the_training_set_whatever_the_directory_holds(tmp_path):
    training = decode_all(write_set(tmp_path / "a", depth=to_distance_levels))[1].training_format
    layout = discover(write_set(tmp_path / "b", 8, depth=to_inverse_levels), roles_needed=("rgb", "depth"))
    formats = infer_prediction_formats(layout, DataConfig(), training)
    depth = decode_depth((tmp_path / "b/depth/0.png").read_bytes())
    assert formats.sets["train"].get_depth_encoding(depth, "depth/0.png") == "distance"
    assert training.get_depth_encoding(depth) == "distance"
    assert [(one.fatal, "data.depth_encoding" in one.message) for one in formats.problems] == [(False, True)]
    # Masks are evidence enough to overrule it, and other formats do not inherit it.
    assert count_bright_objects(decode_all(tmp_path / "b", training)[0]) == 8
    inverse_training = decode_all(tmp_path / "b")[1].training_format
    assert inverse_training.get_depth_encoding(decode_depth(encoded(scene()[1]))) == "distance"


@pytest.mark.parametrize(
    ("transforms", "expected"),
    [
        ({"depth": lambda depth, _: depth.clip(0, 255).astype(np.uint8)}, "clipped at 255"),
        ({"depth": lambda depth, _: depth.astype(np.uint8)}, "wrap around"),
        ({"depth": lambda depth, _: 0 * depth}, "model.streams=rgb"),
        ({"mask": lambda mask, _: 255 - mask}, "data.foreground=[0]"),
        ({"mask": lambda mask, _: 0 * mask}, "only empty masks"),
        ({"mask": lambda *_: to_distance_levels(scene()[1], None), "depth": lambda _, mask: mask}, "swapped"),
        ({"mask": lambda *_: scene()[1], "depth": lambda _, mask: mask}, "swapped"),
    ],
)
def test_a_set_that_cannot_be_right_has_one_problem_that_names_the_cause(tmp_path, transforms, expected):
    [message] = get_fatal_messages(write_set(tmp_path, **transforms))
    assert expected in message


def test_one_object_among_empty_masks_is_enough(tmp_path):
    write_set(tmp_path, 60, mask=lambda mask, _: 0 * mask)
    write_set(tmp_path, 1, first_seed=4)  # Not among the sampled files.
    assert get_fatal_messages(tmp_path) == []


def test_a_stated_foreground_carries_over_only_to_masks_that_need_it(tmp_path):
    inverted = write_set(tmp_path / "inverted", mask=lambda mask, _: 255 - mask)
    training = decode_all(inverted, foreground=[0])[1].training_format
    for root in (inverted, write_set(tmp_path / "plain")):
        assert np.array_equal(decode_all(root, training)[0][0].parts["mask"], scene(0)[2])


def test_16_bit_rgb_has_one_scale_for_the_set(tmp_path):
    write_set(tmp_path, 3, rgb=lambda rgb, _: rgb * np.uint16(16))
    write_set(tmp_path, 1, first_seed=3, rgb=lambda rgb, _: rgb * np.uint16(2))
    decoded, formats = decode_all(tmp_path)
    assert formats.training_format.rgb_bit_depth == 12
    assert decoded[0].photo.max() == pytest.approx(scene(0)[0].max(), abs=1)
    assert decoded[3].photo.max() == pytest.approx(scene(3)[0].max() / 8, abs=1)


@pytest.mark.parametrize(
    ("rgb_size", "mask_size", "is_valid"),
    [
        ((64, 48), (129, 96), True),
        ((64, 48), (64, 64), False),
        ((64, 48), (64, 44), False),
        ((224, 224), (64, 48), True),
    ],
)
def test_a_mask_must_have_its_images_aspect_ratio(tmp_path, rgb_size, mask_size, is_valid):
    write_set(
        tmp_path,
        1,
        rgb=lambda rgb, _: cv2.resize(rgb, rgb_size),
        mask=lambda mask, _: cv2.resize(mask, mask_size),
    )
    layout, problems = discover(tmp_path), []
    inspect(layout.roots, next(layout.samples), SIZE, problems)
    assert [one.fatal for one in problems] == ([] if is_valid else [True])


def test_void_reaches_the_shards_and_the_preview(tmp_path):
    def add_void(mask, _):
        return (mask > 0) + (cv2.dilate(mask, np.ones((7, 7))) - mask)

    write_set(tmp_path / "data/train", 3, mask=add_void)
    write_set(tmp_path / "data/test", 1, first_seed=3, mask=add_void)
    layout, config = discover(tmp_path / "data"), DataConfig(size=SIZE, validation_fraction=0)
    assert survey(layout, config, tmp_path / "shards").problems == []
    classes = add_void(scene(3)[2], None)
    assert np.array_equal(
        ShardReader(tmp_path / "shards", "test")[0].mask > 0, np.dstack([classes == 1, classes < 255])
    )
    value, known = cv2.split(ShardReader(tmp_path / "shards", "train")[0].mask)
    assert set(np.unique(value[known > 0])) == set(np.unique(known)) == {0, 255}
    assert (draw_preview(layout, config) == (255, 140, 0)).all(axis=2).any()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("benchmark", {"distance"}),
        ("kinect", {"distance"}),
        ("potholes", {"inverse_depth"}),
        ("rgbd", {"distance", "inverse_depth"}),
    ],
)
def test_real_sets_need_no_setting(real_data, name, expected):
    formats = infer_formats(discover(real_data / name), DataConfig())
    assert formats.problems == []
    assert {formats.describe(one)["depth_encoding"] for one in formats.sets} == expected
