"""COCO JSON: polygons, and run-length encoding (RLE) in both its forms."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt

from cmi.data.annotations.regions import (
    Annotation,
    Coordinate,
    Region,
    check_point_count,
    validate_document,
)
from cmi.data.images import BadImage

# pycocotools allocates memory in proportion to a polygon's perimeter in pixels.
MAX_PERIMETER = 10_000_000
# pycocotools reads past the end of a string whose last character has the continuation bit.
_COMPRESSED_COUNTS = re.compile(r"(?:[P-o]{0,6}[0-O])*+")


class _Rle(BaseModel):
    size: tuple[int, int]
    counts: str | list[NonNegativeInt]


class _Annotation(BaseModel):
    category_id: int | None = None
    segmentation: _Rle | list[list[Coordinate]] | list[Coordinate] | None = None
    bbox: list[Coordinate] | None = None
    keypoints: list[Any] | None = None


class _Image(BaseModel):
    height: int = Field(ge=1)
    width: int = Field(ge=1)


class _Category(BaseModel):
    id: int
    name: str = ""


class _SingleImageDocument(BaseModel):
    images: tuple[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] = []


class CocoIndex(NamedTuple):
    """A dataset's COCO file, grouped by image. Values are JSON, which is far smaller than parsed lists."""

    file_names: list[str]
    entries: list[str]
    categories: str
    has_segmentation: bool

    def extract_image(self, image_index: int) -> bytes:
        """A COCO file that holds one image."""
        return f'{{{self.entries[image_index]},"categories":{self.categories}}}'.encode()


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and all(
        isinstance(document.get(key), list) for key in ("images", "annotations")
    )


def build_index(document: dict[str, Any]) -> CocoIndex:
    dump = partial(json.dumps, separators=(",", ":"))
    by_image = defaultdict(list)
    try:
        for annotation in document["annotations"]:
            by_image[str(annotation["image_id"])].append(annotation)
        file_names = [str(image["file_name"]) for image in document["images"]]
        image_ids = [str(image["id"]) for image in document["images"]]
    except (KeyError, TypeError) as error:
        raise BadImage(f"is not a valid COCO file (an image or annotation lacks {error}).") from None
    if len(set(image_ids)) < len(image_ids):
        raise BadImage("gives several images the same id, so its annotations are ambiguous. Export it again.")
    entries = [
        f'"images":[{dump(image)}],"annotations":{dump(by_image[image_id])}'
        for image, image_id in zip(document["images"], image_ids, strict=True)
    ]
    annotations = document["annotations"]
    has_segmentation = any(one.get("segmentation") and "keypoints" not in one for one in annotations)
    return CocoIndex(file_names, entries, dump(document.get("categories", [])), has_segmentation)


def parse_coco(document: Any) -> Annotation:
    """The regions in a COCO file of one image. Keypoints have no area and are skipped."""
    parsed = validate_document(_SingleImageDocument, document, "valid single-image COCO")
    class_names = {category.id: category.name for category in parsed.categories}
    regions, point_count = [], 0
    for one in parsed.annotations:
        create_region = partial(Region, one.category_id, class_names.get(one.category_id or 0, ""))
        if isinstance(one.segmentation, _Rle):
            regions.append(create_region(partial(_paint_rle, one.segmentation)))
        elif one.segmentation:
            polygons: Any = one.segmentation if isinstance(one.segmentation[0], list) else [one.segmentation]
            point_count += sum(map(len, polygons)) // 2
            regions.append(create_region(partial(paint_polygons, polygons)))
        elif one.bbox and len(one.bbox) == 4 and min(one.bbox[2:]) > 0 and not one.keypoints:
            regions.append(create_region(partial(paint_box, one.bbox), is_bounding_box=True))
    check_point_count(point_count)
    return Annotation((parsed.images[0].height, parsed.images[0].width), regions, class_names)


def paint_polygons(polygons: list[list[float]], mask: np.ndarray, value: int) -> None:
    """Each polygon is x1, y1, x2, y2 and so on, in pixels from the image's corner."""
    from pycocotools import mask as coco_mask

    if any(len(polygon) % 2 for polygon in polygons):
        raise BadImage("has a polygon with an odd number of coordinates. Export it again.")
    polygons = [polygon for polygon in polygons if len(polygon) >= 6]  # Points and lines have no area.
    perimeter = sum(np.abs(np.diff(np.reshape(polygon, (-1, 2)), axis=0)).sum() for polygon in polygons)
    if perimeter > MAX_PERIMETER:
        raise BadImage(f"has a polygon whose perimeter is over the limit of {MAX_PERIMETER:,} pixels.")
    if polygons:
        mask[coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, *mask.shape))) > 0] = value


def paint_box(box: Sequence[float], mask: np.ndarray, value: int) -> None:
    left, top, width, height = box
    x0, y0, x1, y1 = (max(0, round(edge)) for edge in (left, top, left + width, top + height))
    mask[y0:y1, x0:x1] = value


def _paint_rle(rle: _Rle, mask: np.ndarray, value: int) -> None:
    from pycocotools import mask as coco_mask

    if rle.size != mask.shape:
        raise BadImage(f"has an RLE mask of size {list(rle.size)} for an image of size {list(mask.shape)}.")
    corrupt = BadImage("has an RLE mask whose counts do not add up to its size. Export it again.")
    encoded: Any = {"size": list(rle.size), "counts": rle.counts}
    if isinstance(rle.counts, list):
        if sum(rle.counts) != mask.size:
            raise corrupt
        encoded = coco_mask.frPyObjects(encoded, *mask.shape)
    elif not rle.counts or not _COMPRESSED_COUNTS.fullmatch(rle.counts):
        raise corrupt
    try:
        pixels = coco_mask.decode(encoded)
    except ValueError:
        raise corrupt from None
    # Counts that end early leave the rest of `pixels` uninitialized.
    if np.count_nonzero(pixels) != coco_mask.area(encoded):
        raise corrupt
    mask[pixels > 0] = value
