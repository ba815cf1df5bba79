import io
import json
import shutil

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cmi.config.training import AugmentConfig
from cmi.data import augment as augmentation
from cmi.data.discover import discover
from cmi.data.images import BadImage, decode_regions, decode_scribble, encode_png
from cmi.data.labelme import decode_labelme
from cmi.data.preprocess import resize_strokes
from cmi.data.scenes import write_scenes
from cmi.data.shards import ShardReader
from cmi.data.supervision import find_data
from cmi.data.survey import survey
from tests.support import encoded, tiny_config

STROKES = np.array([[0, 1, 1, 0], [0, 0, 0, 0], [2, 2, 2, 0]], np.uint8)


def find(root, paths, *settings):
    for path in paths.split():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return find_data(root, tiny_config(*settings))


def found_files(layout):
    assert not [problem for problem in layout.problems if problem.fatal]
    return {one.split: " ".join(one.samples[0].files.values()) for one in layout.sets}


@pytest.mark.parametrize(
    ("task", "paths"),
    [
        ("scribble", "RGB/1.jpg depth/1.png scribbles/1.png"),
        ("scribble", "RGB/1.jpg depth/1.png gt_scribble/1_scribble.png"),
        ("scribble", "1.jpg 1_depth.png 1_scribble.png"),
        ("polygon", "RGB/1.jpg depth/1.png polygon_masks/1.png"),
        ("polygon", "RGB/1.jpg depth/1.png RGB/1.json"),
        ("polygon", "RGB/1.jpg depth/1.png labels/1.json"),
        ("polygon", "1.jpg 1_depth.png 1.json"),
        ("stereo", "imgs_right/1.jpg gt_right/1.png imgs_left/1.jpg"),
        ("stereo", "right/a_right.jpg GT/a.png left/a_left.jpg"),
        ("stereo", "photos/a/right/1.jpg photos/a/GT/1.png photos/a/left/1.jpg"),
        ("full", "RGB/a/right/1.jpg depth/a/right/1.png GT/a/right/1.png"),
        ("stereo", "1_right.jpg 1_gt.png 1_left.jpg"),
        ("full", "imgs_left/1.jpg depth/1.png instance_masks/1.png"),
        ("full", "RGB/left/1.jpg depth/left/1.png GT/left/1.png"),
        ("full", "right/1.jpg right/1_depth.png right/1_gt.png"),
        ("full", "RGB/1.jpg depth/1.png GT/1.png instances/1.png ranking/1.png votes/a/1.png votes/b/1.png"),
        ("full", "RGB/1.jpg depth/1.png GT/1.png annotator1/1.png annotator2/1.png"),
    ],
)
def test_layouts(task, paths, tmp_path):
    assert found_files(find(tmp_path, paths, f"task={task}")[1]) == {"train": paths}


def test_a_folder_of_right_views_does_not_rival_the_photos(tmp_path):
    paths = "RGB/1.jpg depth/1.png GT/1.png"
    assert found_files(find(tmp_path, f"{paths} right/1.jpg")[1]) == {"train": paths}


def test_each_split_is_read_for_the_labels_that_it_should_have(tmp_path):
    sets = {"train": "scribbles GT instances", "val": "scribbles GT", "test": "scribbles GT", "unlabeled": ""}
    paths = " ".join(f"{s}/{role}/1.png" for s, roles in sets.items() for role in ["RGB", *roles.split()])
    settings = "task=scribble", "model.streams=rgb"
    assert found_files(find(tmp_path, paths, *settings)[1]) == {
        "train": "train/RGB/1.png train/scribbles/1.png",
        "validation": "val/RGB/1.png val/GT/1.png",
        "test": "test/RGB/1.png test/GT/1.png",
        "unlabelled": "unlabeled/RGB/1.png",
    }
    shutil.rmtree(tmp_path / "val/GT")
    assert found_files(find(tmp_path, "", *settings)[1])["validation"] == "val/RGB/1.png val/scribbles/1.png"


def test_weak_labels_choose_the_task_only_if_none_is_set_and_there_are_no_masks(tmp_path):
    config, _ = find(tmp_path, "RGB/1.jpg depth/1.png scribbles/1.png")
    assert (config.task, config.model.streams) == ("scribble", "joined")
    assert "has no masks" in str(find(tmp_path, "", "task=full")[1].problems)
    assert find(tmp_path, "polygons/1.png")[0].task == "full"
    shutil.rmtree(tmp_path / "polygons")
    assert find(tmp_path, "GT/1.png")[0].task == "full"


def test_full_masks_are_never_taken_for_weak_labels(tmp_path):
    _, layout = find(tmp_path, "RGB/1.jpg depth/1.png GT/1.png", "task=polygon")
    assert "cmi labels weaken" in str(layout.problems)


def test_two_views_stand_in_for_depth_set_by_set(tmp_path):
    paths = "train/imgs_right/1.jpg train/imgs_left/1.jpg train/GT/1.png"
    _, layout = find(tmp_path, f"{paths} test/RGB/1.jpg test/depth/1.png test/GT/1.png")
    assert [one.name for one in layout.awaiting_depth] == ["train"]
    assert found_files(layout)["train"] == "train/imgs_right/1.jpg train/GT/1.png train/imgs_left/1.jpg"


def with_palette(colours):
    image = Image.fromarray(STROKES).convert("P")
    image.putpalette(colours)
    return image


@pytest.mark.parametrize(
    "image",
    [
        STROKES,
        STROKES.astype(np.uint16),
        np.dstack([STROKES] * 3),
        with_palette([0, 0, 0, 128, 0, 0, 0, 128, 0]),
    ],
    ids=["grey", "16 bits", "three channels", "palette"],
)
def test_a_scribble_reads_alike_however_it_is_saved(image):
    assert np.array_equal(decode_scribble(encoded(image)).pixels, STROKES)


def test_a_scribble_in_three_wide_channels_keeps_its_classes():
    assert np.array_equal(
        decode_scribble(encode_png(np.dstack([STROKES] * 3).astype(np.uint16))).pixels, STROKES
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encoded(STROKES * 127), "values up to 254"),
        (encoded(STROKES, "JPEG"), "is a JPEG"),
        (encoded(np.dstack([STROKES == 1, STROKES == 2, STROKES * 0]) * np.uint8(255)), "is coloured"),
    ],
    ids=["a mask", "JPEG", "colours"],
)
def test_an_unclear_scribble_is_refused(data, message):
    with pytest.raises(BadImage, match=message):
        decode_scribble(data)


def test_instances_in_colour_are_numbered():
    colours = np.array([[0, 0, 0], [0, 0, 200], [200, 0, 0]], np.uint8)
    assert np.array_equal(decode_regions(encoded(colours[STROKES])).pixels, STROKES)


def labelme(*shapes, **fields):
    return json.dumps({"imageHeight": 20, "imageWidth": 30, "shapes": shapes} | fields)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_labelme_shapes_are_filled_and_background_is_cut_out(encoding):
    text = labelme(
        {"label": "_background_", "shape_type": "rectangle", "points": [[6, 6], [4, 4]]},
        {"label": "Tür", "shape_type": "polygon", "points": [[2, 2], [11.2, 2], [11, 9], [2, 9]]},
        {"label": "Tür", "points": [[8, 2], [14, 2], [14, 9], [8, 9]]},
    )
    expected = np.zeros((20, 30), np.uint8)
    expected[2:10, 2:15], expected[4:7, 4:7] = 255, 0
    assert np.array_equal(decode_labelme(text.encode(encoding)).pixels, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (labelme({"shape_type": "cuboid", "points": [[0, 0], [1, 1]]}), "shape_type"),
        (labelme({"points": [[0, 0], [float("nan"), 1], [1, 1]]}), "points"),
        (labelme(imageHeight=10**6, imageWidth=10**6), "over the limit"),
        ("[]", "not a LabelMe file"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=["unknown shape", "NaN", "large", "list", "deep"],
)
def test_a_bad_labelme_file_is_refused(text, message):
    with pytest.raises(BadImage, match=message):
        decode_labelme(text.encode())


@given(
    height=st.integers(8, 300), width=st.integers(8, 300), size=st.integers(32, 90), seed=st.integers(0, 99)
)
def test_resizing_keeps_the_thinnest_stroke_and_labels_nothing_else(height, width, size, seed):
    row, column = np.random.default_rng(seed).integers((height, width // 2 - 1))
    scribble = np.zeros((height, width), np.uint8)
    scribble[row, column], scribble[:, -1] = 1, 2
    small = resize_strokes(scribble, size)
    rows, columns = np.nonzero(small == 1)
    assert len(rows) > 0
    assert np.abs((rows + 0.5) / size - (row + 0.5) / height).max() <= 0.51 * (1 / size + 1 / height)
    assert np.abs((columns + 0.5) / size - (column + 0.5) / width).max() <= 0.51 * (1 / size + 1 / width)
    assert (small[:, -1] == 2).all()
    assert not small[:, size // 2 + 1 : size * 7 // 8].any()


def test_a_pixel_that_both_classes_cross_is_unlabelled():
    assert not resize_strokes(np.tile(np.array([1, 2], np.uint8), (64, 32)), 32).any()


@pytest.mark.parametrize("way", ["apply_with_opencv", "apply_with_torch"])
@given(seed=st.integers(0, 999))
def test_augmentation_leaves_unlabelled_pixels_unlabelled(way, seed):
    torch.manual_seed(seed)
    classes = torch.multinomial(torch.tensor([18.0, 1, 1]), 2 * 32 * 32, True).view(2, 32, 32)
    strokes = torch.tensor([[128, 0], [255, 255], [0, 255]], dtype=torch.uint8)[classes]
    parts = [torch.zeros(2, 32, 32, 3, dtype=torch.uint8), strokes[..., 1].contiguous(), strokes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(augmentation, "apply_with_opencv", getattr(augmentation, way))
        _, blurred, mask = augmentation.augment(parts, torch.rand(2, 10) * 2 - 1, AugmentConfig(rotation=45))
    pairs = set(map(tuple, (255 * mask).round().permute(0, 2, 3, 1).reshape(-1, 2).tolist()))
    assert pairs == {(128, 0), (255, 255), (0, 255)}
    assert (blurred[mask[:, 1:] > 0] > 0.2).all()
    assert mask[:, 1].mean() < 0.15


def test_two_views_get_one_warp_and_one_colour_and_no_mirror():
    view = torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8)
    parts, draws = [view, view, view[..., 0].contiguous()], torch.full((4, 10), -0.9)
    right, left, _ = augmentation.augment(parts, draws, AugmentConfig(depth_dropout=1))
    assert torch.equal(right, left)
    assert torch.equal(right, augmentation.augment(parts, draws, AugmentConfig(flip=False))[0])


def test_shards_carry_the_extras_that_a_sample_has(tmp_path):
    data = tmp_path / "data"
    write_scenes(data, 2, 0, (48, 64))
    config = tiny_config("data.validation_fraction=0").data
    survey(discover(data), config, tmp_path / "plain")
    numbers = np.arange(48 * 64, dtype=np.uint16).reshape(48, 64)
    marked = (numbers > 99) * np.uint8(255)
    files = {"instances": numbers, "ranks": marked // 5, "votes/Zoë": marked, "votes/b.c": ~marked}
    for folder, pixels in files.items():
        (data / folder).mkdir(parents=True)
        (data / folder / "scene_0_0.png").write_bytes(encoded(pixels))
    (data / "ranks/scene_0_1.png").write_text("broken")
    problems = survey(discover(data), config, tmp_path / "shards").problems
    assert not any(problem.fatal for problem in problems)
    assert any("is not an image" in problem.message for problem in problems)
    first, second = webdataset.WebDataset([str(tmp_path / "shards/train-00000.tar")], shardshuffle=False)
    assert json.loads(first["votes_by.json"]) == ["Zoë", "b.c"]
    for member, pixels in zip(("instances", "ranks", "votes0", "votes1"), files.values(), strict=True):
        assert np.array_equal(Image.open(io.BytesIO(first[f"{member}.png"])), pixels)
    assert "ranks.png" not in second
    assert (
        ShardReader(tmp_path / "shards", "train").digest()
        == ShardReader(tmp_path / "plain", "train").digest()
    )
