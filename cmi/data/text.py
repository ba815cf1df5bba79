"""Text files of a dataset: lists, label maps and annotations."""

import json

from cmi.data.images import read_file
from cmi.remote import AnyPath


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, and otherwise Windows-1252, in which Excel saves CSV."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def read_lines(path: AnyPath) -> list[str]:
    """The stripped lines of a file, without blank lines and comments."""
    lines = (line.strip() for line in decode_text(read_file(path)).splitlines())
    return [line for line in lines if line and line[0] != "#"]
