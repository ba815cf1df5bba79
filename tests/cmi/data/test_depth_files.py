import io
import tempfile

import cv2
import numpy as np
import OpenEXR
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from cmi.data.depth_files import decode_depth
from cmi.data.images import BadImage
from cmi.data.preprocess import normalise_depth
from tests.support import encoded, scene

RGB, DEPTH, _ = scene()
METRES = (DEPTH / 1000).astype(np.float32)


def save_to_bytes(save, *arguments, **options):
    save(buffer := io.BytesIO(), *arguments, **options)
    return buffer.getvalue()


def encode_exr(channels):
    with tempfile.NamedTemporaryFile(suffix=".exr") as file:
        OpenEXR.File({"type": OpenEXR.scanlineimage}, channels).write(file.name)
        return file.read()


@pytest.mark.parametrize(
    "data",
    [
        encoded(DEPTH),
        encoded(DEPTH, "TIFF"),
        encoded(DEPTH, "PPM"),
        encoded(DEPTH.astype(np.float32), "TIFF"),
        cv2.imencode(".png", np.dstack([DEPTH] * 3))[1].tobytes(),
    ],
    ids=["png", "tiff", "pgm", "float", "three channels"],
)
def test_wide_depth_keeps_every_bit(data):
    assert np.array_equal(decode_depth(data).pixels, DEPTH)


@pytest.mark.parametrize(("kind", "tolerance"), [("PNG", 0), ("BMP", 0), ("JPEG", 4)])
def test_depth_in_three_equal_channels(kind, tolerance):
    depth = (DEPTH // 24).astype(np.uint8)
    decoded = decode_depth(encoded(np.dstack([depth] * 3), kind, quality=98)).pixels
    assert cv2.absdiff(decoded, depth).max() <= tolerance


ARRAYS = {
    "npy": save_to_bytes(np.save, METRES),
    "npy of H x W x 1": save_to_bytes(np.save, METRES[..., None].astype(">f8")),
    "npy in column order": save_to_bytes(np.save, np.asfortranarray(METRES)),
    "npz": save_to_bytes(np.savez_compressed, METRES),
    "npz with other arrays": save_to_bytes(np.savez, intrinsics=np.eye(3), depth=METRES),
    "pfm": b"Pf\n64 48\n-1.0\n" + METRES[::-1].astype("<f4").tobytes(),
    "exr": encode_exr({"Z": METRES, "R": 0 * METRES}),
    "exr in three channels": encode_exr({"R": METRES, "G": METRES, "B": METRES}),
    "float64 tiff": save_to_bytes(tifffile.imwrite, METRES.astype(np.float64)),
    "big-endian float64 tiff": save_to_bytes(tifffile.imwrite, METRES.astype(">f8"), compression="zlib"),
    "float64 tiff from OpenCV": cv2.imencode(".tiff", METRES.astype(np.float64))[1].tobytes(),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_array_formats_keep_their_values(kind):
    assert np.array_equal(decode_depth(ARRAYS[kind]).pixels, METRES)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["npy", "npz", "pfm", "exr", "float64 tiff"])
@pytest.mark.parametrize("kept", [0.002, 0.01, 0.6])
def test_a_truncated_array_file_is_refused(kind, kept):
    with pytest.raises(BadImage):
        decode_depth(ARRAYS[kind][: int(len(ARRAYS[kind]) * kept)])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (save_to_bytes(np.save, np.array([{}])), "numbers"),
        (save_to_bytes(np.save, np.stack([METRES, METRES])), "one H x W channel"),
        (save_to_bytes(np.savez, a=METRES, b=METRES), "no array named depth"),
        (b"Pf\n60000 60000\n-1.0\n", "64 megapixels"),
        (encoded(RGB), "neither a known colour map"),
    ],
    ids=["pickle", "stack", "npz", "huge", "photo"],
)
def test_a_file_that_is_not_one_depth_map_is_refused(data, message):
    with pytest.raises(BadImage, match=message):
        decode_depth(data)


@pytest.mark.parametrize("shifts", [(0, 8, 16), (16, 8, 0)], ids=["low byte first", "high byte first"])
@pytest.mark.parametrize("units_per_mm", [1, 16.777])
@pytest.mark.parametrize("seed", range(3))
def test_depth_packed_over_channels_is_unpacked(shifts, units_per_mm, seed):
    values = (scene(seed, (96, 128))[1] * float(units_per_mm)).astype(np.int32)
    packed = np.dstack([values >> shift & 255 for shift in shifts]).astype(np.uint8)
    assert np.array_equal(decode_depth(encoded(packed)).pixels, values)


@pytest.mark.parametrize("colour_map", [cv2.COLORMAP_JET, cv2.COLORMAP_TURBO, cv2.COLORMAP_INFERNO])
def test_a_known_colour_map_is_undone(colour_map):
    levels = (DEPTH // 24).astype(np.uint8)
    data = encoded(cv2.applyColorMap(levels, colour_map)[..., ::-1])
    assert cv2.absdiff(decode_depth(data).pixels, levels).max() <= 1


@settings(max_examples=40)
@given(seed=st.integers(0, 999), scale=st.sampled_from([1, 2, 3]), multiple=st.sampled_from([1, 2, 4, 5, 8]))
def test_rotated_bits_are_restored_and_other_maps_are_untouched(seed, scale, multiple):
    depth = scene(seed, (96, 128))[1] * scale
    restored = decode_depth(encoded((depth << 3) | (depth >> 13))).pixels
    assert cv2.absdiff(normalise_depth(restored, 32), normalise_depth(depth, 32)).max() < 50
    assert np.array_equal(decode_depth(encoded(depth * multiple // 2)).pixels, depth * multiple // 2)
