"""Writes the maps of many images, with overlays and cut-outs on request."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from cmi.concurrency import map_bounded
from cmi.data.images import BadImage, Picture, decode_photo, decode_prediction, encode_png, naming, read_file
from cmi.data.input_format import InputFormat
from cmi.data.preprocess import Inputs
from cmi.errors import UserError
from cmi.memory import OutOfMemory, PixelBudget, count_pixels
from cmi.metrics.correspondence import compute_provenance
from cmi.outputs import remove_output, write_output
from cmi.prediction import Predictor, as_map
from cmi.remote import AnyPath

BATCH_SIZE = 8
# A GPU is bound by kernel launches on smaller batches.
GPU_BATCH_SIZE = 32
EXTRAS = OVERLAYS, CUTOUTS = "overlays", "cutouts"
_TINT = (255, 40, 40)
_STRIP_HEIGHT = 256
_TYPICAL_PIXEL_COUNT = 6_000_000


@dataclass(frozen=True)
class Item:
    name: str
    """The map's path within the output folder, without its extension."""
    rgb: AnyPath
    second: AnyPath | None
    """Its depth map or its other view."""
    input_format: InputFormat | None = field(default=None, compare=False)
    """By default, that of the model's training set."""

    def outputs(self, out: AnyPath, extras: Sequence[str]) -> dict[str, AnyPath]:
        return {kind: out / kind / f"{self.name}.png" for kind in ("", *extras)}


def write_maps(
    predictor: Predictor,
    items: Sequence[Item],
    out: AnyPath,
    extras: Sequence[str],
    threads: int,
    batch_size: int = BATCH_SIZE,
) -> dict[str, str]:
    """Returns what was wrong with each item that failed. Threads read and write while the network runs."""
    faults, budget = {}, PixelBudget()

    def record_fault(item: Item, error: UserError) -> None:
        faults[item.name] = str(error)
        for path in item.outputs(out, EXTRAS).values():
            remove_output(path)  # It would be of another model, or of the files as they were before.

    def read(item: Item) -> tuple[Item, Inputs] | None:
        try:
            with budget.reserve(
                max(map(_count_file_pixels, filter(None, (item.rgb, item.second)))), item.rgb
            ):
                return item, predictor.prepare(
                    item.rgb, item.second, input_format=item.input_format, allow_missing_depth=True
                )
        except UserError as error:
            record_fault(item, error)
            return None

    def run_network(pool: Executor) -> Iterator[tuple[Item, Inputs, np.ndarray]]:
        prepared = filter(None, map_bounded(pool, read, items, 2 * batch_size))
        while batch := list(islice(prepared, batch_size)):
            results = predictor.probabilities([inputs for _, inputs in batch])
            yield from ((*pair, result) for pair, result in zip(batch, results, strict=True))

    def write(prediction: tuple[Item, Inputs, np.ndarray]) -> None:
        item, inputs, probabilities = prediction
        try:
            with budget.reserve(math.prod(inputs.shape), item.rgb):
                _write_outputs(item, inputs, probabilities, out, extras)
        except BadImage as error:
            faults[item.name] = f"{item.rgb} {error}"
        except OutOfMemory as error:
            record_fault(item, error)

    with ThreadPoolExecutor(threads) as readers, ThreadPoolExecutor(threads) as writers:
        for _ in map_bounded(writers, write, run_network(readers), 2 * batch_size):
            pass
    return faults


def _count_file_pixels(path: AnyPath) -> int:
    """From a local file's header. A remote file would be fetched twice, so it counts as a typical one."""
    if not isinstance(path, Path):
        return _TYPICAL_PIXEL_COUNT
    with naming(str(path)):
        return count_pixels(read_file(path))


def _write_outputs(
    item: Item, inputs: Inputs, probabilities: np.ndarray, out: AnyPath, extras: Sequence[str]
) -> None:
    """Extras that an earlier command wrote are redrawn too, so that they always show the map beside them."""
    paths, saliency = item.outputs(out, EXTRAS), as_map(probabilities, inputs.shape)
    is_written = write_output(paths[""], encode_png(saliency), compute_provenance(inputs.rgb))
    kinds = [kind for kind in EXTRAS if kind in extras or paths[kind].exists()]
    if not kinds:
        return
    if not is_written:
        with suppress(BadImage):  # The user's correction, unless it is no plain map.
            saliency = cv2.resize(decode_prediction(read_file(paths[""])).pixels, inputs.shape[::-1])
    photo = decode_photo(
        read_file(item.rgb), None, item.input_format.rgb_bit_depth if item.input_format else None
    )
    for kind in kinds:
        write_output(
            paths[kind], _render((draw_overlay if kind == OVERLAYS else draw_cutout), photo, saliency)
        )


def _render(
    draw: Callable[[Picture, np.ndarray, slice], np.ndarray], photo: Picture, saliency: np.ndarray
) -> bytes:
    """As a PNG. It is drawn in strips, straight into OpenCV's channel order, to need only one whole copy."""
    canvas = np.empty((*saliency.shape, draw(photo, saliency, slice(1)).shape[2]), np.uint8)
    conversion = cv2.COLOR_RGB2BGR if canvas.shape[2] == 3 else cv2.COLOR_RGBA2BGRA
    for top in range(0, len(canvas), _STRIP_HEIGHT):
        rows = slice(top, top + _STRIP_HEIGHT)
        canvas[rows] = cv2.cvtColor(draw(photo, saliency, rows), conversion)
    encoded = cv2.imencode(".png", canvas)[1]
    del canvas
    return encoded.tobytes()


def draw_overlay(photo: Picture, saliency: np.ndarray, rows: slice) -> np.ndarray:
    pixels, weight = photo.pixels[rows], saliency[rows] * np.float32(0.55 / 255)
    return cv2.blendLinear(np.full_like(pixels, _TINT), pixels, weight, 1 - weight)


def draw_cutout(photo: Picture, saliency: np.ndarray, rows: slice) -> np.ndarray:
    alpha = saliency[rows] if photo.alpha is None else np.minimum(saliency[rows], photo.alpha[rows])
    # What is fully transparent is blanked, or the background would still be in the file.
    return np.dstack([photo.pixels[rows] * (alpha > 0)[..., None], alpha])
