"""Which images of some shards a model has seen in training."""

from collections.abc import Sequence
from functools import partial

from cmi.data.names import Split
from cmi.data.shards import FINGERPRINTS, ShardReader
from cmi.data.training_images import TRAINED_SPLITS, find_overlap
from cmi.files import file_sizes
from cmi.remote import AnyPath
from pipelines.store import Store


def find_trained_images(
    model: AnyPath,
    shards: AnyPath,
    split: Split,
    store: Store,
    model_splits: Sequence[Split] = TRAINED_SPLITS,
) -> set[int] | None:
    """Row indices within `split`. None for a model or shards of release 00eb45c, which lack fingerprints."""
    return find_overlap(model, ShardReader(shards, split), model_splits, partial(_find_shards, store))


def _find_shards(store: Store, split: Split, fingerprints: bytes) -> AnyPath | None:
    root = store.root / "shard"
    for path, size in sorted(file_sizes(root).items()):
        is_candidate = path.endswith(f"/{split}.{FINGERPRINTS}") and size == len(fingerprints)
        if is_candidate and (root / path).read_bytes() == fingerprints:
            return (root / path).parent
    return None
