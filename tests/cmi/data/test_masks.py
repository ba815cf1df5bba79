import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cmi.data.annotations.label_maps import LabelMap
from cmi.data.images import BadImage
from cmi.data.mask_inference import infer_mask_format
from cmi.data.masks import MaskFormat, decode_mask
from tests.support import encoded, scene

RGB, _, MASK = scene(shape=(96, 128))
ON = (MASK > 0).astype(np.uint8)
FULL = np.full_like(MASK, 255)
INSTANCES = ON + ON * (np.arange(128) > np.nonzero(ON)[1].mean())
OUTLINE = cv2.dilate(MASK, np.ones((5, 5))) - MASK
VIRIDIS = [68, 1, 84, 253, 231, 37]


def palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours)
    return image


MASKS = {
    "grey": encoded(MASK),
    "1 bit": encoded(MASK > 0),
    "0 and 1": encoded(ON),
    "0 and 1 in three channels": encoded(np.dstack([ON] * 3)),
    "0 and 1 in 16 bits": encoded(ON.astype(np.uint16)),
    "16 bits": encoded(MASK.astype(np.uint16) * 257),
    "float": encoded(ON.astype(np.float32), "TIFF"),
    "grey edges": encoded(np.where(ON, 129, 128).astype(np.uint8)),
    "palette": encoded(palette(ON, [0, 0, 0, 255, 255, 255])),
    "palette with white first": encoded(palette(1 - ON, [255, 255, 255, 0, 0, 0])),
    "palette in dark red": encoded(palette(ON, [0, 0, 0, 128, 0, 0])),
    "palette with a clear background": encoded(palette(ON, [0, 0, 0, 128, 0, 0]), transparency=0),
    "opaque RGBA": encoded(np.dstack([MASK] * 3 + [FULL])),
    "white on clear": encoded(np.dstack([FULL] * 3 + [MASK])),
    "black on clear": encoded(np.dstack([0 * FULL] * 3 + [MASK])),
    "cut-out": encoded(np.dstack([RGB, MASK])),
    "grey and alpha": encoded(np.dstack([MASK, FULL])),
    "JPEG": encoded(np.dstack([MASK] * 3), "JPEG", quality=90),
    "BMP": encoded(MASK, "BMP"),
    "GIF": encoded(MASK, "GIF"),
    "GIF of 0 and 1": encoded(ON, "GIF"),
    "one class ID": encoded(ON * 3),
    "one grey level": encoded(ON * 128),
    "class ID in the red channel": encoded(np.dstack([ON, 0 * ON, 0 * ON])),
    "instances in two grey levels": encoded(np.array([0, 85, 255], np.uint8)[INSTANCES]),
    "instances in 16 bits": encoded(INSTANCES.astype(np.uint16)),
    "large instance IDs": encoded(np.array([0, 1000, 26001], np.uint16)[INSTANCES]),
    "instances in a palette": encoded(palette(INSTANCES, [0, 0, 0, 128, 0, 0, 0, 128, 0])),
    "almost opaque": encoded(
        np.dstack([MASK, 0 * MASK, 0 * MASK, FULL - np.eye(*MASK.shape, dtype=np.uint8)])
    ),
    "trimap": encoded(np.maximum(MASK, cv2.dilate(ON, np.ones((15, 15))) * 128)),
}


@pytest.mark.parametrize("kind", MASKS)
def test_every_kind_of_mask_reads_as_the_clean_one(kind):
    assert np.array_equal(decode_mask(MASKS[kind]).pixels, MASK)


@pytest.mark.parametrize(
    "data", [encoded(0 * MASK), encoded(0 * MASK, "JPEG"), encoded(np.dstack([FULL] * 3 + [0 * FULL]))]
)
def test_an_empty_mask_stays_empty(data):
    assert not decode_mask(data).pixels.any()


@pytest.mark.parametrize("data", [encoded(INSTANCES), encoded(ON, "JPEG"), encoded(palette(ON, VIRIDIS))])
def test_an_ambiguous_mask_names_the_setting(data):
    with pytest.raises(BadImage, match=r"data\.foreground"):
        decode_mask(data)


@pytest.mark.parametrize(
    ("data", "foreground", "expected"),
    [
        (encoded(INSTANCES), [2], INSTANCES == 2),
        (encoded(INSTANCES), ["1-2"], ON),
        (encoded(INSTANCES), ["Dog"], INSTANCES == 2),
        (encoded(np.array([0, 85, 255], np.uint8)[INSTANCES]), [85], INSTANCES == 1),
        (encoded(255 - MASK), [0], ON),
        (encoded(255 - MASK, "JPEG", quality=90), [0], ON),
        (encoded(palette(ON, VIRIDIS)), [1], ON),
        (encoded(palette(ON, VIRIDIS).convert("RGB")), ["#fde725"], ON),
    ],
)
def test_the_foreground_setting_selects_values_ranges_names_and_colours(data, foreground, expected):
    mask_format = MaskFormat.parse(foreground, LabelMap("", {0: "background", 1: "cat", 2: "dog"}))
    assert np.array_equal(decode_mask(data, mask_format).pixels, expected * 255)


def test_a_label_map_gives_the_classes_of_colours():
    colours = {0: (200, 200, 0), 1: (10, 20, 30), 2: (0, 90, 200)}
    label_map = LabelMap("", {0: "background", 1: "cat", 2: "dog"}, colours)
    data = encoded(np.array(list(colours.values()), np.uint8)[INSTANCES])
    assert np.array_equal(decode_mask(data, MaskFormat.parse(None, label_map)).pixels, MASK)
    assert np.array_equal(decode_mask(data, MaskFormat.parse(["cat"], label_map)).pixels > 0, INSTANCES == 1)


VOC_PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0, *[0] * 3 * 252, 224, 224, 192]


@pytest.mark.parametrize(
    "data",
    [
        encoded(ON + OUTLINE),
        encoded(ON * 62 + OUTLINE),
        encoded(ON.astype(np.uint16) + OUTLINE * np.uint16(257)),
        encoded(palette(INSTANCES + OUTLINE, VOC_PALETTE)),
        encoded(palette(INSTANCES + OUTLINE, VOC_PALETTE).convert("RGB")),
    ],
    ids=["grey", "large ID", "16 bits", "palette", "VOC colours"],
)
def test_a_void_border_is_neither_object_nor_background(data):
    assert np.array_equal(decode_mask(data).pixels, np.dstack([MASK, ~OUTLINE]))


@given(seed=st.integers(0, 999), sigma=st.floats(0.4, 6), kind=st.sampled_from(["PNG", "JPEG"]))
def test_soft_edges_are_cut_above_128(seed, sigma, kind):
    data = encoded(cv2.GaussianBlur(scene(seed, (96, 128))[2], (0, 0), sigma), kind)
    grey = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_GRAYSCALE)
    assert np.array_equal(decode_mask(data).pixels > 0, grey > 128)


def decode_as_one_set(directory, masks, foreground=None):
    paths, problems = [directory / f"{index}.png" for index in range(len(masks))], []
    for path, mask in zip(paths, masks, strict=True):
        path.write_bytes(encoded(mask))
    mask_format = infer_mask_format(paths, foreground, problems, "set")
    return [decode_mask(path.read_bytes(), mask_format).pixels for path in paths], problems


def test_255_is_void_in_a_file_without_an_object_if_it_is_in_the_set(tmp_path):
    decoded, problems = decode_as_one_set(tmp_path, [ON + OUTLINE, ON + OUTLINE, OUTLINE])
    assert not problems
    assert np.array_equal(decoded[2], np.dstack([0 * MASK, ~OUTLINE]))


def test_saliency_graded_by_votes_is_cut_above_128_in_every_file(tmp_path):
    levels = [(85, 255), (28, 255), (113, 199), (57, 142), (170, 227), (85, 113)]
    masks = [np.array([0, *pair], np.uint8)[INSTANCES] for pair in levels]
    decoded, problems = decode_as_one_set(tmp_path, masks)
    assert [problem.fatal for problem in problems] == [False]
    assert all(np.array_equal(found > 0, mask > 128) for found, mask in zip(decoded, masks, strict=True))


@pytest.mark.parametrize("class_ids", [(1, 2), (3, 7, 62), (40, 50, 62, 70, 81)])
def test_a_different_class_in_each_file_is_one_problem(tmp_path, class_ids):
    masks = [ON * class_id for class_id in class_ids]
    decoded, problems = decode_as_one_set(tmp_path, masks)
    if min(class_ids) < 32:
        assert [(problem.fatal, "data.foreground" in problem.message) for problem in problems] == [
            (True, True)
        ]
    else:  # Visible grey levels, one to a file, can only be the object.
        assert not problems
        assert all(np.array_equal(one, MASK) for one in decoded)


@pytest.mark.parametrize("foreground", [[2], ["dog"]])
def test_listed_classes_leave_a_black_and_white_set_as_it_is(tmp_path, foreground):
    decoded, problems = decode_as_one_set(tmp_path, [MASK], foreground)
    assert not problems
    assert np.array_equal(decoded[0], MASK)
