"""YOLO segmentation: one line per object, with a class index and normalized coordinates."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from cmi.data.annotations.coco import paint_box, paint_polygons
from cmi.data.annotations.regions import Annotation, Region, check_point_count
from cmi.data.images import BadImage
from cmi.data.text import decode_text


def parse_yolo(data: bytes, shape: tuple[int, int], class_names: Mapping[int, str] | None) -> Annotation:
    regions, point_count = [], 0
    for line_number, line in enumerate(decode_text(data).splitlines(), 1):
        if not (fields := line.split()):
            continue
        check_point_count(point_count := point_count + len(fields) // 2)
        try:
            class_id, *values = map(float, fields)
        except ValueError:
            class_id, values = -1.0, []
        # Predictions end with a confidence, and CVAT's tracks with a track ID.
        points = np.reshape(values[: len(values) // 2 * 2], (-1, 2))
        if class_id < 0 or not class_id.is_integer() or len(points) < 2 or not (abs(points - 0.5) <= 1).all():
            raise BadImage(
                f"is not a YOLO file: line {line_number} must be a class index, then x and y from 0 to 1."
            )
        points = points * shape[::-1]
        create_region = partial(Region, int(class_id), (class_names or {}).get(int(class_id), ""))
        if len(points) == 2:
            center, size = points
            paint = partial(paint_box, [*(center - size / 2), *size])
            regions.append(create_region(paint, is_bounding_box=True))
        else:
            regions.append(create_region(partial(paint_polygons, [points.ravel().tolist()])))
    return Annotation(shape, regions, class_names)
