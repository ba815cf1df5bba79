"""Per-image XML: LabelMe 3.0 as CVAT exports it, and Pascal VOC's objects."""

import re
from collections.abc import Callable
from functools import partial
from xml.etree import ElementTree

import numpy as np

from cmi.data.annotations.coco import paint_box, paint_polygons
from cmi.data.annotations.regions import Annotation, Region, check_point_count
from cmi.data.images import BadImage
from cmi.data.labelme import paint_bitmap

MAX_XML_BYTES = 16 << 20


def parse_xml(data: bytes, shape: tuple[int, int], read_bitmap: Callable[[str], bytes]) -> Annotation:
    """`read_bitmap` reads the PNG that an object names. `shape` applies unless the file states one."""
    if len(data) > MAX_XML_BYTES:
        raise BadImage(f"is over the limit of {MAX_XML_BYTES >> 20} MB for XML.")
    try:
        root = ElementTree.fromstring(data)
        if root.tag != "annotation":
            raise ValueError(f"its root element is {root.tag}, not annotation")
        height = root.findtext("imagesize/nrows") or root.findtext("size/height") or 0
        width = root.findtext("imagesize/ncols") or root.findtext("size/width") or 0
        regions = [_parse_object(element, read_bitmap) for element in root.findall("object")]
        stated_shape = int(height), int(width)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise BadImage(f"is not a LabelMe or Pascal VOC file ({error}).") from None
    check_point_count(sum(1 for _ in root.iter("pt")))
    return Annotation(stated_shape if min(stated_shape) > 0 else shape, list(filter(None, regions)))


def _parse_object(element: ElementTree.Element, read_bitmap: Callable[[str], bytes]) -> Region | None:
    create_region = partial(Region, None, element.findtext("name", "").strip())
    if element.findtext("deleted", "").strip() == "1":
        return None
    if bitmap_name := element.findtext("segm/mask", "").strip():
        return create_region(lambda mask, value: paint_bitmap(read_bitmap(bitmap_name), (0, 0), mask, value))
    if (polygon := element.find("polygon")) is not None:
        return create_region(partial(paint_polygons, [_parse_coordinates(polygon, r"[xy]\d*")]))
    if element.find("bndbox") is not None:
        left, top, right, bottom = (
            _parse_coordinates(element.findall("bndbox")[0], tag)[0]
            for tag in ("xmin", "ymin", "xmax", "ymax")
        )
        box = left, top, right - left, bottom - top
        return create_region(partial(paint_box, box), is_bounding_box=True)
    return None


def _parse_coordinates(element: ElementTree.Element, tag_pattern: str) -> list[float]:
    values = [float(child.text or "") for child in element.iter() if re.fullmatch(tag_pattern, child.tag)]
    if not (np.abs(values) <= 1e5).all():
        raise ValueError("a coordinate is out of range")
    return values
