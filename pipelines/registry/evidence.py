"""What a version's run keeps so that the gate can judge it from any machine.

That is its validation set as the shards hold it: decoded, resized and encoded again, with no file name.
Older runs hold the original files instead.
"""

import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

from cmi.data.members import Encoded
from cmi.data.names import Split
from cmi.data.shards import (
    FINGERPRINTS,
    THUMBNAILS,
    ShardReader,
    read_thumbnails,
    write_manifest,
    write_shard,
    write_thumbnails,
)
from cmi.data.training_images import TRAINED_SPLITS, TRAINING_FINGERPRINTS
from cmi.files import copy_file, writable
from cmi.remote import AnyPath
from pipelines.store import Store
from pipelines.tracking import Tracker

_DIRECTORY = "gate"
_VALIDATION = "validation"
_ORIGINAL_FILES = "validation.zip"
_SUFFIXES = {"camera": "json", "keypoints": "npy", "disparity": "npy"}


def log_evidence(tracker: Tracker, run_id: str, model: AnyPath, shards: AnyPath) -> None:
    reader = ShardReader(shards, "validation")
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, _VALIDATION)
        samples = ((reader.row(index), reader.members(index)) for index in range(len(reader)))
        write_anonymous_shards(copy, "validation", samples)
        for name in (f"validation.{THUMBNAILS}", f"validation.{FINGERPRINTS}"):
            if (shards / name).exists():
                copy_file(shards / name, copy / name)
        if not (model / TRAINING_FINGERPRINTS).exists():
            thumbnails = (one for split in TRAINED_SPLITS for one in read_thumbnails(shards, split))
            write_thumbnails(Path(scratch), "train", thumbnails)
        tracker.client.log_artifacts(run_id, scratch, _DIRECTORY)


def write_anonymous_shards(
    directory: AnyPath, split: Split, samples: Iterable[tuple[dict[str, str], dict[str, bytes]]]
) -> None:
    """One set of these manifest rows and their members by role. A sample's name is its former key, a hash."""
    encoded = (
        Encoded(
            {"name": row["key"], "set": split, "split": split, "labels": row["labels"]},
            {f"{role}.{_SUFFIXES.get(role, 'png')}": data for role, data in members.items()},
            row["source_digest"],
        )
        for row, members in samples
    )
    write_manifest(directory, [write_shard(directory, f"{split}-00000.tar", encoded)])


def fetch_validation_set(tracker: Tracker, store: Store, run_id: str) -> AnyPath:
    """A directory in `store` with the run's validation images: shards, or for an older run its files."""

    def fetch(directory: AnyPath) -> None:
        names = {file.path for file in tracker.client.list_artifacts(run_id, _DIRECTORY)}
        with tempfile.TemporaryDirectory() as scratch, writable(directory / _VALIDATION) as local:
            if f"{_DIRECTORY}/{_VALIDATION}" in names:
                shards = tracker.client.download_artifacts(run_id, f"{_DIRECTORY}/{_VALIDATION}", scratch)
                for path in Path(shards).iterdir():
                    copy_file(path, local / path.name)
                return
            archive_path = tracker.client.download_artifacts(
                run_id, f"{_DIRECTORY}/{_ORIGINAL_FILES}", scratch
            )
            with zipfile.ZipFile(archive_path) as archive:
                archive.extractall(local)

    return store.stage("validation", run_id, fetch, outputs=_VALIDATION).folder / _VALIDATION


def fetch_training_thumbnails(tracker: Tracker, run_id: str) -> list[bytes]:
    """Only the run of a model without fingerprints has these."""
    with tempfile.TemporaryDirectory() as scratch:
        path = tracker.client.download_artifacts(run_id, f"{_DIRECTORY}/train.{THUMBNAILS}", scratch)
        return read_thumbnails(Path(path).parent, "train")
