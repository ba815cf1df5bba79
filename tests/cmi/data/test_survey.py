import io
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cmi.config.data import DataConfig
from cmi.data import shards as shard_format
from cmi.data.discover import discover
from cmi.data.inputs import prepare
from cmi.data.layout import Layout, Sample, SampleSet
from cmi.data.shards import MANIFEST, ShardReader
from cmi.data.split import plan_chunks
from cmi.data.survey import survey
from cmi.errors import UserError
from tests.support import tiny_config, write_sample

CONFIG = tiny_config().data


@pytest.fixture
def data(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / "copy")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_same_input_gives_the_same_bytes_wherever_it_lies(data, shards, tmp_path):
    survey(discover(data), CONFIG, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(shards)


def test_the_stock_reader_opens_the_shards(tmp_path):
    names = {"a.b.c", "ü 画", "x" * 150}
    for seed, name in enumerate(names):
        write_sample(tmp_path / "data", [f"{role}/{name}.png" for role in ("RGB", "depth", "GT")], seed)
    survey(discover(tmp_path / "data"), DataConfig(size=40, validation_fraction=0), tmp_path / "out")
    samples = list(webdataset.WebDataset(str(tmp_path / "out/train-00000.tar"), shardshuffle=False))
    assert {json.loads(sample["json"])["name"] for sample in samples} == names
    reader = ShardReader(tmp_path / "out", "train")
    for index, sample in enumerate(samples):
        assert Image.open(io.BytesIO(sample["rgb.jpg"])).size == (40, 40)
        assert np.array_equal(Image.open(io.BytesIO(sample["depth.pgm"])), reader[index].second)
        assert np.array_equal(Image.open(io.BytesIO(sample["mask.png"])), reader[index].mask)


def test_test_shards_hold_what_prediction_makes_of_the_files(scenes, shards):
    reader = ShardReader(shards, "test")
    name, folder = reader.column("name")[0], scenes / "test/first"
    inputs = prepare(
        (folder / f"RGB/{name}.jpg").read_bytes(), (folder / f"depth/{name}.png").read_bytes(), 32
    )
    assert np.array_equal(reader[0].rgb, inputs.rgb)
    assert np.array_equal(reader[0].second, inputs.second)
    assert np.array_equal(reader[0].mask, Image.open(folder / f"GT/{name}.png"))
    assert len(np.unique(reader[0].second)) > 256


def test_all_problems_come_in_one_pass_and_no_manifest_is_written(data, tmp_path):
    (data / "train/RGB/scene_0_1.jpg").write_bytes(b"")
    (data / "train/depth/scene_0_1.png").write_text("<html>")
    (data / "train/GT/scene_0_2.png").rename(data / "train/GT/orphan.png")
    (data / "train/depth/scene_0_2.png").write_text("also corrupt")
    (data / "test/first/GT/scene_1_0.png").unlink()
    (data / "test/first/GT/scene_1_0.png").symlink_to("nowhere")
    Image.new("L", (48, 64)).save(data / "test/first/GT/scene_1_1.png")
    Image.new("L", (96, 48)).save(data / "test/first/GT/scene_1_2.png")
    found = survey(discover(data), CONFIG, tmp_path / "out")
    assert [(problem.path, problem.kind) for problem in found.problems] == [
        ("test/first/GT/scene_1_0.png", "unreadable"),
        ("test/first/GT/scene_1_1.png", "ambiguous"),
        ("test/first/GT/scene_1_2.png", "ambiguous"),
        ("train/GT/orphan.png", "missing"),
        ("train/RGB/scene_0_1.jpg", "unreadable"),
        ("train/RGB/scene_0_2.jpg", "missing"),
        ("train/depth/scene_0_1.png", "unreadable"),
        ("train/depth/scene_0_2.png", "unreadable"),
    ]
    assert not (tmp_path / "out").exists()


def test_an_interrupted_write_leaves_nothing(scenes, tmp_path, monkeypatch):
    encode, calls = shard_format._add_sample, iter(range(3))

    def fail_on_the_fourth(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return encode(*arguments)

    monkeypatch.setattr(shard_format, "_add_sample", fail_on_the_fourth)
    with pytest.raises(KeyboardInterrupt):
        survey(discover(scenes), CONFIG, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_damage_and_newer_formats_are_named(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    tar = copy / "train-00000.tar"
    tar.write_bytes(tar.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"train-00000\.tar is damaged"):
        ShardReader(copy, "train")[3]
    pq.write_table(
        pq.read_table(copy / MANIFEST).replace_schema_metadata({"cmi.format": "99"}), copy / MANIFEST
    )
    with pytest.raises(UserError, match="Upgrade cmi"):
        ShardReader(copy, "train")


def sides(names, fraction, *other_sets):
    sets = [SampleSet("train", "train", [Sample(name, "", "", "") for name in names]), *other_sets]
    chunks = plan_chunks(Layout(None, sets, []), fraction)
    assert len({chunk.shard for chunk in chunks}) == len(chunks)
    return {sample.name: chunk.split for chunk in chunks for sample in chunk.samples}


@given(st.sets(st.text()), st.sets(st.text()), st.floats(0, 0.9))
def test_an_image_stays_on_its_side_when_the_set_grows(names, more, fraction):
    before = sides(names, fraction)
    assert set(before) == names
    assert before.items() <= sides(names | more, fraction).items()


def test_the_share_held_out():
    names = [f"COME_Train_{number}" for number in range(8025)]
    assert list(sides(names, 0.05).values()).count("validation") == pytest.approx(401, abs=60)
    own = SampleSet("val", "validation", [Sample("own", "", "", "")])
    assert list(sides(names, 0.05, own).values()).count("validation") == 1
