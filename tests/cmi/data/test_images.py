import io
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps

from cmi.data.depth_files import decode_depth
from cmi.data.images import BadImage, decode_photo, decode_prediction, read_file
from cmi.data.masks import decode_mask
from cmi.data.preprocess import align
from tests.support import encoded, scene

RGB, DEPTH, MASK = scene()


def test_grey_cmyk_and_16_bit_photos():
    grey = RGB[..., 1]
    assert np.array_equal(decode_photo(encoded(grey)).pixels, np.dstack([grey] * 3))
    assert np.array_equal(decode_photo(encoded(grey.astype(np.uint16) * 257)).pixels, np.dstack([grey] * 3))
    cmyk = encoded(Image.fromarray(RGB).convert("CMYK"), "JPEG", quality=98)
    assert cv2.absdiff(decode_photo(cmyk).pixels, RGB).mean() < 2


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_as_viewers_do(orientation, kind):
    image = Image.fromarray(RGB)
    image.getexif()[0x0112] = orientation
    photo = decode_photo(encoded(image, kind, exif=image.getexif(), lossless=True))
    assert np.array_equal(photo.pixels, ImageOps.exif_transpose(image))
    assert photo.shape == photo.pixels.shape[:2]


@pytest.mark.parametrize("decode", [decode_photo, decode_depth, decode_mask, decode_prediction])
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "BMP", "WEBP"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.8])
def test_a_cut_off_file_is_refused(decode, kind, kept):
    data = encoded(RGB[..., 0], kind)
    with pytest.raises(BadImage):
        decode(data[: int(len(data) * kept)])


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [8001, 10_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(side):
    data = encoded(MASK)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(BadImage, match="64 megapixels"):
        decode_photo(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def encode_tiff(pixels, orientation=1):
    tifffile.imwrite(buffer := io.BytesIO(), pixels, extratags=[(0x0112, "H", 1, orientation)])
    return buffer.getvalue()


@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
def test_16_bit_rgb_is_scaled_by_its_significant_bits(bit_depth):
    wide = np.rint(RGB * ((2**bit_depth - 1) / 255)).astype(np.uint16)
    for data in (encode_tiff(wide), cv2.imencode(".png", wide[..., ::-1])[1].tobytes()):
        assert np.array_equal(decode_photo(data).pixels, RGB)
    assert cv2.absdiff(decode_photo(encode_tiff(wide // 8), bit_depth=bit_depth).pixels, RGB // 8).max() <= 1


@pytest.mark.parametrize("pixels", [RGB, RGB * np.uint16(257)], ids=["8 bits", "16 bits"])
@pytest.mark.parametrize(("orientation", "turns"), [(6, 1), (8, 3)])
def test_a_mask_made_for_a_tiffs_stored_pixels_is_rotated_with_it(pixels, orientation, turns):
    photo = decode_photo(encode_tiff(np.rot90(pixels, turns), orientation))
    assert np.array_equal(photo.pixels, RGB)
    assert np.array_equal(align(decode_mask(encoded(np.rot90(MASK, turns))), photo), MASK)


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_colours_under_alpha_zero_affect_nothing(scale):
    photo = decode_photo(cv2.imencode(".png", np.dstack([RGB[..., ::-1], MASK]) * scale)[1].tobytes())
    assert np.array_equal(photo.pixels, RGB * (MASK > 0)[..., None])
    assert np.array_equal(photo.alpha, MASK)


@pytest.mark.parametrize("kind", ["HEIF", "AVIF"])
def test_heic_and_avif_are_read_upright(kind):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = decode_photo(encoded(np.rot90(RGB), kind, quality=95, exif=exif.tobytes()))
    assert photo.shape == RGB.shape[:2]
    assert cv2.absdiff(photo.pixels, RGB).mean() < 5


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"optimize": True}]
)
@pytest.mark.parametrize("grey", [False, True])
def test_a_jpeg_with_missing_scan_data_is_corrupt_and_one_with_a_grey_corner_is_not(options, grey):
    pixels = RGB[..., 1].copy() if grey else RGB.copy()
    pixels[-16:, -32:] = 128
    data = encoded(pixels, "JPEG", quality=95, **options)
    assert decode_photo(data).shape == decode_photo(data + bytes(100), at_least=8).shape == RGB.shape[:2]
    middle = (data.index(b"\xff\xda") + len(data)) // 2
    for damaged in (data[:middle] + b"\xff\xd9", data[:middle] + bytes(len(data) - middle)):
        for at_least in (None, 8):
            with pytest.raises(BadImage, match="corrupt"):
                decode_photo(damaged, at_least)


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "a.png").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(BadImage, match="git lfs pull"):
        read_file(tmp_path / "a.png")
