"""The labelled regions of one image, independent of the annotation format, and their mask."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from cmi.data.images import MAX_PIXELS, BadImage

VOID = 128
"""The mask value of a pixel whose class is unknown."""
MAX_REGIONS = 1000
MAX_POINTS = 100_000
BACKGROUND_NAMES = ("_background_", "__background__", "background")
VOID_NAMES = ("__ignore__", "_ignore_", "ignore", "void")

Coordinate = Annotated[float, Field(ge=-1e5, le=1e5)]
Foreground = Sequence[int | str] | None
_Model = TypeVar("_Model", bound=BaseModel)


@dataclass(frozen=True)
class Region:
    class_id: int | None
    class_name: str
    paint: Callable[[np.ndarray, int], Any]
    """Sets the region's pixels in a mask to a value."""
    is_bounding_box: bool = False
    """Whether the region only encloses its object, whose outline is unknown."""


@dataclass(frozen=True)
class Annotation:
    shape: tuple[int, int]
    regions: list[Region]
    class_names: Mapping[int, str] | None = None
    """Every class of the dataset, if the format declares them."""


def validate_document(model: type[_Model], document: Any, format_name: str) -> _Model:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        location = ".".join(map(str, fault["loc"]))
        raise BadImage(f"is not a {format_name} file ({location}: {fault['msg']}).") from None


def check_point_count(point_count: int) -> None:
    if point_count > MAX_POINTS:
        raise BadImage(f"is over the limit of {MAX_POINTS:,} points for one image.")


def draw_mask(annotation: Annotation, foreground: Foreground = None) -> np.ndarray:
    """255 on the `foreground` classes, VOID where the class is unknown, and 0 elsewhere.

    Without `foreground`, every class is foreground unless its name means background or void.
    """
    height, width = annotation.shape
    if height * width > MAX_PIXELS or len(annotation.regions) > MAX_REGIONS:
        raise BadImage(f"is over the limit of {MAX_PIXELS // 10**6} megapixels or {MAX_REGIONS:,} shapes.")
    selected = {str(item).casefold() for item in foreground or ()}
    if foreground and annotation.class_names:
        _check_class_names(foreground, annotation.class_names)
    boxes: list[Region] = []
    objects: list[Region] = []
    voids, backgrounds = [], []
    for region in annotation.regions:
        name = region.class_name.casefold()
        is_listed = name in selected or str(region.class_id) in selected
        if not is_listed and name in BACKGROUND_NAMES:
            backgrounds.append(region)
        elif not is_listed and name in VOID_NAMES:
            voids.append(region)
        elif is_listed or not foreground:
            (boxes if region.is_bounding_box else objects).append(region)
    if boxes and not objects:
        raise BadImage(
            "has bounding boxes but no segmentation. Export polygons or masks, "
            "or list only segmented classes in data.foreground."
        )
    mask = np.zeros(annotation.shape, np.uint8)
    # A background region cuts a hole, unless it is a backdrop that was drawn over the whole image.
    holes = [region for region in backgrounds if not _covers_image(region, annotation.shape)]
    for regions, value in ((boxes, VOID), (objects, 255), (voids, VOID), (holes, 0)):
        for region in regions:
            region.paint(mask, value)
    return mask


def _covers_image(region: Region, shape: tuple[int, int]) -> bool:
    mask = np.zeros(shape, np.uint8)
    region.paint(mask, 1)
    return bool(np.count_nonzero(mask) > 0.95 * mask.size)


def _check_class_names(foreground: Sequence[int | str], class_names: Mapping[int, str]) -> None:
    known = {text.casefold() for index, name in class_names.items() for text in (str(index), name)}
    unknown = [item for item in foreground if str(item).casefold() not in known]
    # An integer may be meant for the mask images of another set.
    if len(unknown) == len(foreground) or any(isinstance(item, str) for item in unknown):
        classes = ", ".join(f"{index} {name}" for index, name in list(class_names.items())[:30])
        raise BadImage(f"has no class {unknown[0]!r}, which data.foreground lists. Its classes: {classes}.")
