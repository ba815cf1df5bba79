"""Scores a candidate and the champion on the same images, which neither was trained on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import mlflow
import numpy as np
from mlflow.entities.model_registry import ModelVersion

from cmi.config import Config
from cmi.config.workflow import PromoteConfig
from cmi.data.discover import discover
from cmi.data.duplicates import find_copies
from cmi.data.images import encode_png
from cmi.data.layout import LABELS
from cmi.data.shards import MANIFEST, ShardReader, decode, read_thumbnails
from cmi.depth.files import MATERIALS, fit, material_shape
from cmi.errors import UserError
from cmi.files import digest, file_sizes
from cmi.gate import count_required_images, judge
from cmi.labels.output import folder_of
from cmi.model_folder import read_description
from cmi.remote import AnyPath
from pipelines import display
from pipelines.locations import locate
from pipelines.registry import evidence
from pipelines.registry.versions import SHARDS_TAG, get_version_uri
from pipelines.stages.evaluate import details
from pipelines.stages.overlap import find_trained_images
from pipelines.workspace import Workspace

# Larger sets are sampled evenly. Each model's share is copied, and more would hardly narrow the interval.
MAX_IMAGE_COUNT = 2000
_INPUT_ROLES = ("rgb", "depth", "left", "nir", "material")
_READ_ERRORS = (UserError, OSError, mlflow.MlflowException)


@dataclass(frozen=True)
class _ImageSource:
    description: str
    open_reader: Callable[[Path], ShardReader | None]
    """For a model's directory: the images at its size, where that can be had. None if there are none."""
    validation_of: int | None = None


def compare_versions(
    workspace: Workspace, candidate: ModelVersion, champion: ModelVersion | None, config: PromoteConfig
) -> dict[str, Any]:
    """The gate's evidence, from the first source that has enough images."""
    try:
        return _Comparison(workspace, [candidate, *([champion] if champion else [])], config).run()
    except _READ_ERRORS as error:
        return {"images": 0, "objections": [display.printable(f"It cannot be judged: {error}")[:1000]]}


class _Comparison:
    def __init__(self, workspace: Workspace, versions: list[ModelVersion], config: PromoteConfig) -> None:
        """`versions` holds the candidate, then any champion."""
        self.workspace, self.versions, self.config = workspace, versions, config
        self.models = [workspace.model(get_version_uri(version)) for version in versions]
        self.configs = [read_description(model) for model in self.models]
        if len({config.task == "rgb_nir" for config in self.configs}) > 1:
            raise UserError("one model makes disparity and the other saliency. Give it another --name.")

    def run(self) -> dict[str, Any]:
        required_count = count_required_images(len(self.versions) > 1)
        shortages: list[dict[str, Any]] = []
        for source in self._list_sources():
            readers = [reader for model in self.models if (reader := source.open_reader(model))]
            if len(readers) < len(self.models):
                continue
            keys, trained_count = self._select_keys(readers)
            facts = {
                "images": len(keys),
                "images_from": source.description,
                "validation_of": source.validation_of,
                "left_out_as_trained_on": trained_count,
            }
            if len(keys) >= required_count:
                return self._judge(readers, keys) | facts
            shortages.append(facts)
        if len(self.versions) == 1 and not self.config.has_floors():
            return {"images": 0, "objections": []}
        image_count = max((facts["images"] for facts in shortages), default=0)
        objection = (
            f"No set has more than {image_count} images that it can be judged on, which is too few. Name a "
            "dataset that no version trained on, with `cmi registry promote --data DIR` or promote.data."
        )
        return (shortages[0] if shortages else {"images": 0}) | {"objections": [objection]}

    def _list_sources(self) -> Iterator[_ImageSource]:
        """The champion's come first, so that a candidate cannot bring easier images."""
        if self.config.data:
            yield _ImageSource(
                display.printable(self.config.data)[-200:],
                partial(self._shard_files, locate(self.config.data)),
            )
            return
        for version in reversed(self.versions):
            number = int(version.version)
            opener = partial(self._open_validation_set, version)
            yield _ImageSource(f"the validation images of version {number}", opener, number)
        for version in reversed(self.versions):
            opener = partial(self._open_test_sets, version)
            yield _ImageSource(f"the test images of version {version.version}", opener)

    def _open_validation_set(self, version: ModelVersion, model: Path) -> ShardReader | None:
        workspace = self.workspace
        directory = evidence.fetch_validation_set(workspace.tracker, workspace.store, str(version.run_id))
        if (directory / MANIFEST).exists():
            return _open_with_inputs(ShardReader(directory, "validation"), model)
        subdirectories = {path.partition("/")[0] for path in file_sizes(directory)}
        # A weakly supervised version may have been validated on weak labels. Both are then scored on those.
        label = next((role for role in LABELS if folder_of(role) in subdirectories), LABELS[0])
        roles = [label if role == "mask" else role for role in read_description(model).roles_to_score]
        if not all(folder_of(role) in subdirectories for role in roles):
            return None
        layout = discover(directory, testing=True, roles_needed=tuple(roles))
        return ShardReader(workspace.shard_for(model, layout), "test")

    def _open_test_sets(self, version: ModelVersion, model: Path) -> ShardReader | None:
        """These never leave the store in which the version was trained."""
        if SHARDS_TAG not in version.tags:
            return None
        shards = self.workspace.named_store.root / version.tags[SHARDS_TAG]
        return _open_with_inputs(ShardReader(shards, "test"), model) if (shards / MANIFEST).exists() else None

    def _shard_files(self, data: AnyPath, model: Path) -> ShardReader:
        layout = discover(data, testing=True, roles_needed=read_description(model).roles_to_score)
        return ShardReader(self.workspace.shard_for(model, self.workspace.with_depth(layout)), "test")

    def _select_keys(self, readers: Sequence[ShardReader]) -> tuple[list[str], int]:
        """The keys of the samples to score, and the count of those that a model was trained on."""
        trained_keys = set()
        for version, model, reader in zip(self.versions, self.models, readers, strict=True):
            indices = find_trained_images(model, reader.folder, reader.split, self.workspace.named_store)
            if indices is None:
                trained = evidence.fetch_training_thumbnails(self.workspace.tracker, str(version.run_id))
                indices = {
                    index for index, _ in find_copies(read_thumbnails(reader.folder, reader.split), trained)
                }
            keys = reader.column("key")
            trained_keys |= {keys[index] for index in indices}
        # Keys are hashes, so the first are a sample of all sets.
        usable_keys = sorted(
            set.intersection(*(set(reader.column("key")) for reader in readers)) - trained_keys
        )
        return usable_keys[:MAX_IMAGE_COUNT], len(trained_keys)

    def _judge(self, readers: Sequence[ShardReader], keys: list[str]) -> dict[str, Any]:
        by_image, resized_counts = [], []
        for version, model, reader in zip(self.versions, self.models, readers, strict=True):
            shards, resized_count = self._prepare_shards(version, model, reader, keys)
            [result] = details(self.workspace.evaluate(model, shards, "test")).values()
            by_image.append({name: np.array(values) for name, values in result.by_image.items()})
            resized_counts.append(resized_count)
        verdict = judge(by_image[0], by_image[1] if len(by_image) > 1 else None, self.config)
        return verdict | {"resized_image_count": max(resized_counts)}

    def _prepare_shards(
        self, version: ModelVersion, model: Path, reader: ShardReader, keys: list[str]
    ) -> tuple[AnyPath, int]:
        """Shards with the labels of `reader` and inputs of the model's size, and how many were resized.

        Where the version's own shards hold the same source files, the inputs come from there, at full detail.
        """
        config = read_description(model)
        own_readers = []
        for open_reader in (self._open_validation_set, self._open_test_sets):
            if own := open_reader(version, model):
                own_readers.append(own)
        own_samples = {
            source: (own, index)
            for own in own_readers
            for index, source in enumerate(own.column("source_digest"))
        }
        indices = {key: index for index, key in enumerate(reader.column("key"))}

        def work(directory: AnyPath) -> int:
            resized_keys = []

            def read_sample(key: str) -> tuple[dict[str, str], dict[str, bytes]]:
                row, members = reader.row(indices[key]), reader.members(indices[key])
                labels = {role: data for role, data in members.items() if role not in _INPUT_ROLES}
                if row["source_digest"] in own_samples:
                    own, own_index = own_samples[row["source_digest"]]
                    members = own.members(own_index)
                roles = (*config.inputs, "material")
                inputs = {role: data for role, data in members.items() if role in roles}
                if decode(inputs["rgb"]).shape[:2] != config.shape:
                    resized_keys.append(key)
                    inputs = {role: _resize_member(role, data, config) for role, data in inputs.items()}
                return row, inputs | labels

            evidence.write_anonymous_shards(directory, "test", map(read_sample, keys))
            return len(resized_keys)

        contents = [one.compute_content_digest() for one in (reader, *own_readers)]
        record = self.workspace.store.stage(
            "gate", [contents, digest(keys), config.shape, config.inputs], work
        )
        return record.folder, record.result


def _open_with_inputs(reader: ShardReader, model: Path) -> ShardReader | None:
    """None unless the shards hold the kind of input that the model reads besides the RGB image."""
    second = read_description(model).second
    if second == "depth":
        return reader if any(reader.column("depth_size")) else None
    return reader if reader and (second is None or second in reader.members(0)) else None


def _resize_member(role: str, data: bytes, config: Config) -> bytes:
    pixels = decode(data)
    if role == "material":
        planes = np.vsplit(pixels, 2 * len(MATERIALS))
        return encode_png(np.vstack([fit(plane, material_shape(config.shape)) for plane in planes]))
    return cv2.imencode(".png", fit(pixels, config.shape))[1].tobytes()
