"""Bounds the memory that threads spend on large images, and names the file when there is too little."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
from PIL import Image

from cmi.errors import UserError
from cmi.machine import release_memory


class OutOfMemory(UserError):
    """One image needs more memory than is available."""


class PixelBudget:
    """Limits the total size of the images that threads process at once. A larger image runs alone."""

    def __init__(self, max_pixels: int = 48_000_000) -> None:
        self._max_pixels = self._free_pixels = max_pixels
        self._condition = threading.Condition()

    @contextmanager
    def reserve(self, pixel_count: int, label: object) -> Iterator[None]:
        """If the block runs out of memory, the error names `label`."""
        reserved = min(pixel_count, self._max_pixels)
        with self._condition:
            self._condition.wait_for(lambda: self._free_pixels >= reserved)
            self._free_pixels -= reserved
        try:
            yield
        except (MemoryError, cv2.error) as error:
            if (
                isinstance(error, cv2.error)
                and error.code != cv2.Error.StsNoMem
                and "bad_alloc" not in str(error)
            ):
                raise
            raise OutOfMemory(
                f"{label} ran out of memory at {pixel_count / 1e6:.1f} megapixels. "
                "Free some memory, or downscale the image."
            ) from None
        finally:
            if 2 * reserved >= self._max_pixels:
                release_memory()
            with self._condition:
                self._free_pixels += reserved
                self._condition.notify_all()


def count_pixels(data: bytes) -> int:
    """From an image file's header. For any other file, its size in bytes stands in."""
    try:
        with Image.open(io.BytesIO(data)) as image:
            return image.width * image.height
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return len(data)
