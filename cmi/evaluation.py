"""Scores a network on shards, in shares that workers can take."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from cmi.concurrency import map_bounded
from cmi.data.members import MODEL_LABELLED
from cmi.data.pictures import as_tile, grid, spread_over
from cmi.data.preprocess import Inputs
from cmi.data.shards import Example, ShardReader, count_label_pixels, decode_inputs, decode_label
from cmi.inference import infer
from cmi.machine import usable_cores
from cmi.memory import PixelBudget
from cmi.metrics.embedding import embedding_statistics
from cmi.metrics.results import SetResult
from cmi.metrics.saliency import ImageScores, score_image, score_strokes, summarise
from cmi.models.cminet import CMINet
from cmi.prediction import as_map

BATCH_SIZE = 8
# A GPU is bound by kernel launches on smaller batches.
_GPU_BATCH_SIZE = 32
_MAX_THREADS = 16


@dataclass(frozen=True)
class Scored:
    index: int
    scores: ImageScores
    embedding: np.ndarray


class _Prediction(NamedTuple):
    row_index: int
    members: dict[str, bytes]
    probabilities: np.ndarray
    embedding: np.ndarray


def batches(count: int, rank: int = 0, workers: int = 1) -> list[range]:
    """A worker's batches. Whole ones are dealt, so an image has the same company in any division."""
    starts = range(0, count, BATCH_SIZE)[rank::workers]
    return [range(start, min(start + BATCH_SIZE, count)) for start in starts]


def score_batches(
    model: CMINet,
    shards: ShardReader,
    index_batches: Iterable[range],
    weighted_f: bool = False,
    boundary_iou: bool = False,
    drop_depth: bool = False,
) -> Iterator[Scored]:
    """`model` must be in evaluation mode. Threads decode and score while the network runs on this one."""
    labels, names = shards.column("labels"), shards.column("name")
    batch_size = _GPU_BATCH_SIZE if next(model.parameters()).is_cuda else BATCH_SIZE
    merged = _merge_batches(index_batches, shards.column("set"), batch_size)
    thread_count, budget = min(usable_cores(), _MAX_THREADS), PixelBudget()

    def read_inputs(index: int) -> tuple[Inputs, dict[str, bytes]]:
        # Masks are at their own size, so they wait in their compressed form.
        members = shards.members(index)
        rgb, second = decode_inputs(members)
        return Inputs(rgb, _wide(np.zeros_like(second) if drop_depth else second), rgb.shape[:2]), members

    def run_network(pool: Executor) -> Iterator[_Prediction]:
        decoded = map_bounded(pool, read_inputs, chain.from_iterable(merged), 2 * batch_size)
        for indices in merged:
            inputs, members = zip(*islice(decoded, len(indices)), strict=True)
            yield from map(_Prediction, indices, members, *infer(model, inputs))

    def score_prediction(prediction: _Prediction) -> Scored:
        with budget.reserve(count_label_pixels(prediction.members), names[prediction.row_index]):
            mask = decode_label(prediction.members)
            saliency = as_map(prediction.probabilities, mask.shape[:2])
            if (labels[prediction.row_index] or "").endswith(("scribble", MODEL_LABELLED)):
                scores = score_strokes(saliency, mask)
            else:
                scores = score_image(saliency, mask, weighted_f, boundary_iou)
        return Scored(prediction.row_index, scores, prediction.embedding)

    with ThreadPoolExecutor(thread_count) as readers, ThreadPoolExecutor(thread_count) as scorers:
        yield from map_bounded(scorers, score_prediction, run_network(readers), 2 * batch_size)


def _merge_batches(
    index_batches: Iterable[range], set_names: Sequence[str], max_size: int
) -> list[list[int]]:
    merged: list[list[int]] = []
    for indices in index_batches:
        if (
            merged
            and len(merged[-1]) + len(indices) <= max_size
            and set_names[merged[-1][0]] == set_names[indices[0]]
        ):
            merged[-1] += indices
        else:
            merged.append(list(indices))
    return merged


def combine(scored: Iterable[Scored]) -> tuple[dict[str, float], dict[str, float]]:
    """Scores and embedding statistics, the same in whatever order the images arrive."""
    ordered = sorted(scored, key=lambda image: image.index)
    embeddings = np.stack([image.embedding for image in ordered])
    return summarise([image.scores for image in ordered]), embedding_statistics(embeddings)


def set_result(names: Sequence[Sequence[str]], scored: Sequence[Scored]) -> SetResult:
    return SetResult.of(names, [image.scores for image in scored], [image.embedding for image in scored])


def draw_predictions(model: CMINet, shards: ShardReader, side: int = 160) -> np.ndarray:
    """Rows of photo, depth or left view, label and prediction for up to eight samples spread over a split."""
    examples = [shards[index] for index in spread_over(len(shards))]
    columns = []
    for example, prediction in zip(examples, predict(model, examples)[0], strict=True):
        label = np.atleast_3d(example.mask)[..., 0]
        columns.append(
            [as_tile(one, (side, side)) for one in (example.rgb, example.second, label, prediction)]
        )
    return grid(list(zip(*columns, strict=True)))


def predict(
    model: CMINet, examples: Sequence[Example], half: bool = False
) -> tuple[list[np.ndarray], np.ndarray]:
    """Maps at the size of the labels, and embeddings."""
    inputs = [Inputs(one.rgb, _wide(one.second), one.mask.shape[:2]) for one in examples]
    probabilities, embeddings = infer(model, inputs, half)
    return [as_map(small, one.shape) for small, one in zip(probabilities, inputs, strict=True)], embeddings


def _wide(second: np.ndarray) -> np.ndarray:
    return second * np.uint16(257) if second.ndim == 2 and second.dtype == np.uint8 else second
