"""The fingerprints that a model carries of its training images, and their overlap with other images."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby

import cv2
import numpy as np
import safetensors.numpy

from cmi.data.fingerprints import parse_fingerprints
from cmi.data.names import Split
from cmi.data.near_duplicates import DuplicateFinder, ImageCollection
from cmi.data.shards import ShardReader, decode, read_fingerprints, read_manifest
from cmi.errors import UserError
from cmi.files import whole_file
from cmi.model_folder import TRAINING_FINGERPRINTS
from cmi.remote import AnyPath

TRAINED_SPLITS: tuple[Split, ...] = ("unlabelled", "train")
SEEN_SPLITS: tuple[Split, ...] = (*TRAINED_SPLITS, "validation")
"""Validation images choose the weights that are kept, so they are no test of them either."""


def save_training_fingerprints(shards: AnyPath, model: AnyPath) -> None:
    """Writes nothing for shards that have no fingerprints."""
    # The manifest of a student refers to the shards that its teacher labelled.
    if origin := next(filter(None, read_manifest(shards)["folder"].to_pylist()), None):
        shards = shards.parent.parent / origin
    arrays = {}
    for split in SEEN_SPLITS:
        if (data := read_fingerprints(shards, split)) is None:
            return
        arrays[str(split)] = parse_fingerprints(data)
    with whole_file(model / TRAINING_FINGERPRINTS) as partial:
        partial.write_bytes(safetensors.numpy.save(arrays))


def find_overlap(
    model: AnyPath,
    reader: ShardReader,
    splits: Sequence[Split],
    find_shards: Callable[[Split, bytes], AnyPath | None],
) -> set[int] | None:
    """The rows of `reader` that have a near-duplicate in these splits of the model's data. None if unknown.

    `find_shards` returns the shards whose split has the given fingerprints. Their images are needed to
    match keypoints, and without them the fingerprints alone decide.
    """
    path, queries = model / TRAINING_FINGERPRINTS, read_fingerprints(reader.folder, reader.split)
    if queries is None or not path.exists():
        return None
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
    except safetensors.SafetensorError:
        raise UserError(f"{path} is damaged. Restore it, or delete it to skip the overlap check.") from None
    locations = [(split, index) for split in splits for index in range(len(arrays[split]))]

    @cache
    def open_shards(split: Split) -> ShardReader | None:
        directory = find_shards(split, arrays[split].tobytes())
        return ShardReader(directory, split) if directory else None

    def load_reference(index: int) -> np.ndarray | None:
        split, row_index = locations[index]
        try:
            return _load_rgb(shards, row_index) if (shards := open_shards(split)) else None
        except (FileNotFoundError, UserError):  # Other shards may be pruned or damaged.
            return None

    references = ImageCollection(np.concatenate([arrays[split] for split in splits]), load_reference)
    images = ImageCollection(parse_fingerprints(queries), lambda index: _load_rgb(reader, index))
    finder, set_names = DuplicateFinder(references, range(len(locations))), reader.column("set")
    return {
        index
        for _, indices in groupby(range(len(reader)), set_names.__getitem__)
        for index in finder.find_duplicates(images, list(indices))
    }


def _load_rgb(reader: ShardReader, index: int) -> np.ndarray:
    return decode(reader.members(index)["rgb"], cv2.IMREAD_COLOR_RGB)
