"""How the files of one set are read. A model stores that of its training set."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import TypeAdapter

from cmi.config.data import DepthEncoding
from cmi.data.depth_files import DepthMap
from cmi.data.masks import MaskFormat
from cmi.data.polarity import collect_evidence, decide_encoding, get_path_hint

FORMAT_FILE = "input_format.json"
ANY_NAME = "*"


@dataclass(frozen=True)
class InputFormat:
    depth_encodings: dict[str, dict[str, DepthEncoding]] = field(default_factory=dict)
    """By `DepthMap.file_format`, then by the first of a path's selectors that is present."""
    depth_encoding_by_path: dict[str, DepthEncoding] = field(default_factory=dict)
    """For files whose names do not separate the two encodings."""
    forced_depth_encoding: DepthEncoding | None = None
    """`data.depth_encoding`, which applies to every file format."""
    is_stated: bool = False
    """Whether `depth_encodings` came from that setting."""
    rgb_bit_depth: int | None = None
    foreground: list[int | str] | None = None
    """`data.foreground`."""
    mask_format: MaskFormat = field(default_factory=MaskFormat)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return TypeAdapter(cls).validate_python(values)

    def to_dict(self) -> dict[str, Any]:
        """Without `mask_format`, which is inferred anew for each dataset."""
        return TypeAdapter(InputFormat).dump_python(self, mode="json", exclude={"mask_format"})

    def find_depth_encoding(self, file_format: str, path: str) -> DepthEncoding | None:
        """None if no such file was seen."""
        encodings = self.depth_encodings.get(file_format, {})
        return next((encodings[key] for key in get_selectors(path) if key in encodings), None)

    def get_depth_encoding(self, depth: DepthMap, path: str = "") -> DepthEncoding:
        """Only a file of an unknown format is judged by its own contents."""
        return (
            depth.declared_encoding
            or self.forced_depth_encoding
            or self.depth_encoding_by_path.get(path)
            or self.find_depth_encoding(depth.file_format, path)
            or decide_encoding([collect_evidence(depth.pixels)], get_path_hint(path)).encoding
        )


def get_selectors(path: str) -> tuple[str, ...]:
    """The groups that a depth file belongs to, most specific first."""
    if hint := get_path_hint(path):
        return (f"path:{hint}",)
    return f"name:{get_name_pattern(path)}", ANY_NAME


def get_name_pattern(path: str) -> str:
    """Files from one source share it: `#_left.png` in NJU2K, and `#_#-#-#.png` in NLPR."""
    return re.sub(r"\d+", "#", path.rpartition("/")[2])
