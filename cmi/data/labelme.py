"""Shapes in LabelMe's JSON."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import cv2
import numpy as np
from pydantic import Base64Bytes, BaseModel, Field

from cmi.data.annotations.entries import parse_json
from cmi.data.annotations.regions import (
    Annotation,
    Coordinate,
    Region,
    check_point_count,
    draw_mask,
    validate_document,
)
from cmi.data.images import BadImage, Picture, decode_regions

_WITHOUT_AREA = ("point", "points", "line", "linestrip")


class _Shape(BaseModel):
    label: str | None = None
    shape_type: Literal[
        "polygon",
        "rectangle",
        "oriented_rectangle",
        "rotation",
        "circle",
        "mask",
        "point",
        "points",
        "line",
        "linestrip",
        None,
    ] = None
    points: list[tuple[Coordinate, Coordinate]]
    mask: Base64Bytes | None = None


class _File(BaseModel):
    shapes: list[_Shape]
    height: int = Field(alias="imageHeight", ge=1)
    width: int = Field(alias="imageWidth", ge=1)


def parse_labelme(document: Any) -> Annotation:
    """The shapes that have an area. Points and lines are skipped."""
    file = validate_document(_File, document, "LabelMe")
    check_point_count(sum(len(shape.points) for shape in file.shapes))
    regions = [
        Region(None, shape.label or "", partial(_paint_shape, shape))
        for shape in file.shapes
        if shape.shape_type not in _WITHOUT_AREA and len(shape.points) >= 2
    ]
    return Annotation((file.height, file.width), regions)


def decode_labelme(data: bytes) -> Picture:
    """255 within any shape, and 0 within those labelled as background."""
    annotation = parse_labelme(parse_json(data))
    return Picture(draw_mask(annotation), 1, annotation.shape)


def paint_bitmap(data: bytes, corner: tuple[int, int], mask: np.ndarray, value: int) -> None:
    """Paint the nonzero pixels of an encoded image whose top left pixel is at `corner` (x, y)."""
    left, top = corner
    bitmap = decode_regions(data).pixels[max(0, -top) :, max(0, -left) :]
    window = mask[max(0, top) :, max(0, left) :][: bitmap.shape[0], : bitmap.shape[1]]
    window[bitmap[: window.shape[0], : window.shape[1]] > 0] = value


def _paint_shape(shape: _Shape, mask: np.ndarray, value: int) -> None:
    points = np.rint(shape.points).astype(np.int32)
    if shape.shape_type == "mask":
        if not shape.mask:
            raise BadImage("has a shape of type mask without its bitmap. Save it again in LabelMe.")
        left, top = np.min(shape.points, axis=0)
        paint_bitmap(shape.mask, (int(left), int(top)), mask, value)  # LabelMe truncates this corner.
    elif shape.shape_type == "circle":
        cv2.circle(mask, points[0].tolist(), round(np.linalg.norm(points[1] - points[0])), (value,), -1)
    elif shape.shape_type == "rectangle":
        cv2.rectangle(mask, points.min(axis=0).tolist(), points.max(axis=0).tolist(), (value,), -1)
    elif len(points) > 2:
        cv2.fillPoly(mask, [points], (value,))


def encode_derived(polygons: Sequence[np.ndarray], shape: tuple[int, ...], photo: str) -> bytes:
    """A file that LabelMe opens, with its `derived` flag set. `photo` is relative to it."""
    shapes = [
        {
            "label": "salient",
            "points": corners.tolist(),
            "group_id": None,
            "shape_type": "polygon",
            "flags": {},
        }
        for corners in polygons
    ]
    image = {"imagePath": photo, "imageData": None, "imageHeight": shape[0], "imageWidth": shape[1]}
    return json.dumps({"version": "5.0.0", "flags": {"derived": True}, "shapes": shapes, **image}).encode()
