"""Class names by index, from the label map files of Pascal VOC and YOLO datasets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from cmi.data.images import BadImage, read_file
from cmi.data.text import decode_text, read_lines
from cmi.errors import UserError
from cmi.remote import AnyPath
from cmi.yaml_files import parse_yaml

# In order of preference.
LABEL_MAP_FILES = (
    *("labelmap.txt", "data.yaml", "data.yml", "dataset.yaml"),
    *("classes.txt", "class_names.txt", "obj.names"),
)
MAX_YAML_BYTES = 1 << 20
VOC_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train"),
    "tvmonitor",
)
_NAME_AND_COLOR = re.compile(r"(.*?)\s*:\s*(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})")


@dataclass(frozen=True)
class LabelMap:
    prefix: str
    """Starts the paths to which the map applies: a directory and a slash, or empty for the root."""
    names: Mapping[int, str] = field(hash=False)
    colors: Mapping[int, tuple[int, int, int]] = field(default_factory=dict, hash=False)
    """The RGB color of each class in the mask images, if the file states it."""


def read_label_map(path: AnyPath, prefix: str) -> LabelMap:
    if path.name.lower().endswith((".yaml", ".yml")):
        return LabelMap(prefix, _read_yolo_names(path))
    names, colors = {}, {}
    for index, line in enumerate(read_lines(path)):
        names[index] = line.partition("::")[0]
        if match := _NAME_AND_COLOR.match(line):
            names[index], colors[index] = match[1], (int(match[2]), int(match[3]), int(match[4]))
    return LabelMap(prefix, names, colors)


def _read_yolo_names(path: AnyPath) -> dict[int, str]:
    data = read_file(path)
    if len(data) > MAX_YAML_BYTES:
        raise BadImage(f"is over the limit of {MAX_YAML_BYTES >> 20} MB for YAML.")
    try:
        document = parse_yaml(decode_text(data), "it")
    except UserError as error:
        raise BadImage(f"cannot be used, because {error}") from None
    names = document.get("names") if isinstance(document, dict) else None
    items = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
    return {int(index): str(name) for index, name in items if str(index).isdecimal()}
