"""The mask of an annotation in any supported format."""

import posixpath

from cmi.data.annotations.coco import is_coco, parse_coco
from cmi.data.annotations.entries import parse_json
from cmi.data.annotations.labelme_xml import parse_xml
from cmi.data.annotations.regions import Foreground, draw_mask
from cmi.data.annotations.yolo import parse_yolo
from cmi.data.images import BadImage, Picture, read_file
from cmi.data.labelme import parse_labelme
from cmi.data.layout import Roots


def rasterize_annotation(
    data: bytes, path: str, roots: Roots, rgb: Picture, foreground: Foreground = None
) -> Picture:
    """255 on the `foreground` classes, VOID where the class is unknown, and 0 elsewhere.

    `data` is the content of `roots / path`. YOLO coordinates are fractions of the size of `rgb`.
    """

    def read_bitmap(name: str) -> bytes:
        directory, name = posixpath.dirname(path), posixpath.basename(name.replace("\\", "/"))
        adjacent = roots / posixpath.join(directory, name)
        return read_file(adjacent if adjacent.exists() else roots / posixpath.join(directory, "Masks", name))

    orientation = 1
    if path.lower().endswith(".txt"):
        label_map = roots.find_label_map(path)
        if not label_map and any(isinstance(item, str) for item in foreground or ()):
            raise BadImage("has no class names. List class indices in data.foreground, or add classes.txt.")
        annotation = parse_yolo(data, rgb.shape, label_map.names if label_map else None)
        orientation = rgb.orientation  # YOLO's coordinates refer to the upright image.
    elif path.lower().endswith(".xml"):
        annotation = parse_xml(data, rgb.shape, read_bitmap)
    else:
        document = parse_json(data)
        annotation = parse_coco(document) if is_coco(document) else parse_labelme(document)
    return Picture(draw_mask(annotation, foreground), orientation, annotation.shape)
