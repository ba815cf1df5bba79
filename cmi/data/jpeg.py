"""Detects JPEG files with missing scan data, which libjpeg pads with grey and Pillow accepts."""

import io
import re

import numpy as np
from PIL import Image

_START_OF_SCAN, _END_OF_IMAGE = 0xDA, 0xD9
# Within scan data, 0xFF is followed only by a stuffed zero or a restart marker.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_COEFFICIENT_COUNT = 64
_PROBE_BYTES = bytes(range(1, 255, 3))


def is_truncated(data: bytes, image: Image.Image) -> bool:
    """`image` is the decoded `data`. An intact baseline file costs one pixel lookup."""
    progressive = bool(image.info.get("progressive"))
    last_pixel = np.asarray(image.getpixel((image.width - 1, image.height - 1)))
    ends_in_padding = bool((np.abs(last_pixel - 128) <= 1).all())
    ends_in_zeros = data.endswith(bytes(64))
    if not (progressive or ends_in_padding or ends_in_zeros):
        return False
    scan_headers, end_offset = _parse_scans(data)
    if end_offset is None and ends_in_zeros:
        return True
    if progressive:
        return _count_complete_coefficients(scan_headers) < _COEFFICIENT_COUNT * len(image.getbands())
    if end_offset is None or not ends_in_padding:
        return False
    # The corner may really be grey. The decoder consumes appended bytes only if the scan is incomplete.
    return _decode_reduced(data[:end_offset] + _PROBE_BYTES + data[end_offset:]) != _decode_reduced(data)


def _parse_scans(data: bytes) -> tuple[list[bytes], int | None]:
    """The scan headers of the first image, and the offset of its end marker."""
    headers: list[bytes] = []
    offset = 2
    while match := _MARKER.search(data, offset):
        marker = match[0][1]
        if marker == _END_OF_IMAGE:
            return headers, match.start()
        offset = match.end() + int.from_bytes(data[match.end() : match.end() + 2])
        if marker == _START_OF_SCAN:
            headers.append(data[match.end() + 2 : offset])
    return headers, None


def _count_complete_coefficients(scan_headers: list[bytes]) -> int:
    """The number of (component, coefficient) pairs whose least significant bit has been sent."""
    return len(
        {
            (component, coefficient)
            for header in scan_headers
            if len(header) >= 6 and header[-1] & 0x0F == 0
            for component in header[1:-3:2]
            for coefficient in range(header[-3], header[-2] + 1)
        }
    )


def _decode_reduced(data: bytes) -> bytes:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        image.draft(None, (1, 1))
        return image.tobytes()
