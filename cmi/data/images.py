"""Opens image files, and decodes RGB images, region labels and saved predictions."""

import errno
import io
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from cmi.data.jpeg import is_truncated
from cmi.errors import UserError
from cmi.remote import AnyPath

MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 512 << 20
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF", "AVIF", "HEIF")
SUFFIXES = {
    *(".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm"),
    *(".gif", ".avif", ".heic", ".heif"),
}
DEPTH_SUFFIXES = {".npy", ".npz", ".pfm", ".exr"}
"""Array formats, which only depth may have."""
WIDE_MODES = ("I", "F", "I;16", "I;16B", "I;16L")
JPEG_FORMATS = ("JPEG", "MPO")

_RGB_BIT_DEPTHS = (8, 10, 12, 14, 16)
_PNG_BIT_DEPTH_OFFSET = 24
_PNG_START = struct.Struct(">4s12xIIxB11x4s")


class BadImage(UserError):
    """Says what is wrong with an image; the caller knows which file it is."""


@contextmanager
def naming(file: str) -> Iterator[None]:
    """Put a file's name before what is wrong with it."""
    try:
        yield
    except BadImage as error:
        raise UserError(f"{file} {error}") from None


@dataclass(frozen=True)
class Picture:
    """Pixels turned the way the file's EXIF orientation asks."""

    pixels: np.ndarray
    orientation: int
    shape: tuple[int, int]
    """Upright height and width in the file, which `pixels` may be a reduction of."""
    alpha: np.ndarray | None = None
    """Of an RGB image that is partly transparent."""


def read_file(path: AnyPath) -> bytes:
    try:
        if isinstance(path, Path) and path.stat().st_size > MAX_FILE_BYTES:
            raise OSError(errno.EFBIG, "too large")
        data = path.read_bytes() if isinstance(path, Path) else path.read_bytes(at_most=MAX_FILE_BYTES)
    except ConnectionError:
        raise  # The service is at fault, and not this file.
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise BadImage(f"is over the limit of {MAX_FILE_BYTES >> 20} MB. Save it smaller.") from None
        raise BadImage(f"cannot be read ({error.strerror}). Restore or remove it.") from None
    if data.startswith(b"version https://git-lfs.github.com/spec/"):
        raise BadImage("is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    return data


def read_picture(path: AnyPath, decode: Callable[[bytes], Picture]) -> Picture:
    with naming(str(path)):
        return decode(read_file(path))


def decode_photo(data: bytes, at_least: int | None = None, bit_depth: int | None = None) -> Picture:
    """8-bit RGB, composited on black. `bit_depth` is the number of significant bits in a 16-bit file.

    JPEG decodes several times faster when it may shrink to `at_least` pixels a side.
    """
    with open_image(data) as image:
        full_size, orientation = image.size, read_orientation(image)
        if at_least:
            image.draft(None, (at_least, at_least))
        pixels = None
        if (wide := read_wide_pixels(image, data)) is not None:
            pixels = _scale_to_8_bit_rgb(wide, bit_depth)
        elif (image.format, image.mode) == ("WEBP", "RGB"):
            # The same pixels as Pillow gives, in two thirds of the time.
            flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
            pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
        if pixels is None:
            mode = "RGBA" if image.has_transparency_data else "RGB"
            pixels = np.asarray(image if image.mode == mode else image.convert(mode))
        picture = create_picture(pixels, image, orientation, full_size)
    return _composite_on_black(picture) if pixels.shape[2] == 4 else picture


def measure_bit_depth(data: bytes) -> int | None:
    """The smallest common bit depth that holds a 16-bit RGB file's values. None for other files."""
    with open_image(data, verify=False) as image:
        wide = read_wide_pixels(image, data)
    return None if wide is None or wide.dtype.kind == "f" else _get_bit_depth(np.atleast_3d(wide)[..., :3])


def decode_scribble(data: bytes) -> Picture:
    """0 where nothing is known, 1 on the object and 2 on the background."""
    picture = decode_regions(data, coloured=False)
    if (top := int(picture.pixels.max())) > 2:
        raise BadImage(f"has values up to {top}. Save a scribble as 0 unknown, 1 object and 2 background.")
    return picture


def decode_regions(data: bytes, coloured: bool = True) -> Picture:
    """A whole number for each region and 0 elsewhere: the grey level, the palette's index or a colour's."""
    with open_image(data) as image:
        orientation = read_orientation(image)
        if image.format in JPEG_FORMATS:
            raise BadImage("is a JPEG, which does not keep exact values. Save it as a PNG.")
        if image.mode in ("1", "L", *WIDE_MODES):
            values = np.asarray(image)
        elif not compute_chroma(rgb := np.asarray(image.convert("RGB"))).any():
            wide = read_wide_pixels(image, data)
            values = (rgb if wide is None else wide)[..., 1]
        elif image.mode == "P":
            values = np.asarray(image)
        elif coloured:
            colours = pack_colours(rgb)
            values = np.searchsorted(np.union1d(colours, [0]), colours)
        else:
            raise BadImage("is coloured, so its classes are unclear. Save them as grey levels or a palette.")
        if not 0 <= values.min() <= values.max() < 2**16:
            raise BadImage("has values outside 0 to 65,535. Number its regions from 1.")
        return create_picture(
            values.astype(np.uint8 if values.max() < 256 else np.uint16), image, orientation
        )


def decode_prediction(data: bytes) -> Picture:
    """A saved saliency map in 8 bits."""
    with open_image(data) as image:
        orientation = read_orientation(image)
        if image.has_transparency_data:
            grey, alpha = cv2.split(np.asarray(image.convert("RGBA").convert("LA")))
            if alpha.min() < 255:
                raise BadImage("is partly transparent. Save the map as a plain grey image.")
        elif image.mode in WIDE_MODES:
            grey = scale_to_8_bits(np.asarray(image))
        else:
            grey = np.asarray(image if image.mode == "L" else image.convert("L"))
        return create_picture(grey, image, orientation)


def encode_png(pixels: np.ndarray) -> bytes:
    """Grey in 8 or 16 bits, RGB or RGBA."""
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR if pixels.shape[2] == 3 else cv2.COLOR_RGBA2BGRA)
    return cv2.imencode(".png", pixels)[1].tobytes()


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def require_pixel_limit(pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise BadImage(f"is over the limit of {MAX_PIXELS // 10**6} megapixels. Save it smaller.")


@contextmanager
def open_image(data: bytes, verify: bool = True) -> Iterator[Image.Image]:
    """The image with only its header read. Decoding errors within the block become BadImage.

    With `verify`, a JPEG is checked for missing scan data when the block ends.
    """
    is_heif = data[4:8] == b"ftyp"
    if is_heif:
        import pillow_heif

        pillow_heif.register_heif_opener()
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS if is_heif else FORMATS[:-1]) as image:
            require_pixel_limit(image.width * image.height)
            yield image
            if verify and image.format in JPEG_FORMATS and is_truncated(data, image):
                raise OSError("part of its JPEG scan data is missing")
    except Image.DecompressionBombError:
        require_pixel_limit(MAX_PIXELS + 1)
    except UnidentifiedImageError:
        raise BadImage(f"is not an image in one of {', '.join(FORMATS)}. Replace or remove it.") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise BadImage(f"is corrupt ({error}). Replace or remove it.") from None


def decode_plain_grey_png(data: bytes) -> np.ndarray | None:
    """Most masks and depth maps are grey PNGs without metadata, which OpenCV reads faster. Else None."""
    if len(data) < _PNG_START.size:
        return None
    signature, width, height, colour_type, second_chunk = _PNG_START.unpack_from(data)
    is_plain = (signature, colour_type, second_chunk) == (b"\x89PNG", 0, b"IDAT") and data[-8:-4] == b"IEND"
    if not is_plain or width * height > MAX_PIXELS or b"eXIf" in data:
        return None
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)


def read_orientation(image: Image.Image) -> int:
    """Call before decoding: Pillow removes a TIFF's tag when it loads the pixels."""
    # Pillow would decode a whole PNG to look for EXIF, so `create_picture` reads that tag afterwards.
    return 1 if image.format == "PNG" else _get_orientation_tag(image)


def create_picture(
    pixels: np.ndarray, image: Image.Image, orientation: int, full_size: tuple[int, int] | None = None
) -> Picture:
    """`orientation` is from `read_orientation`."""
    if image.format == "TIFF":  # Its decoders have applied the orientation.
        return Picture(np.ascontiguousarray(pixels), orientation, pixels.shape[:2])
    if image.format == "PNG":
        orientation = _get_orientation_tag(image)
    width, height = full_size or image.size
    shape = (width, height) if orientation >= 5 else (height, width)
    return Picture(turn_upright(pixels, orientation), orientation, shape)


def read_wide_pixels(image: Image.Image, data: bytes) -> np.ndarray | None:
    """H x W, RGB or RGBA at full precision, or None for an 8-bit file."""
    if image.mode in WIDE_MODES:
        return np.asarray(image)
    if image.format == "TIFF":
        is_wide = np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 8)) > 8
    else:
        is_wide = image.format == "PNG" and data[_PNG_BIT_DEPTH_OFFSET] == 16
    if not is_wide:
        return None
    # Pillow cuts 16-bit channels to 8 bits when there are several.
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.ndim != 3:
        raise OSError("its 16-bit channels cannot be decoded")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)


def scale_to_8_bits(values: np.ndarray) -> np.ndarray:
    values = np.nan_to_num(values)
    top = values.max()
    scale = 1 / 257 if top > 255 else 255 if values.dtype.kind == "f" and top <= 1 else 1
    return np.rint(values * scale).clip(0, 255).astype(np.uint8)


def compute_chroma(rgb: np.ndarray) -> np.ndarray:
    """Zero where a pixel is grey."""
    red, green, blue = cv2.split(rgb)[:3]
    return cv2.max(cv2.absdiff(red, green), cv2.absdiff(green, blue))


def pack_colours(rgb: np.ndarray) -> np.ndarray:
    """0xRRGGBB for each pixel."""
    return rgb @ np.array([1 << 16, 1 << 8, 1], np.int32)


def _get_orientation_tag(image: Image.Image) -> int:
    tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(tag) if tag in range(1, 9) else 1


def _get_bit_depth(values: np.ndarray) -> int:
    maximum = int(values.max())
    return next((bits for bits in _RGB_BIT_DEPTHS if maximum < 2**bits), 16)


def _scale_to_8_bit_rgb(wide: np.ndarray, bit_depth: int | None) -> np.ndarray:
    """Keeps an alpha channel. Values beyond `bit_depth` show that the file is from another source."""
    colours = np.ascontiguousarray(np.atleast_3d(wide)[..., :3])
    if wide.dtype.kind == "f":
        pixels = scale_to_8_bits(colours)
    else:
        bits = max(bit_depth or 8, _get_bit_depth(colours))
        pixels = cv2.convertScaleAbs(colours.clip(0, 65535).astype(np.uint16), alpha=255 / (2**bits - 1))
    if wide.ndim == 2:
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    return (
        np.dstack([pixels, _scale_to_8_bit_rgb(wide[..., 3], None)[..., 0]]) if wide.shape[2] == 4 else pixels
    )


def _composite_on_black(picture: Picture) -> Picture:
    """Colours under alpha 0 are invisible to the user, so they must not reach the network."""
    alpha = cv2.extractChannel(picture.pixels, 3)
    if alpha.min() == 255:
        return replace(picture, pixels=cv2.cvtColor(picture.pixels, cv2.COLOR_RGBA2RGB))
    premultiplied = cv2.cvtColor(picture.pixels, cv2.COLOR_RGBA2mRGBA)
    return replace(picture, pixels=cv2.cvtColor(premultiplied, cv2.COLOR_RGBA2RGB), alpha=alpha)


# MAX_PIXELS is below Pillow's own threshold and refuses such files with a better message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
