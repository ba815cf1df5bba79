"""Split lists, path lists and archives."""

import io
import pickle
import shutil
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cmi.data import archives
from cmi.data.discover import discover
from cmi.data.images import BadImage, read_file
from cmi.data.scenes import write_scenes
from cmi.data.shards import ShardReader
from cmi.data.survey import survey
from cmi.errors import UserError
from tests.support import count_samples, create_files, create_set, list_fatal_problems, tiny_config

FIVE_AND_THREE = {"train": list("01234"), "test": list("567")}
HEADER = "rgb,depth,mask,split,clip\n"
ROWS = "a/é.jpg,b/x.png,c/p.png,train,one\na/2.jpg,,c/q.png,train,two\na/3.jpg,b/z.png,c/r.png,test,three\n"


def write_files(root, contents):
    for path, content in contents.items():
        create_files(root, path)
        (root / path).write_bytes(content if isinstance(content, bytes) else content.encode())


def list_names(layout):
    assert list_fatal_problems(layout) == []
    return {found.split: [sample.name for sample in found.samples] for found in layout.sets}


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "0\n1\n2\n3\n4\n", "test.txt": "RGB/5.jpg\nRGB/6.jpg\nRGB/7.jpg"},
        {"test.txt": "\ufeff# held out\r\n0005 \r\n\r\n.\\RGB\\6.JPG\r\n/home/me/data/GT/7.png\r\n"},
        {"splits/test_list.txt": "5\n6\n7\n".encode("utf-16")},
        {"NLPR_test.lst": "".join(f"RGB/{i}.jpg depth/{i}.png GT/{i}.png\n" for i in (5, 6, 7))},
        {"trainval.txt": "0\n1\n2\n3\n4\n", "test.txt": "5\n6\n7\n", "train_log.txt": "7\n"},
        {
            "ImageSets/Segmentation/test.txt": "5\n6\n7\n",
            "ImageSets/Main/test.txt": "0\n",
            "ImageSets/Main/cat_test.txt": "1 -1\n",
        },
        {"split.csv": "name,split\n" + "".join(f"{i},{'train' if i < 5 else 'Test'}\n" for i in range(8))},
        {"meta.csv": "My images;;\n\nFile name;label;Set\n5.jpg;cat;test\n6.jpg;dog;test\n7.jpg;cat;test\n"},
        {"test.csv": "5.0\n6.0\n7.0\n"},
        {"test.txt": "filename\n5\n6\n7\n"},
        {"meta.csv": ",frame,split\n0,5,test\n1,6,test\n2,7,test\n"},
        {"meta.csv": "id,name,split\n0,5,test\n1,6,test\n2,7,test\n"},
        {"test.csv": "id,score\n5,1\n6,1\n7,1\n", "scores.csv": "set,name,mae\ntest,0,1\n"},
        {"train.txt": "\n".join("01234567"), "test.txt": "5\n6\n7\n"},
    ],
    ids=lambda lists: "+".join(lists),
)
def test_split_lists_are_obeyed(lists, tmp_path):
    create_set(tmp_path, 8)
    write_files(tmp_path, lists)
    assert list_names(discover(tmp_path)) == FIVE_AND_THREE
    assert list_names(discover(tmp_path, testing=True)) == {"test": FIVE_AND_THREE["test"]}
    assert len(discover(tmp_path, roles_needed=("rgb", "depth")).sets[0].samples) == 8


def test_split_lists_divide_rgb_nir_pairs(tmp_path):
    create_files(tmp_path, *(f"{role}/{index}.png" for role in ("rgb", "nir") for index in range(8)))
    write_files(tmp_path, {"test.txt": "5\n6\n7\n"})
    assert list_names(discover(tmp_path, roles_needed=("rgb", "nir"))) == FIVE_AND_THREE
    assert list_names(discover(tmp_path, roles_needed=("rgb", "nir"), testing=True)) == {"test": list("567")}


def test_unlisted_images_and_unknown_names_are_counted(tmp_path):
    create_set(tmp_path, 8)
    write_files(tmp_path, {"train.txt": "0\n1\nlost\n", "val.txt": "2\n"})
    layout = discover(tmp_path)
    assert list_names(layout) == {"train": ["0", "1"], "validation": ["2"]}
    assert "train.txt lists 1 names that match no RGB image: lost." in map(str, layout.problems)
    assert "5 RGB images in no split list" in str(layout.problems)


def test_a_list_ignores_spare_directories_and_missing_clips(tmp_path):
    for directory in ("imgs_right", "imgs_left", "depth", "GT", "gray", "../maps"):
        create_files(tmp_path / "set" / directory, "a/0.png", "a/1.png")
    write_files(tmp_path, {"train.txt": "a/0\n", "test.txt": "a/1\nb/0\n"})
    assert list_names(discover(tmp_path)) == {"train": ["a/0"], "test": ["a/1"]}


@pytest.mark.parametrize(("name", "text"), [("test.txt", ""), ("split.csv", "name,fold\n0,1\n")])
def test_a_list_that_states_nothing_is_reported(name, text, tmp_path):
    create_set(tmp_path, 2)
    write_files(tmp_path, {name: text})
    assert [(problem.path, problem.fatal) for problem in discover(tmp_path).problems] == [(name, False)]


def test_a_misspelled_split_stops_training(tmp_path):
    create_set(tmp_path, 3)
    write_files(tmp_path, {"meta.csv": "name,split\n0,train\n1,test\n2,tets\n"})
    assert list_fatal_problems(discover(tmp_path)) == ["meta.csv"]


@pytest.mark.parametrize("text", ["a\nb\n", "5\n6\nseven\n"])
def test_a_test_list_that_may_leave_its_images_in_training_is_an_error(text, tmp_path):
    create_set(tmp_path, 8)
    write_files(tmp_path, {"test.txt": text})
    assert list_fatal_problems(discover(tmp_path)) == ["test.txt"]
    assert count_samples(discover(tmp_path, {"test.txt": "ignore"})) == {("train", "train"): 8}


def test_a_list_divides_a_training_directory_but_takes_nothing_from_a_test_directory(tmp_path):
    create_set(tmp_path / "train", 3)
    create_set(tmp_path / "test", 4)
    write_files(tmp_path, {"train.txt": "0\n1\n3\n", "val.txt": "2\n"})
    expected = {"train": ["0", "1"], "validation": ["2"], "test": ["0", "1", "2", "3"]}
    assert list_names(discover(tmp_path)) == expected


@pytest.mark.parametrize(
    ("pattern", "entry"),
    [
        ("{role}/{clip}/{frame}.png", "b"),
        ("{role}/{clip}/{frame}.png", "b/0\nb/1"),
        ("{clip}/{role}/{frame}.png", "b"),
        ("{clip}/{role}/{frame}.png", "b/0\nb/1"),
    ],
)
def test_a_list_may_name_clips(pattern, entry, tmp_path):
    roles = ("RGB", "depth", "GT")
    create_files(
        tmp_path, *(pattern.format(role=r, clip=c, frame=f) for r in roles for c in "ab" for f in "01")
    )
    write_files(tmp_path, {"train.txt": "a\n", "test.txt": entry})
    layout = discover(tmp_path)
    clips = {found.split: ["b/" in sample.rgb for sample in found.samples] for found in layout.sets}
    assert (clips, list_fatal_problems(layout)) == ({"train": [False] * 2, "test": [True] * 2}, [])


def encode_parquet():
    columns = zip(*(row.split(",") for row in ROWS.splitlines()), strict=True)
    table = pa.table(
        {k: [v or None for v in own] for k, own in zip(HEADER.strip().split(","), columns, strict=True)}
    )
    pq.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.csv", HEADER + ROWS),
        ("list.csv", ("sep=;\r\n" + (HEADER + ROWS).replace(",", ";").replace("/", "\\")).encode("cp1252")),
        ("list.tsv", (HEADER + ROWS).replace(",", "\t").encode("utf-16")),
        (
            "list.csv",
            "\ufeffImages,,,,\n,,,,\nImage Path, Depth Path, GT, Subset, Video ID\n" + ROWS + ",,,,\n",
        ),
        ("list.parquet", encode_parquet()),
    ],
    ids=["plain", "Excel", "UTF-16", "title", "Parquet"],
)
def test_a_path_list_pairs_any_files(name, content, tmp_path):
    create_files(tmp_path, *(cell for cell in ROWS.replace("\n", ",").split(",") if "/" in cell))
    write_files(tmp_path, {name: content})
    for root in (tmp_path, tmp_path / name):
        layout = discover(root)
        assert {(one.split, *sample[:4], sample.group) for one in layout.sets for sample in one.samples} == {
            ("train", "é", "a/é.jpg", "b/x.png", "c/p.png", "one"),
            ("train", "2", "a/2.jpg", None, "c/q.png", "two"),
            ("test", "3", "a/3.jpg", "b/z.png", "c/r.png", "three"),
        }
        assert [(problem.path, problem.kind) for problem in layout.problems] == [("a/2.jpg", "no_depth")]
        assert layout.root == tmp_path


def test_a_list_without_header_or_splits_keeps_test_directories_out_of_training(tmp_path):
    rows = [f"{tmp_path}/{s}/rgb/1.jpg,{s}/gt/1.png,{s}/depth/1.png\n" for s in ("a", "b", "test")]
    write_files(tmp_path, {"list.csv": "".join(rows)})
    layout = discover(tmp_path / "list.csv")
    assert list_names(layout) == {"train": ["a/rgb/1", "b/rgb/1"], "test": ["1"]}
    assert layout.sets[1].samples[0][1:4] == ("test/rgb/1.jpg", "test/depth/1.png", "test/gt/1.png")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("../x.jpg,b/1.png,c/1.png,train", "outside"),
        ("a/../../x.jpg,b/1.png,c/1.png,train", "outside"),
        ("a/1.jpg,/elsewhere/1.png,c/1.png,train", "outside"),
        ("a/1.jpg,C:\\depth\\1.png,c/1.png,train", "outside"),
        ("a/1.jpg,b/1.png,c/1.png,tets", "'tets'"),
        ("a/1.jpg,b/1.png,c/1.png,", "split ''"),
        ("a/3.jpg,b/z.png,c/r.png,train", "again"),
    ],
)
def test_a_bad_row_is_named(row, message, tmp_path):
    write_files(tmp_path, {"list.csv": HEADER + ROWS + row})
    [problem] = [problem for problem in discover(tmp_path / "list.csv").problems if problem.fatal]
    assert problem.path == "list.csv:5"
    assert message in problem.message


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("list.csv", "a,b\n1,2\n", "no column of RGB paths"),
        ("list.csv", "rgb,mask_a,mask_b\n1.jpg,1.png,2.png\n", "several mask columns"),
        ("list.parquet", "text", "not a valid Parquet"),
        ("data.zip", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("data.zip", "PK cut short", "cannot be read as an archive"),
        ("data.tar.gz", b"\x1f\x8b cut short", "cannot be decompressed"),
    ],
)
def test_an_unusable_dataset_file_is_refused(name, content, message, tmp_path):
    write_files(tmp_path, {name: content})
    with pytest.raises(UserError, match=message):
        discover(tmp_path / name)


@pytest.mark.parametrize(("archive_format", "base"), [("zip", "data"), ("tar", "."), ("gztar", "data")])
def test_an_archive_gives_the_shards_of_its_directory(archive_format, base, tmp_path):
    data = tmp_path / "parent/data"
    write_scenes(data, 3, 0, (48, 64))
    write_files(data, {"test.txt": "scene_0_2\n"})
    archive = shutil.make_archive(
        tmp_path / "data", archive_format, data if base == "." else data.parent, base
    )
    config = tiny_config("data.validation_fraction=0").data
    layout = pickle.loads(pickle.dumps(discover(tmp_path / archive)))
    assert layout.sets == discover(data).sets
    survey(layout, config, tmp_path / "actual")
    survey(discover(data), config, tmp_path / "expected")
    for split in ("train", "test"):
        actual, expected = (ShardReader(tmp_path / name, split) for name in ("actual", "expected"))
        assert len(actual) > 0
        assert actual.digest() == expected.digest()


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def test_a_windows_zip_is_read_and_a_change_to_it_is_noticed(tmp_path):
    members = {f"{role}\\1.png": role for role in ("RGB", "depth", "GT")}
    signatures = []
    for mask in (b"first", b"second"):
        layout = discover(write_zip(tmp_path / "data.zip", members | {"GT\\1.png": mask}))
        assert read_file(layout.roots / "GT/1.png") == mask
        signatures += layout.signatures(["GT/1.png"])
    assert signatures[0] != signatures[1]
    (tmp_path / "outside.png").touch()
    with pytest.raises(BadImage, match="No such file"):
        read_file(layout.roots / "../outside.png")


def test_archive_limits(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="leads outside"):
        discover(write_zip(tmp_path / "escape.zip", {"../RGB/1.png": ""}))
    monkeypatch.setattr(archives, "MIN_EXPANSION_LIMIT_BYTES", 1000)
    write_files(tmp_path, {"zeros/RGB/1.png": bytes(2_000_000)})
    for archive_format in ("zip", "gztar"):
        with pytest.raises(UserError, match="100 times its size"):
            discover(tmp_path / shutil.make_archive(tmp_path / "large", archive_format, tmp_path / "zeros"))


def test_tar_links_resolve_within_the_archive_only(tmp_path):
    create_set(tmp_path / "data", 1)
    write_files(tmp_path, {"data/GT/0.png": "inside", "outside.png": "outside"})
    for name, target in {"inside.tar": "0.png", "outside.tar": tmp_path / "outside.png"}.items():
        with tarfile.open(tmp_path / name, "w") as archive:
            archive.add(tmp_path / "data", "data")
            link = tarfile.TarInfo("data/GT/1.png")
            link.type, link.linkname = tarfile.SYMTYPE, str(target)
            archive.addfile(link)
    assert read_file(discover(tmp_path / "inside.tar").roots / "GT/1.png") == b"inside"
    with pytest.raises(UserError, match="leads to no file in it"):
        discover(tmp_path / "outside.tar")
    write_files(tmp_path, {"cut.tar": (tmp_path / "inside.tar").read_bytes()[: 3 * tarfile.BLOCKSIZE]})
    with pytest.raises(UserError, match="truncated"):
        discover(tmp_path / "cut.tar")
