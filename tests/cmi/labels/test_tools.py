import csv
import json

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cmi.data.discover import discover
from cmi.data.labelme import decode_labelme, encode_derived
from cmi.files import file_sizes
from cmi.labels.difficulty import Traits, hardest, traits
from cmi.labels.polygons import derive_polygons
from cmi.labels.rank import count_marks, rank_of
from cmi.labels.scribbles import derive_scribble
from cmi.labels.split import draw_difficult
from cmi.labels.teacher import confident
from cmi.labels.vote import majority, overlap
from tests.support import encoded, here, scene


@st.composite
def masks(draw):
    """From empty to full, and from one blob to many specks."""
    shape = draw(st.integers(1, 200)), draw(st.integers(1, 200))
    noise = np.random.default_rng(draw(st.integers(0, 999))).random([draw(st.integers(2, 30))] * 2)
    return (cv2.resize(noise, shape[::-1]) > draw(st.floats(0, 1))) * np.uint8(255)


@settings(max_examples=60)
@given(mask=masks())
def test_a_scribble_is_right_and_sparse_on_any_mask(mask):
    scribble = derive_scribble(mask, np.random.default_rng(0))
    assert (scribble > 0).mean() <= 0.05
    assert mask[scribble == 1].all()
    assert not mask[scribble == 2].any()
    if mask.size >= 40:
        assert ((scribble == 1).any(), (scribble == 2).any()) == (mask.any(), not mask.all())


@settings(max_examples=60)
@given(mask=masks())
def test_a_polygon_has_few_corners_on_any_mask(mask):
    polygons = derive_polygons(mask, np.random.default_rng(0))
    assert all(3 <= len(corners) <= 12 for corners in polygons)
    assert decode_labelme(encode_derived(polygons, mask.shape, "")).pixels.any() == mask.any()


def test_each_object_gets_its_label():
    mask = np.hstack([scene(seed, (120, 160))[2] for seed in (1, 2)])
    filled = decode_labelme(encode_derived(derive_polygons(mask, np.random.default_rng(0)), mask.shape, ""))
    assert overlap(filled.pixels, mask) > 0.85
    assert all((half == 1).any() for half in np.hsplit(derive_scribble(mask, np.random.default_rng(0)), 2))


def contents(folder):
    return {name: (folder / name).read_bytes() for name in file_sizes(folder)}


@pytest.mark.parametrize("kind", ["scribble", "polygon"])
def test_weaken_writes_a_marked_seeded_set_with_no_training_masks(kind, scenes, tmp_path):
    def weaken(out, seed, **options):
        arguments = "--kind", kind, "--seed", seed, "--out", tmp_path / out, "--sheet", tmp_path / "sheet.png"
        return here("labels", "weaken", scenes, *arguments, **options)

    assert weaken("a", 0)["derived"] == 30
    weaken("again", 0), weaken("other", 1)
    written = contents(tmp_path / "a")
    assert written == contents(tmp_path / "again")
    assert all(
        data != contents(tmp_path / "other")[name] for name, data in written.items() if "derived_" in name
    )
    assert {path.name for path in (tmp_path / "a/train").iterdir()} == {"RGB", "depth", f"derived_{kind}s"}
    assert contents(tmp_path / "a/test") == contents(scenes / "test")
    assert "derived" in json.loads(written["origin.json"])["about"]
    assert np.asarray(Image.open(tmp_path / "sheet.png")).std() > 20
    checked = here("check", tmp_path / "a")
    assert (checked["task"], checked["problems"], checked["sets"]["train"]["samples"]) == (kind, [], 30)
    assert "holds other files" in weaken("a", 1, status=1)["error"]
    assert contents(tmp_path / "a") == written


@given(people=st.integers(2, 7), seed=st.integers(0, 99))
def test_the_majority_is_more_than_half(people, seed):
    votes = np.random.default_rng(seed).random((people, 50)) > 0.5
    assert majority(list(votes)).tolist() == [sum(pixel) > people - sum(pixel) for pixel in votes.T]


def band(start, end, value=255):
    pixels = np.zeros((10, 40), np.uint8)
    pixels[:, start:end] = value
    return pixels


def write(root, files):
    for path, pixels in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(encoded(pixels))


def rows(path):
    return list(csv.reader(path.read_text("utf-8-sig").splitlines()))[1:]


def test_vote_merges_and_names_the_images_with_no_common_region(tmp_path):
    for person, (first, second) in enumerate([((0, 20), (0, 9)), ((0, 20), (10, 19)), ((10, 30), (20, 29))]):
        write(tmp_path, {f"all/p{person}/=a.png": band(*first), f"all/p{person}/b.png": band(*second, 1)})
    result = here("labels", "vote", "all", "--out", "out", "--sheet", "sheet.png", cwd=tmp_path)
    assert result["no_common_region"] == ["b"]
    assert result["agreement"] == pytest.approx(((1 + 1 / 3 + 1 / 3) / 3 + 0) / 2)
    assert list(file_sizes(tmp_path / "out/GT")) == ["=a.png"]
    assert np.array_equal(Image.open(tmp_path / "out/GT/=a.png"), band(0, 20))
    assert [row[:2] for row in rows(tmp_path / "out/agreement.csv")] == [["'=a", "yes"], ["b", "no"]]
    assert here("labels", "vote", "all/p0", "all/p1", "all/p2", "--out", "out", cwd=tmp_path) == result
    assert "two or more" in here("labels", "vote", "all/p0", "--out", "x", cwd=tmp_path, status=1)["error"]
    (tmp_path / "all/p1/b.png").unlink()
    assert (
        "b.png has no image in"
        in here("labels", "vote", "all", "--out", "x", cwd=tmp_path, status=1)["error"]
    )


def test_a_stroke_or_a_mask_marks_an_instance_and_spill_does_not():
    instances = band(0, 10, 1) + band(10, 20, 2) + band(30, 40, 7)
    stroke = np.zeros_like(instances)
    stroke[5, 32:36] = 1
    marks = [band(0, 11) > 0, band(0, 40) > 0, stroke > 0, band(0, 0) > 0]
    assert count_marks(instances, marks) == {1: 2, 2: 1, 7: 2}


@given(people=st.integers(1, 12))
def test_ranks_rise_with_marks_to_four(people):
    ranks = [rank_of(marks, people) for marks in range(1, people + 1)]
    assert ranks == sorted(ranks)
    assert (ranks[0] >= 0, ranks[-1], rank_of(0, people)) == (True, 4, None)


def test_rank_writes_levels_and_the_order(tmp_path):
    write(tmp_path, {"instances/a.png": band(0, 10, 1) + band(15, 25, 2) + band(30, 40, 3)})
    marks = [band(15, 25), band(15, 25), band(0, 25), band(18, 20, 1) + band(33, 35, 2), band(0, 25)]
    write(tmp_path, {f"votes/{person}/a.png": pixels for person, pixels in enumerate(marks)})
    result = here("labels", "rank", "instances", "votes", "--out", "out", "--sheet", "s.png", cwd=tmp_path)
    assert result["unmarked"] == 1
    assert rows(tmp_path / "out/ranks.csv") == [
        ["a", "2", "5", "4"],
        ["a", "1", "2", "1"],
        ["a", "3", "0", ""],
    ]
    assert np.array_equal(Image.open(tmp_path / "out/ranks/a.png"), band(0, 10, 102) + band(15, 25))


def test_camouflage_is_harder_than_a_plain_object():
    mask, noise = band(10, 20), np.random.default_rng(0).integers(256, size=(10, 40, 3), dtype=np.uint8)
    plain, hidden = traits(np.dstack([mask] * 3), mask), traits(noise, mask)
    assert plain.global_contrast > 0.9 > 0.6 > hidden.global_contrast
    assert hidden.interior_contrast > 5 > 1 > plain.interior_contrast
    assert hardest([plain, plain, hidden, plain]).tolist() == [False, False, True, False]


def test_the_split_of_7600_images_is_the_papers():
    pool = hardest([Traits(*row) for row in np.random.default_rng(0).random((7600, 3))])
    difficult = draw_difficult(pool, 0)
    assert (pool.sum(), (~difficult).sum(), (pool & ~difficult).sum()) == (1800, 4600, 540)
    assert not np.array_equal(difficult, draw_difficult(pool, 1))


def test_split_writes_each_test_image_once(scenes, tmp_path):
    result = here("labels", "split", scenes, "--out", tmp_path / "out", "--sheet", tmp_path / "sheet.png")
    layout = discover(tmp_path / "out")
    assert layout.problems == []
    assert {one.name: {"samples": len(one.samples)} for one in layout.sets} == result["sets"]
    originals = discover(scenes, testing=True).by_name()
    assert sorted(sample.name for sample in layout.samples) == sorted(map("/".join, originals))


def test_only_confident_pixels_of_confident_images_are_model_labelled():
    assert confident(np.array([0.95, 0.85, 0.5, 0.1]), 0.8).tolist() == [1, 1, 0, 2]
    assert confident(np.array([0.95, 0.7, 0.5, 0.1]), 0.8) is None
