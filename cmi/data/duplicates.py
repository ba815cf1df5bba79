"""16x16 thumbnails, which find exact copies. They are all that versions from release 00eb45c have."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from cmi.data.fingerprints import make_thumbnail

_SIDE = 16
THUMBNAIL_BYTES = _SIDE * _SIDE * 3
_BANDS = 4
# On thumbnails, saving again or resizing moves no pixel far, while a moved object moves a few a lot.
_MAX_DIFFERENCE = 12
_MAX_MEAN_DIFFERENCE = 2.0


def thumbnail(rgb: np.ndarray) -> bytes:
    return make_thumbnail(rgb).tobytes()


def reduce_thumbnail(pixels: np.ndarray) -> bytes:
    return cv2.resize(pixels, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).tobytes()


def find_copies(thumbnails: Sequence[bytes], originals: Sequence[bytes]) -> Iterator[tuple[int, int]]:
    """Indices of a thumbnail and of an original that shows the same photo.

    Only pairs whose perceptual hashes share a band are compared, which keeps this near linear.
    """
    buckets = defaultdict(list)
    for original, index in {original: index for index, original in enumerate(originals)}.items():
        for band in _bands(original):
            buckets[band].append(index)
    for index, candidate in enumerate(thumbnails if originals else ()):
        near = sorted({other for band in _bands(candidate) for other in buckets.get(band, ())})
        for other in near:
            if _same_photo(candidate, originals[other]):
                yield index, other
                break


def _pixels(thumbnail: bytes) -> np.ndarray:
    return np.frombuffer(thumbnail, np.uint8).reshape(_SIDE, _SIDE, 3)


def _bands(thumbnail: bytes) -> list[tuple[int, bytes]]:
    """Signs of the 80 lowest frequencies, dealt into bands."""
    grey = cv2.cvtColor(_pixels(thumbnail), cv2.COLOR_RGB2GRAY).astype(np.float32)
    # The margin keeps frequencies that are zero but for noise on one side.
    signs = cv2.dct(grey)[:9, :9].ravel()[1:] > 4
    return [(band, signs[band::_BANDS].tobytes()) for band in range(_BANDS)]


def _same_photo(first: bytes, second: bytes) -> bool:
    a, b = _pixels(first), _pixels(second)
    # Noise and plain backdrops average out to flat thumbnails, which prove little unless equal.
    tolerance = min(1.0, float(cv2.meanStdDev(a)[1].max()) / 20)
    return (
        cv2.norm(a, b, cv2.NORM_INF) <= _MAX_DIFFERENCE * tolerance
        and cv2.norm(a, b, cv2.NORM_L1) <= _MAX_MEAN_DIFFERENCE * tolerance * a.size
    )
