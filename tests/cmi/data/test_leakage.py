"""Near-duplicates, clips and groups: what keeps validation and test images out of training."""

import json
import shutil
import tarfile

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cmi.config.data import DataConfig
from cmi.data import neighbours
from cmi.data.discover import discover
from cmi.data.fingerprints import compute_fingerprint, make_thumbnail, parse_fingerprints
from cmi.data.groups import Member, choose_validation
from cmi.data.near_duplicates import DuplicateFinder, ImageCollection
from cmi.data.shards import ShardReader, read_fingerprints
from cmi.data.split import is_validation
from cmi.data.survey import survey
from cmi.data.training_images import SEEN_SPLITS, find_overlap, save_training_fingerprints
from tests.support import encoded, scene

CONFIG = DataConfig(size=128, validation_fraction=0.2)


def draw_texture(seed, shape=(150, 200)):
    """Detail at every scale, as in a photograph."""
    random = np.random.default_rng(seed)
    octaves = (random.normal(size=(shape[0] // cell, shape[1] // cell, 3)) for cell in (30, 12, 4))
    total = sum(cv2.resize(octave, shape[::-1], interpolation=cv2.INTER_CUBIC) for octave in octaves)
    return (128 + 30 * total).clip(0, 255).astype(np.uint8)


def write_images(directory, images):
    _, depth, mask = scene()
    for name, rgb in images.items():
        for role, pixels in {"RGB": rgb, "depth": depth, "GT": mask}.items():
            (directory / role).mkdir(parents=True, exist_ok=True)
            resized = cv2.resize(pixels, rgb.shape[1::-1], interpolation=cv2.INTER_NEAREST)
            Image.fromarray(resized).save(directory / role / f"{name}.png", compress_level=0)


def make_collection(images):
    fingerprints = parse_fingerprints(b"".join(compute_fingerprint(make_thumbnail(rgb)) for rgb in images))
    return ImageCollection(fingerprints, images.__getitem__)


def pan_across(seed, frame_count, step):
    panorama = draw_texture(seed, (150, 200 + frame_count * step))
    return [panorama[:, index * step : index * step + 200].copy() for index in range(frame_count)]


def list_names(result, split):
    return {sample.name for chunk in result.chunks if chunk.split == split for sample in chunk.samples}


def hold_out(images, fraction, groups=None):
    members = [Member(index, "train", name, (groups or {}).get(name)) for index, name in enumerate(images)]
    split = choose_validation(members, make_collection(list(images.values())), fraction)
    return {members[index].name for index in split.image_indices}, split.is_separated


COPIES = {
    "re-encoded": lambda rgb: cv2.imdecode(np.frombuffer(encoded(rgb, "JPEG", quality=30), np.uint8), 1)[
        ..., ::-1
    ],
    "enlarged": lambda rgb: cv2.resize(rgb, (500, 500)),
    "darker": lambda rgb: rgb // 2,
    "mirrored": lambda rgb: rgb[:, ::-1].copy(),
    "centre crop": lambda rgb: rgb[11:-11, 20:-20],
    "corner crop": lambda rgb: rgb[:132, 28:],
    "square crop": lambda rgb: rgb[:, 25:175],
    "other view": lambda rgb: np.roll(rgb, 9, axis=1),
}


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_is_found_in_both_directions_and_no_other_image_is(kind):
    originals = [draw_texture(seed) for seed in range(8)]
    others = [COPIES[kind](originals[5]), draw_texture(100), draw_texture(101)]
    first, second = make_collection(originals), make_collection(others)
    assert DuplicateFinder(first, range(8)).find_duplicates(second, range(3)) == {0: 5}
    assert DuplicateFinder(second, range(3)).find_duplicates(first, range(8)) == {5: 0}


def test_keypoints_reject_an_image_that_shares_only_its_composition():
    layout = cv2.GaussianBlur(draw_texture(0), (0, 0), 6)
    details = [cv2.resize(draw_texture(seed, (300, 400)), (200, 150)).astype(int) - 128 for seed in (1, 2)]
    images = [(layout + 0.5 * detail).clip(0, 255).astype(np.uint8) for detail in details]
    collection = make_collection(images)
    finder = DuplicateFinder(collection, [0])
    assert list(finder.list_candidates(collection, [1], 1))
    assert finder.find_duplicates(collection, [1]) == {}


def test_the_partitioned_index_finds_close_vectors(monkeypatch):
    monkeypatch.setattr(neighbours, "MAX_EXACT_COUNT", 1000)
    vectors, noise = np.random.default_rng(0).normal(size=(2, 8000, 64)).astype(np.float32)
    queries = vectors[:200] + 0.5 * noise[:200]
    vectors, queries = (array / np.linalg.norm(array, axis=1, keepdims=True) for array in (vectors, queries))
    rows, references, _ = neighbours.NeighbourIndex(vectors).search(queries, 0.7, 2)
    assert np.array_equal(rows, references)
    assert len(rows) >= 190


@pytest.mark.parametrize("step", [3, 60], ids=["slow", "fast"])
@pytest.mark.parametrize("name_format", ["clip{clip}_{frame}", "{index:04d}"])
def test_a_clip_lies_on_one_side(name_format, step):
    clips = [
        {
            name_format.format(clip=clip, frame=frame, index=7 * clip + frame): rgb
            for frame, rgb in enumerate(pan_across(clip, 7, step))
        }
        for clip in range(4)
    ]
    held_out, is_separated = hold_out({name: rgb for clip in clips for name, rgb in clip.items()}, 0.1)
    assert is_separated
    assert held_out in map(set, clips)


def test_a_single_clip_gives_its_last_frames():
    frames = {f"frame{index}": rgb for index, rgb in enumerate(pan_across(0, 15, 3))}
    assert hold_out(frames, 0.2) == ({"frame12", "frame13", "frame14"}, False)


def test_unrelated_images_are_held_out_by_name_alone():
    images = {f"scene_{index % 3}_{index}": draw_texture(index) for index in range(30)}
    assert hold_out(images, 0.2)[0] == {name for name in images if is_validation(name, 0.2)}


@settings(max_examples=25)
@given(st.lists(st.integers(1, 12), min_size=2, max_size=8), st.floats(0.1, 0.9))
def test_stated_groups_stay_whole_and_both_sides_have_images(sizes, fraction):
    groups = {f"{group}-{index}": f"g{group}" for group, size in enumerate(sizes) for index in range(size)}
    noise = np.random.default_rng(0).integers(256, size=(len(groups), 32, 32, 3), dtype=np.uint8)
    held_out, is_separated = hold_out(dict(zip(groups, noise, strict=True)), fraction, groups)
    assert is_separated
    assert not {groups[name] for name in held_out} & {groups[name] for name in groups.keys() - held_out}
    assert len(held_out) < len(groups)
    assert held_out or fraction * len(groups) < 1


def test_the_groups_setting_defines_the_sides(tmp_path):
    write_images(tmp_path, {f"{index}_patient{index % 4}": scene(index)[0] for index in range(12)})
    held_out = list_names(
        survey(discover(tmp_path), CONFIG.model_copy(update={"groups": r"patient(\d)"})), "validation"
    )
    assert (len(held_out), len({name[-1] for name in held_out})) == (3, 1)
    problems = survey(discover(tmp_path), CONFIG.model_copy(update={"groups": "subject"})).problems
    assert [problem.fatal for problem in problems if "data.groups" in problem.message] == [True]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Each of six pairs of training images is a crop and its original, with names on opposite sides."""
    root = tmp_path_factory.mktemp("leaky")
    names = [f"{letter}{number}" for number in range(40) for letter in "am"]
    sides = [[name for name in names if is_validation(name, 0.2) == side] for side in (True, False)]
    images = {name: draw_texture(seed) for seed, name in enumerate(sides[1][:18])}
    pairs = list(zip(sides[0][:6], list(images)[::3], strict=False))
    images |= {copy: COPIES["centre crop"](images[original]) for copy, original in pairs}
    write_images(root / "train", images)
    write_images(root / "test/leaky", {"crop": draw_texture(1)[6:-6, 8:-8], "new": draw_texture(99)})
    write_images(root / "test/clean", {"new": draw_texture(98)})
    return root, pairs


def test_near_duplicates_share_a_side_and_the_shards_follow(dataset, tmp_path):
    root, pairs = dataset
    result = survey(discover(root), CONFIG, tmp_path)
    held_out = list_names(result, "validation")
    assert held_out
    assert all((copy in held_out) == (original in held_out) for copy, original in pairs)
    assert len(held_out | list_names(result, "train")) == 24
    for split in ("train", "validation"):
        reader, archived = ShardReader(tmp_path, split), []
        for path in sorted(tmp_path.glob(f"{split}-*.tar")):
            with tarfile.open(path) as tar:
                archived += [
                    json.load(tar.extractfile(one))["name"] for one in tar if one.name.endswith("json")
                ]
        assert archived == reader.column("name")
        assert set(archived) == list_names(result, split)
        stored = ImageCollection(parse_fingerprints(read_fingerprints(tmp_path, split)), lambda _: None)
        decoded = make_collection([reader[index].rgb for index in range(len(reader))])
        assert np.abs(stored.fingerprints.astype(int) - decoded.fingerprints).mean(axis=(1, 2)).max() < 4


def test_a_test_set_is_counted_and_changes_no_training_shard_unless_asked(dataset, tmp_path):
    root = dataset[0]
    shutil.copytree(root / "train", tmp_path / "alone/train")
    survey(discover(tmp_path / "alone"), CONFIG, tmp_path / "before")
    result = survey(discover(root), CONFIG, tmp_path / "after")
    assert result.overlap_counts == {"leaky": 1}
    for path in [*(tmp_path / "before").glob("train*"), *(tmp_path / "before").glob("validation*")]:
        assert path.read_bytes() == (tmp_path / "after" / path.name).read_bytes()

    dropped = survey(discover(root), CONFIG.model_copy(update={"duplicates": "drop"}))
    assert not dropped.overlap_counts
    assert len(list_names(dropped, "train") | list_names(dropped, "validation")) == 23

    save_training_fingerprints(tmp_path / "before", tmp_path / "model")
    reader = ShardReader(tmp_path / "after", "test")
    for shards in (tmp_path / "before", None):
        overlap = find_overlap(tmp_path / "model", reader, SEEN_SPLITS, lambda *_, shards=shards: shards)
        assert [reader.column("name")[index] for index in overlap] == ["crop"]
    assert find_overlap(tmp_path / "released-model", reader, SEEN_SPLITS, lambda *_: None) is None


@pytest.mark.parametrize(("update", "is_kept"), [({}, False), ({"duplicates": "keep"}, True)])
def test_a_training_copy_of_a_given_validation_image(update, is_kept, tmp_path):
    write_images(tmp_path / "train", {f"image{seed}": draw_texture(seed) for seed in range(3)})
    write_images(tmp_path / "val", {"copy": COPIES["centre crop"](draw_texture(1))})
    result = survey(discover(tmp_path), CONFIG.model_copy(update=update))
    assert ("image1" in list_names(result, "train")) == is_kept
    assert [problem.path for problem in result.problems if problem.kind == "duplicate"] == [
        "train/RGB/image1.png"
    ]


def test_real_clips_lie_on_one_side(real_data):
    result = survey(discover(real_data / "cases/layouts/video_frames"), DataConfig(size=168))
    held_out, training = (
        {name[:5] for name in list_names(result, split)} for split in ("validation", "train")
    )
    assert held_out
    assert not held_out & training
