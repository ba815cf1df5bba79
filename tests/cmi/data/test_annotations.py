"""Annotations in the directory structures that CVAT, Label Studio, Roboflow and LabelMe write."""

import base64
import json
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from cmi.data.annotations.rasterize import rasterize_annotation
from cmi.data.annotations.regions import VOID
from cmi.data.discover import discover
from cmi.data.images import BadImage, Picture, read_file
from cmi.data.layout import Roots
from cmi.data.shards import ShardReader
from cmi.data.supervision import find_data
from cmi.data.survey import survey
from tests.support import count_samples, create_files, encoded, list_fatal_problems, scene, tiny_config

SHAPE = (48, 64)
RGB = Picture(np.zeros((*SHAPE, 3), np.uint8), 1, SHAPE)
CATEGORIES = [{"id": 1, "name": "cat"}, {"id": 2, "name": "Dog"}]
CAT_POLYGON = [8, 6, 24, 6, 24, 18, 8, 18]
YOLO_TEXT = "0 0.125 0.125 0.375 0.125 0.375 0.375 0.125 0.375\r\n1 0.5 0.5 0.75 0.5 0.75 0.75 0.5 0.75\r\n"


def draw_box(top, bottom, left, right):
    mask = np.zeros(SHAPE, np.uint8)
    mask[top:bottom, left:right] = 255
    return mask


CAT, DOG = draw_box(6, 18, 8, 24), draw_box(24, 36, 32, 48)


def encode_rle(mask, is_compressed):
    if is_compressed:
        counts = coco_mask.encode(np.asfortranarray(mask // 255))["counts"].decode()
    else:
        edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
        counts = np.diff([0, *edges, mask.size]).tolist()
    return {"size": list(SHAPE), "counts": counts}


def format_coco(file_names, *objects):
    objects = objects or (
        {"category_id": 1, "segmentation": [CAT_POLYGON]},
        {"category_id": 2, "segmentation": encode_rle(DOG, False), "iscrowd": 1},
    )
    images = [{"id": i, "file_name": name, "height": 48, "width": 64} for i, name in enumerate(file_names)]
    annotations = [{"image_id": image["id"], **one} for image in images for one in objects]
    return json.dumps({"images": images, "annotations": annotations, "categories": CATEGORIES})


def format_labelme(*shapes):
    shapes = shapes or (
        {"label": "cat", "shape_type": "rectangle", "points": [[8, 6], [23, 17]]},
        {"label": "dog", "shape_type": "mask", "points": [[32, 24], [47, 35]], "mask": encode_bitmap(12, 16)},
        {"label": "cat", "shape_type": "point", "points": [[1, 1]]},
        {"label": "cat", "shape_type": "linestrip", "points": [[0, 40], [60, 40], [60, 0]]},
    )
    return json.dumps({"imageHeight": 48, "imageWidth": 64, "shapes": shapes})


def encode_bitmap(height, width):
    return base64.b64encode(encoded(np.ones((height, width), np.uint8))).decode()


def format_labelme_xml(name):
    points = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in np.reshape(CAT_POLYGON, (-1, 2)))
    return (
        "<annotation><imagesize><nrows>48</nrows><ncols>64</ncols></imagesize>"
        f"<object><name>cat</name><deleted>0</deleted><polygon>{points}<username/></polygon></object>"
        f"<object><name>dog</name><segm><mask>{name}_mask_0.png</mask></segm></object></annotation>"
    )


def repeat_for_names(contents):
    return {path.format(name): content for path, content in contents.items() for name in "ab"}


DOG_BITMAP = encoded(np.dstack([DOG, DOG // 2, DOG * 0, DOG // 2]))
YOLO_NAMES = "names:\n  0: cat\n  1: dog\npath: .\ntrain: train.txt\n"
EXPORTS = {
    "CVAT COCO": (
        "images/default/{}.jpg",
        {"annotations/instances_default.json": format_coco(["a.jpg", "b.jpg"])},
    ),
    "Label Studio COCO": (
        "images/1f2e3d4c-{}.jpg",
        {"result.json": format_coco(["images\\1f2e3d4c-a.jpg", "../../media/upload/1/1f2e3d4c-b.jpg"])},
    ),
    "Roboflow COCO": (
        "train/{}_jpg.rf.0a1b.jpg",
        {"train/_annotations.coco.json": format_coco(["a_jpg.rf.0a1b.jpg", "b_jpg.rf.0a1b.jpg"])},
    ),
    "COCO": (
        "train2017/{}.jpg",
        {
            "annotations/instances_train2017.json": format_coco(["a.jpg", "b.jpg"]),
            "annotations/captions_train2017.json": format_coco(["a.jpg", "b.jpg"], {"caption": "pets"}),
        },
    ),
    "CVAT YOLO": (
        "images/train/{}.jpg",
        repeat_for_names({"labels/train/{}.txt": YOLO_TEXT})
        | {"data.yaml": YOLO_NAMES, "train.txt": "data/images/train/a.jpg\ndata/images/train/b.jpg\n"},
    ),
    "Label Studio YOLO": (
        "images/1f2e3d4c-{}.jpg",
        repeat_for_names({"labels/1f2e3d4c-{}.txt": YOLO_TEXT})
        | {"classes.txt": "cat\ndog\n", "notes.json": "{}"},
    ),
    "YOLO beside images": ("{}.jpg", repeat_for_names({"{}.txt": YOLO_TEXT}) | {"classes.txt": "cat\ndog"}),
    "LabelMe": ("RGB/{}.jpg", repeat_for_names({"RGB/{}.json": format_labelme()})),
    "LabelMe in a directory": ("RGB/{}.jpg", repeat_for_names({"json/{}.json": format_labelme()})),
    "CVAT LabelMe": (
        "default/{}.jpg",
        {f"default/{name}.xml": format_labelme_xml(name) for name in "ab"}
        | repeat_for_names({"default/{}_mask_0.png": DOG_BITMAP}),
    ),
}


def write_export(root, rgb_pattern, contents):
    for seed, name in enumerate("ab"):
        rgb, depth, _ = scene(seed)
        contents = contents | {
            rgb_pattern.format(name): encoded(rgb, "JPEG"),
            f"depth/{name}.png": encoded(depth),
        }
    create_files(root, *contents)
    for path, content in contents.items():
        (root / path).write_bytes(content if isinstance(content, bytes) else content.encode())


def read_mask(layout, sample, foreground=None):
    roots = pickle.loads(pickle.dumps(layout.roots))
    return rasterize_annotation(read_file(roots / sample.mask), sample.mask, roots, RGB, foreground).pixels


def rasterize_text(text, suffix="json", foreground=None):
    return rasterize_annotation(text.encode(), f"a.{suffix}", Roots(None), RGB, foreground).pixels


@pytest.mark.parametrize("export", EXPORTS)
def test_exports_give_exact_masks(export, tmp_path):
    write_export(tmp_path / "data", *EXPORTS[export])
    for root in (
        tmp_path / "data",
        tmp_path / shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data"),
    ):
        layout = discover(root)
        assert layout.problems == []
        [found] = layout.sets
        assert (found.split, [sample.depth for sample in found.samples]) == (
            "train",
            ["depth/a.png", "depth/b.png"],
        )
        assert np.array_equal(read_mask(layout, found.samples[0]), CAT | DOG)
        assert np.array_equal(read_mask(layout, found.samples[1], ["dog"]), DOG)


@pytest.mark.parametrize("export", ["CVAT COCO", "Label Studio YOLO", "LabelMe"])
def test_annotations_reach_the_shards(export, tmp_path):
    write_export(tmp_path / "data/test", *EXPORTS[export])
    config = tiny_config("data.foreground=[cat]").data
    problems = survey(discover(tmp_path / "data", testing=True), config, tmp_path / "shards").problems
    assert [problem for problem in problems if problem.fatal] == []
    assert np.array_equal(ShardReader(tmp_path / "shards", "test")[0].mask, CAT)


def test_coco_file_names_state_splits_and_an_edit_changes_the_signature(tmp_path):
    contents = {
        "annotations/train.json": format_coco(["a.jpg", "lost.jpg"]),
        "test.json": format_coco(["b.jpg"]),
    }
    write_export(tmp_path, "images/{}.jpg", contents)
    layout = discover(tmp_path)
    assert [(one.split, one.samples[0].name, len(one.samples)) for one in layout.sets] == [
        ("test", "b", 1),
        ("train", "a", 1),
    ]
    assert "lost.jpg" in str(layout.problems)
    sample = layout.sets[0].samples[0]
    signatures = list(layout.signatures([sample.mask]))
    (tmp_path / "test.json").write_text(format_coco(["b.jpg"], {"segmentation": [CAT_POLYGON]}))
    assert list(layout.signatures([sample.mask])) != signatures
    assert np.array_equal(read_mask(layout, sample), CAT)


def test_equal_file_names_in_two_sets_get_their_own_coco_file(tmp_path):
    for split, one in {"train": [CAT_POLYGON], "test": encode_rle(DOG, True)}.items():
        coco = format_coco(["a.jpg", "b.jpg"], {"segmentation": one})
        write_export(tmp_path / split, "images/{}.jpg", {"labels.json": coco})
    layout = discover(tmp_path)
    masks = [read_mask(layout, found.samples[0]) for found in layout.sets]
    assert np.array_equal(masks, [DOG, CAT])


def test_a_yolo_image_without_a_file_has_no_objects(tmp_path):
    write_export(tmp_path, "images/{}.jpg", {"labels/a.txt": YOLO_TEXT})
    layout = discover(tmp_path)
    assert [read_mask(layout, sample).any() for sample in layout.samples] == [True, False]
    assert [problem.path for problem in layout.problems] == ["images/b.jpg"]


def test_pascal_voc_has_class_masks_lists_and_a_label_map(tmp_path):
    directories = {
        "JPEGImages": "jpg",
        "depth": "png",
        "SegmentationClass": "png",
        "SegmentationObject": "png",
    }
    directories |= {"Annotations": "xml"}
    create_files(tmp_path, *(f"{d}/{name}.{suffix}" for d, suffix in directories.items() for name in "abc"))
    create_files(tmp_path, "JPEGImages/boxes_only.jpg", "ImageSets/Segmentation/train.txt")
    for name, text in {"train": "a\nb\n", "val": "c\n", "trainval": "a\nb\nc\n"}.items():
        (tmp_path / f"ImageSets/Segmentation/{name}.txt").write_text(text)
    layout = discover(tmp_path)
    assert count_samples(layout) == {("train", "train"): 2, ("validation", "validation"): 1}
    mask = layout.sets[0].samples[0].mask
    assert (mask, layout.roots.find_label_map(mask).names[15]) == ("SegmentationClass/a.png", "person")
    (tmp_path / "labelmap.txt").write_text(
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\npot hole:250,50,83::\n"
    )
    label_map = discover(tmp_path).roots.find_label_map(mask)
    assert (label_map.names[1], label_map.colors[1]) == ("pot hole", (250, 50, 83))


def test_labelme_trains_on_polygons_and_is_scored_as_masks(tmp_path):
    for split in ("train", "test"):
        write_export(tmp_path / split, *EXPORTS["LabelMe"])
    config, layout = find_data(tmp_path, tiny_config())
    assert (config.task, layout.problems) == ("polygon", [])
    assert [found.roles[-1] for found in layout.sets] == ["mask", "polygon"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            repeat_for_names({"poses/{}.txt": "1.0 0.0 0.0 0.5\n", "RGB/{}.json": '{"fx": 525}'}),
            "has no masks",
        ),
        ({"result.json": format_coco(["a.jpg"], {"bbox": [1, 1, 5, 5], "segmentation": []})}, "not boxes"),
        ({"annotations/instances.json": format_coco(["a.jpg"])[:-9]}, "not valid JSON"),
    ],
    ids=["metadata", "boxes", "truncated"],
)
def test_files_that_hold_no_masks_are_not_labels(contents, message, tmp_path):
    write_export(tmp_path, "RGB/{}.jpg", contents)
    layout = discover(tmp_path)
    assert list_fatal_problems(layout) == ["."]
    assert message in str(layout.problems)


@given(seed=st.integers(0, 999), density=st.floats(0, 1), is_compressed=st.booleans())
def test_rle_round_trip(seed, density, is_compressed):
    mask = (np.random.default_rng(seed).random(SHAPE) < density) * np.uint8(255)
    assert np.array_equal(
        rasterize_text(format_coco(["a"], {"segmentation": encode_rle(mask, is_compressed)})), mask
    )


def test_boxes_without_outlines_and_ignored_shapes_are_void():
    coco = format_coco(["a"], {"segmentation": [CAT_POLYGON]}, {"segmentation": [], "bbox": [32, 24, 16, 12]})
    labelme = format_labelme(
        {"label": "background", "shape_type": "rectangle", "points": [[0, 0], [63, 47]]},
        {"label": "cat", "shape_type": "oriented_rectangle", "points": [[8, 6], [23, 6], [23, 17], [8, 17]]},
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[47, 35], [32, 24]]},
    )
    for text in (coco, labelme):
        assert np.array_equal(rasterize_text(text), np.where(DOG, VOID, CAT))


def test_labelme_shapes_are_clipped_to_the_image():
    shapes = [
        {"shape_type": "mask", "points": [[x, y], [x + 9, y + 9]], "mask": encode_bitmap(10, 10)}
        for x, y in ((-4, -2), (60, 45))
    ]
    assert np.array_equal(
        rasterize_text(format_labelme(*shapes)), draw_box(0, 8, 0, 6) | draw_box(45, 48, 60, 64)
    )
    circle = rasterize_text(format_labelme({"shape_type": "circle", "points": [[30, 24], [30, 44]]}))
    assert np.count_nonzero(circle) == pytest.approx(np.pi * 20**2, rel=0.02)


def format_rle_coco(counts, size=SHAPE):
    return format_coco(["a"], {"segmentation": {"size": size, "counts": counts}})


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        (format_rle_coco([5, 5]), "json", "do not add up"),
        (format_rle_coco(encode_rle(DOG, True)["counts"] * 2), "json", "do not add up"),
        (format_rle_coco("55"), "json", "do not add up"),
        (format_rle_coco("5o"), "json", "do not add up"),
        (format_rle_coco([4], (2, 2)), "json", "of size"),
        (format_coco(["a"], {"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}), "json", "odd number"),
        (format_coco(["a"], {"segmentation": [[0, 0, 9e4, 9e4] * 100]}), "json", "perimeter"),
        ("0 0.5 0.5 0.2 0.2", "txt", "bounding boxes"),
        ("0 10 10 50 10 50 40", "txt", "line 1"),
        ("\n0 0,1 0,1 0,5 0,1 0,5 0,5", "txt", "line 2"),
        (
            "<annotation><object><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></object></annotation>",
            "xml",
            "bounding boxes",
        ),
        ("<annotation>", "xml", "not a LabelMe or Pascal VOC"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_annotation_is_refused(text, suffix, message):
    with pytest.raises(BadImage, match=message):
        rasterize_text(text, suffix)


def test_foreground_by_index_and_with_a_misspelled_name():
    assert np.array_equal(rasterize_text(format_coco(["a"]), foreground=[2]), DOG)
    assert np.array_equal(rasterize_text(YOLO_TEXT, "txt", [0]), CAT)
    with pytest.raises(BadImage, match=r"no class 'dgo'.*1 cat, 2 Dog"):
        rasterize_text(format_coco(["a"]), foreground=["cat", "dgo"])
    with pytest.raises(BadImage, match=r"classes\.txt"):
        rasterize_text(YOLO_TEXT, "txt", ["cat"])
