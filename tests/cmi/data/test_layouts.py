"""Splits, pairing and skipped files, from names alone."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cmi.data.discover import discover
from cmi.data.folders import make_output_folder
from cmi.data.name_matching import match_names
from cmi.data.problems import Problem, format_problems, refuse_if_fatal
from cmi.data.supervision import find_data
from cmi.errors import UserError
from cmi.recipes import load_config, with_settings
from tests.support import count_samples, create_files, create_set, list_fatal_problems, tiny_config


def list_sample_files(layout):
    assert list_fatal_problems(layout) == []
    return {tuple(sample.files.values()) for sample in layout.samples}


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("train test/train_station", "train test"),
        ("train test/train test/val test/val_gardena", "train test test test"),
        ("train train_station val_gardena toy_train NLPR", "train test test test test"),
        ("train TrainStation TRAIN_STATION constraint valley", "train test test test test"),
        ("DUTS-TR DUTS-TE/train train_station", "train test test"),
        ("train train_extra train2 NJU2K_train train_NLPR", "train train train train train"),
        ("train_indoor val_indoor test_indoor", "train validation test"),
        ("my_train holdout_val NLPR", "train validation test"),
        ("train train/val val/train", "train validation validation"),
        ("test_data/train test_data/test", "train test"),
        ("test_project/train test_project/val", "train validation"),
        ("test/train test/test", "test test"),
        ("test_dataset/train test_dataset/NLPR", "test test"),
        ("train test/unlabelled", "train test"),
    ],
)
def test_split_words(directories, expected, tmp_path):
    for directory in directories.split():
        create_set(tmp_path / directory, 2)
    layout = discover(tmp_path)
    actual = {found.samples[0].rgb.removesuffix("/RGB/0.jpg"): found.split for found in layout.sets}
    assert actual == dict(zip(directories.split(), expected.split(), strict=True))


@given(st.lists(st.sampled_from(["train", "val", "unlabelled", "a_train", "DUTS-TR", "x"]), max_size=3))
def test_nothing_below_test_is_trained_on(tmp_path_factory, names):
    root = tmp_path_factory.mktemp("splits")
    create_set(root / "train", 2)
    create_set(root.joinpath("test", *names), 2)
    for role in ("RGB", "depth", "GT"):
        create_files(root, "/".join(("test/classes", role, *names, "0.png")))
    for found in discover(root).sets:
        assert {sample.rgb.startswith("test/") for sample in found.samples} == {found.split == "test"}


@pytest.mark.parametrize("parent", ["test", "NLPR"])
def test_a_class_named_train_stays_in_its_test_set(parent, tmp_path):
    create_set(tmp_path / "train", 2)
    create_files(
        tmp_path / parent, *(f"{r}/{c}/0.png" for r in ("RGB", "depth", "GT") for c in ("car", "train"))
    )
    layout = discover(tmp_path)
    assert count_samples(layout) == {("train", "train"): 2, (parent, "test"): 2}
    assert [(one.name, one.group) for one in layout.sets[0].samples] == [
        ("car/0", "car"),
        ("train/0", "train"),
    ]


def test_a_set_beside_a_training_split_below_the_role_is_not_trained_on(tmp_path):
    directories = ("RGB", "depth", "GT", "seg", "normals")
    create_files(tmp_path, *(f"{role}/{name}/0.png" for role in directories for name in ("train", "NLPR")))
    masks = {found.split: [sample.mask for sample in found.samples] for found in discover(tmp_path).sets}
    assert masks == {"train": ["GT/train/0.png"], "test": ["GT/NLPR/0.png"]}


@pytest.mark.parametrize("directory", ["test/unlabelled", "val/unlabeled", "unlabelled_test"])
def test_held_out_unlabelled_images_are_skipped_but_can_be_predicted(directory, tmp_path):
    create_set(tmp_path / "train", 2)
    create_files(tmp_path / directory, "RGB/5.jpg", "depth/5.png")
    layout = discover(tmp_path)
    assert count_samples(layout) == {("train", "train"): 2}
    assert [(problem.path, problem.fatal) for problem in layout.problems] == [(directory, False)]
    assert len(list(discover(tmp_path, roles_needed=("rgb", "depth")).samples)) == 3


@pytest.mark.parametrize(
    "patterns",
    [
        "im/{0}.jpg depth/{0}.png gt/{0}.png",
        "images/{0}.jpg depths/{0}.png train_masks/{0}.png",
        "images/train/{0}.jpg depth/{0}.png masks/train/{0}.png",
        "RGB/{0}.jpg depth/{0:06d}.png GT/mask_{0:03d}.png",
        "RGB/{0}.heic depth/{0}.npy GT/{0}_mask.gif",
        "RGB/{0}.avif depth/{0}.exr seg/{0}.png",
        "RGB/{0}_left.jpg depth/{0}_left.pfm GT/{0}.png",
        "images/a{0}_leftImg8bit.png disparity/a{0}_d.npz gt/a{0}_gtFine_labelIds.png",
        "images/default/{0}.jpg depth/{0}.png masks/default/{0}.png",
        "images/0a1b2c3d-x{0}.jpg depth/x{0}.png masks/0a1b2c3d-x{0}.png",
        "images/{0}.jpg images/{0}_depth.png masks/{0}.png",
        "{0}.jpg depth/{0}.png masks/{0}.png",
        "color_{0}.png depth_{0}.npy segmask_{0}.png",
        "{0}.jpg {0}.npy {0}_seg.png",
        "frame-{0}.color.jpg frame-{0}.depth.png frame-{0}.label.png",
        "room_rgb_{0}.jpg room_depth_{0}.png room_mask_{0}.png",
        "face_mask_{0}.jpg face_mask_{0}_depth.png face_mask_{0}_gt.png",
        "{0}/color.png {0}/depth.png {0}/mask.png",
        "train/image_{0}/im.jpg train/image_{0}/depth.npy train/image_{0}/gt.png",
        "s{0}/s{0}.jpg s{0}/s{0}_depth.png s{0}/s{0}_mask.png",
        "s{0}/image/a.jpg s{0}/depth/b.png s{0}/mask/c.png",
        "rgb/156000000{0:02d}00.png depth/156000000{0:02d}11.png masks/156000000{0:02d}00.png",
        "rgb/color_{0}.500.png depth/depth_{0}.489.png masks/{0}.500.png",
        "JPEGImages/{0}.jpg depth/{0}.png SegmentationClass/{0}.png",
    ],
)
def test_layouts(patterns, tmp_path):
    expected = {tuple(patterns.format(number).split()) for number in (1, 2, 10, 11)}
    create_files(tmp_path, *(path for sample in expected for path in sample))
    layout = discover(tmp_path)
    assert (list_sample_files(layout), layout.problems) == (expected, [])
    assert [found.split for found in layout.sets] == ["train"]


def test_sample_directories_have_splits_spare_files_and_dropped_frames(tmp_path):
    files = ("color.png", "depth.png", "depth_preview.png", "normals.png", "mask.png", "meta.json")
    create_files(tmp_path, *(f"{one}/{file}" for one in ("train/a", "train/b", "test/c") for file in files))
    create_files(tmp_path, "train/d/color.png", "train/d/mask.png")
    layout = discover(tmp_path)
    assert count_samples(layout) == {("train", "train"): 3, ("test", "test"): 1}
    assert layout.sets[0].samples[0][:4] == ("c", "test/c/color.png", "test/c/depth.png", "test/c/mask.png")
    assert [one.path for one in layout.problems if one.kind == "no_depth"] == ["train/d/color.png"]
    assert "normals.png" in str(layout.problems)


def test_one_frame_named_by_its_roles(tmp_path):
    create_files(tmp_path, "color.png", "depth.png")
    assert list_sample_files(discover(tmp_path, roles_needed=("rgb", "depth"))) == {
        ("color.png", "depth.png")
    }


@pytest.mark.parametrize(
    ("chosen", "other"),
    [
        ("aligned_depth/0.png", "depth/0.png"),
        ("depth_registered/0.png", "depth/0.png"),
        ("aligned_depth_to_color/0.png", "unaligned_depth/0.png"),
        ("depth/0.png", "depth_not_aligned/0.png"),
        ("depth/0_aligned_depth.png", "depth/0_depth.png"),
        ("depth/0.npy", "depth/0.png"),
    ],
)
def test_the_better_depth_wins_and_the_other_is_reported(chosen, other, tmp_path):
    create_files(tmp_path, "RGB/0.jpg", "GT/0.png", chosen, other)
    layout = discover(tmp_path)
    assert list_sample_files(layout) == {("RGB/0.jpg", chosen, "GT/0.png")}
    assert [other.startswith(problem.path) for problem in layout.problems] == [True]


@given(offset_ms=st.integers(-15, 15), dropped=st.sets(st.integers(0, 19), max_size=8))
def test_a_dropped_depth_frame_is_not_replaced_by_its_neighbor(offset_ms, dropped):
    times = [1560000000 + index / 30 for index in range(20)]
    rgb = {f"rgb{index}": f"{time:.6f}" for index, time in enumerate(times)}
    depth = {
        f"depth{i}": f"{time + offset_ms / 1000:.6f}" for i, time in enumerate(times) if i not in dropped
    }
    expected = {f"rgb{index}": [f"depth{index}"] for index in range(20) if index not in dropped}
    assert match_names(rgb, depth, ("rgb",), ("depth",), "depth") == expected


@pytest.mark.parametrize(
    ("rgb", "depth"),
    [("{}0", "{}1"), ("156000000{}.0000", "156000000{}.2000"), ("{}_cam0", "{}_cam1"), ("a/{}", "b/{}")],
    ids=["frame numbers", "200 ms apart", "two cameras", "two clips"],
)
def test_names_that_differ_in_meaning_are_a_pairing_fault(rgb, depth, tmp_path):
    for index in (1, 2, 3):
        name = rgb.format(index)
        create_files(tmp_path, f"RGB/{name}.jpg", f"GT/{name}.png", f"depth/{depth.format(index)}.png")
    assert len(list_fatal_problems(discover(tmp_path))) == 6


def test_unpaired_extras_are_skipped_unless_both_sides_have_them(tmp_path):
    create_set(tmp_path, 8)
    create_files(tmp_path, "RGB/extra.jpg", "depth/other.png")
    (tmp_path / "depth/7.png").unlink()
    layout = discover(tmp_path)
    assert [sample.depth is None for sample in layout.samples] == [False] * 7 + [True]
    expected = [("RGB/7.jpg", "no_depth"), ("RGB/extra.jpg", "unused"), ("depth/other.png", "unused")]
    assert sorted((problem.path, problem.kind) for problem in layout.problems) == expected
    create_files(tmp_path, "GT/extar.png")
    assert list_fatal_problems(discover(tmp_path)) == ["GT/extar.png", "RGB/extra.jpg"]


@pytest.mark.parametrize("paths", ["RGB/0.jpg GT/0.png", "RGB/0.jpg GT/0.png depth/notes.md", "0.jpg"])
def test_a_dataset_without_depth_names_the_setting(paths, tmp_path):
    create_files(tmp_path, *paths.split())
    with pytest.raises(UserError, match=r"1 problem:\n.*model\.streams=rgb"):
        refuse_if_fatal(discover(tmp_path).problems)


def test_splits_share_a_directory_but_no_file(tmp_path):
    create_files(tmp_path, *(f"{role}/{index}.png" for role in ("images", "depth") for index in range(6)))
    create_files(tmp_path, "train_masks/0.png", "train_masks/1.png", "train_masks/2.png", "test_masks/3.png")
    layout = discover(tmp_path)
    assert count_samples(layout) == {("train", "train"): 3, ("test", "test"): 1}
    assert "images has 2 files of no sample" in "".join(map(str, layout.problems))
    create_files(tmp_path, "test_masks/0.png")
    assert list_fatal_problems(discover(tmp_path)) == ["depth/0.png", "images/0.png"]


@pytest.mark.parametrize("variant_directories", [("img", "depth", "gray"), ("img",)])
@pytest.mark.parametrize("settings", [(), ("model.streams=rgb",)])
def test_the_standard_download(variant_directories, settings, tmp_path):
    names = [*(f"{index:06d}_left" for index in range(12)), "10_01-16-36", "1_02-02-40"]
    for directory, suffix in {"img": "jpg", "depth": "png", "gt": "png", "gray": "png"}.items():
        variants = ["", *(f"_hidden{index}" for index in range(3) if directory in variant_directories)]
        create_files(
            tmp_path / "data/data" / directory, *(f"{n}{v}.{suffix}" for n in names for v in variants)
        )
    for name in ("DES", "NJU2K"):
        create_set(tmp_path / "test_dataset/test_dataset" / name, 3)
    config, layout = find_data(tmp_path, tiny_config(*settings))
    assert count_samples(layout) == {("data", "train"): 14, ("DES", "test"): 3, ("NJU2K", "test"): 3}
    assert (config.task, layout.awaiting_depth) == ("full", [])
    gray, variants = format_problems(layout.problems)
    assert gray.startswith("Warning: data/data/gray belongs to no set")
    assert variants.startswith("Warning: data/data/img has 42 variants")
    assert count_samples(find_data(tmp_path / "data/data", config)[1]) == {("train", "train"): 14}


def test_problems_are_grouped_by_cause():
    problems = [Problem(f"{i:03d}.png", "unreadable", f"is {i}x4, unlike a/{i}.jpg.") for i in range(500)]
    assert format_problems([*problems, Problem("z", "unused", "is spare.")]) == [
        "Warning: z is spare.",
        "Error: 000.png is 0x4, unlike a/0.jpg.\n"
        "    Same cause: 001.png, 002.png, 003.png and 496 more (500 in all).",
    ]


def test_a_marked_directory_is_skipped_and_reported_unless_it_is_given_a_role(tmp_path):
    create_set(tmp_path / "train", 2)
    for directory in ("test", "train/corrected"):
        make_output_folder(tmp_path / directory)
    create_set(tmp_path / "test", 2)
    create_files(tmp_path, "train/corrected/0.png", "train/corrected/1.png")
    layout = discover(tmp_path)
    assert count_samples(layout) == {("train", "train"): 2}
    assert [one.path for one in layout.problems if ".cmi-output" in one.message] == [
        "test",
        "train/corrected",
    ]
    assert discover(tmp_path, {"corrected": "mask"}).sets[0].samples[0].mask == "train/corrected/0.png"


@pytest.mark.parametrize("store", [".", "store", "train/store", "notes", "figures"])
def test_a_store_inside_the_data_changes_nothing(store, tmp_path):
    create_set(tmp_path / "train", 2)
    create_files(tmp_path, "notes/todo.md", "figures/plot.png")
    expected = discover(tmp_path)
    make_output_folder(tmp_path / store)
    make_output_folder(tmp_path / store / "mlflow")
    key = "0123456789abcdef0123"
    create_files(tmp_path / store, "locks/train", f"train/{key}/picture.png", "mlflow/1/gt/0.png")
    create_set(tmp_path / store / "generate" / key / "data/train", 2)
    actual = discover(tmp_path)
    assert (actual.sets, actual.problems) == (expected.sets, expected.problems)


def test_weak_labels_bring_the_recipe_values_of_their_task(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("seed: 1\ntasks:\n  scribble:\n    seed: 2\n    train: {epochs: 7, lr: 0.5}\n")
    create_set(tmp_path / "data", 2)
    config = with_settings(load_config(str(recipe), ["train.lr=0.25"]), {"data.size": 64})
    assert find_data(tmp_path / "data", config)[0].seed == 1
    shutil.move(tmp_path / "data/GT", tmp_path / "data/scribbles")
    expected = load_config(str(recipe), ["train.lr=0.25", "data.size=64", "task=scribble"])
    assert find_data(tmp_path / "data", config)[0] == expected
    assert (expected.seed, expected.train.epochs, expected.train.lr) == (2, 7, 0.25)
