import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cmi.data.discover import discover
from cmi.data.folders import make_output_folder
from cmi.data.layout import Sample
from cmi.errors import UserError
from tests.support import create_files


def plain_set(root, folder, folders=("RGB", "depth", "GT"), names=("1",)):
    create_files(root, *(f"{folder}/{role}/{name}.png" for role in folders for name in names))


def splits(layout):
    return {found.name: found.split for found in layout.sets}


def problems(layout):
    return sorted((problem.kind, problem.path) for problem in layout.problems)


@pytest.mark.parametrize(
    "patterns",
    [
        (
            "train/imgs_right/COME_Train_{}.jpg",
            "train/depths/COME_Train_{}.png",
            "train/gt_right/COME_Train_{}.png",
        ),
        ("RGB/{}.jpg", "depth/{}.bmp", "GT/{}_GT.png"),
        ("Imgs/{}.JPG", "depth1/{}.jpeg", "gts/gt_{}.png"),
        ("images/a.b c{}.jpg", "Depth_Images/A.B C{}.png", "GroundTruth/a.b c{}.png"),
        ("train_images/{}.jpg", "train_depth/{}.png", "train_masks/{}.png"),
        ("images/train/{}.jpg", "depth/train/{}.png", "masks/train/{}.png"),
        ("RGB/room/{}.jpg", "depth/room/depth_{}.png", "GT/room/{}.png"),
        ("RGB/rgb_{}.jpg", "depth/depth_{}.png", "GT/mask_{}.png"),
        ("RGB/image_{}.jpg", "depth/image_{}_depth.png", "GT/image_{}.png"),
        ("RGB/mask_{}.jpg", "depth/mask_{}.png", "GT/mask_{}.png"),
        ("{}.jpg", "{}_Depth.bmp", "gt_{}.png"),
        ("images/{}_rgb.jpg", "images/{}-depth.png", "images/{}.mask.png"),
        ("rgb_data/{}.jpg", "depth_data/{}.png", "gt_data/{}.png"),
        ("img{}.jpg", "depth{}.png", "gt{}.png"),
        ("RGB-D/photos/Train/RGB/{}.jpg", "RGB-D/photos/Train/depth/{}.png", "RGB-D/photos/Train/GT/{}.png"),
        ("RGB/é画{}.jpg", unicodedata.normalize("NFD", "depth/é画{}.png"), "GT/é画{}.png"),
    ],
    ids=lambda patterns: patterns[2],
)
def test_layouts(patterns, tmp_path):
    expected = {tuple(pattern.format(number) for pattern in patterns) for number in (1, 2, 10, 11)}
    create_files(tmp_path, *(path for sample in expected for path in sample))
    folder = (tmp_path / patterns[0].format(1)).parent
    create_files(folder, "Thumbs.db", ".DS_Store", "._1.jpg", "__MACOSX/1.jpg")
    layout = discover(tmp_path)
    assert layout.problems == []
    [found] = layout.sets
    assert found.split == "train"
    assert {tuple(sample.files.values()) for sample in found.samples} == expected


@given(st.sets(st.text("ab1._- é", min_size=1, max_size=6), min_size=1, max_size=8))
def test_files_pair_by_name_whatever_their_order(tmp_path_factory, stems):
    root = tmp_path_factory.mktemp("names")
    names = [f"x{stem}x" for stem in stems]
    create_files(
        root, *(p for n in names for p in (f"RGB/{n}.jpg", f"depth/{n}_depth.png", f"GT/gt_{n}.png"))
    )
    [found] = discover(root).sets
    assert set(found.samples) == {
        Sample(n, f"RGB/{n}.jpg", f"depth/{n}_depth.png", f"GT/gt_{n}.png") for n in names
    }


@pytest.mark.parametrize("tests", ["", "test/"])
def test_come15k(tests, tmp_path):
    plain_set(tmp_path, "train", ("imgs_right", "imgs_left", "depths", "gt_right"))
    plain_set(tmp_path, f"{tests}COME-E", ("RGB", "depths", "GT"))
    plain_set(tmp_path, f"{tests}COME-H")
    layout = discover(tmp_path)
    assert splits(layout) == {"train": "train", "COME-E": "test", "COME-H": "test"}
    assert problems(layout) == [("unused", "train/imgs_left")]
    assert splits(discover(tmp_path, testing=True)) == {"COME-E": "test", "COME-H": "test"}


def test_a_lone_set_serves_for_either_purpose(tmp_path):
    plain_set(tmp_path, "mine")
    assert splits(discover(tmp_path / "mine")) == {"train": "train"}
    assert splits(discover(tmp_path / "mine", testing=True)) == {"mine": "test"}


def test_sets_of_one_name_stay_apart(tmp_path):
    for folder in ("TrainDataset/NLPR", "TestDataset/NLPR", "val"):
        plain_set(tmp_path, folder)
    expected = {"TrainDataset/NLPR": "train", "TestDataset/NLPR": "test", "val": "validation"}
    assert splits(discover(tmp_path)) == expected


def test_every_missing_and_ambiguous_file_is_named(tmp_path):
    plain_set(tmp_path, ".", names=("fine", "two_masks", "two_photos"))
    create_files(tmp_path, "RGB/no_mask.png", "depth/no_mask.png", "GT/no_photo.png", "GT/two_masks.jpg")
    create_files(tmp_path, "RGB/two_photos.jpg", "RGB/raw.cr2", "preview.png", "README.txt")
    assert problems(discover(tmp_path)) == [
        ("ambiguous", "GT/two_photos.png"),
        ("ambiguous", "RGB/two_masks.png"),
        ("ambiguous", "depth/two_photos.png"),
        ("missing", "GT/no_photo.png"),
        ("missing", "RGB/no_mask.png"),
        ("unused", "."),
        ("unused", "RGB/raw.cr2"),
    ]


def test_a_test_set_that_lacks_its_masks_is_not_skipped(tmp_path):
    plain_set(tmp_path, "train")
    plain_set(tmp_path, "test", ("RGB", "depth"))
    assert problems(discover(tmp_path)) == [("missing", "test")]
    assert problems(discover(tmp_path, {"test": "ignore"})) == []


def test_roles_by_hand(tmp_path):
    plain_set(tmp_path, "train", ("left", "z", "gt", "masks"))
    assert any(problem.fatal for problem in discover(tmp_path).problems)
    layout = discover(tmp_path, {"left": "rgb", "train/z": "depth", "masks/": "mask"})
    assert layout.sets[0].samples == [Sample("1", "train/left/1.png", "train/z/1.png", "train/masks/1.png")]
    with pytest.raises(UserError, match="no folder lefts"):
        discover(tmp_path, {"lefts": "rgb"})


def test_links_are_followed_once_and_stores_are_skipped(tmp_path):
    plain_set(tmp_path, "elsewhere")
    make_output_folder(tmp_path / "data/store")
    make_output_folder(tmp_path / "elsewhere")
    create_files(tmp_path, f"data/store/train/{'0' * 20}/picture.png")
    (tmp_path / "data/train").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    layout = discover(tmp_path / "data")
    assert (splits(layout), layout.problems) == ({"train": "train"}, [])


def test_real_sets(real_data):
    layout = discover(real_data / "rgbd", testing=True)
    assert {one.name: len(one.samples) for one in layout.sets} == {"DES": 5, "NJU2K": 18, "NLPR": 2, "SSD": 5}
    assert layout.problems == []
