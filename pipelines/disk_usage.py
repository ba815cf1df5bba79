"""What a store's space is spent on, and which of it can be freed."""

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cmi.errors import UserError
from cmi.files import read_json, remove_folder
from cmi.remote import AnyPath
from cmi.training.files import CHECKPOINT
from pipelines.locks import is_held
from pipelines.registry.history import History
from pipelines.registry.versions import DATA_TAG, SHARDS_TAG, get_version_uri
from pipelines.stages.train import IDENTITY
from pipelines.store import INDEX, KEY_LENGTH, RECORD, RUNNING, Store
from pipelines.tracking import Tracker, has_runs

_DERIVED_STAGES = ("generate", "depth", "shard", "label", "evaluate", "report", "validation", "gate")
_STUDY_STAGES = ("tune", "confirm", "ablate")
_TRAINING_STAGES = ("train", *_STUDY_STAGES)
_SHARED_DIRECTORIES = ("compile-cache", "scratch")
_STAGE_DIRECTORY = re.compile(rf"[^/]+/[0-9a-f]{{{KEY_LENGTH}}}(?=/)")
_IN_USE = "a running command uses it"


@dataclass(frozen=True)
class Entry:
    path: str
    """Relative to the store."""
    size_bytes: int
    kept_because: str | None
    """None for what `prune_store` removes."""


@dataclass
class _References:
    """What MLflow says about the store's directories."""

    versions: dict[str, str] = field(default_factory=dict)
    """A version's URI, by the path of each directory that it needs."""
    unknown_trainings: set[str] = field(default_factory=set)
    """The paths of trainings whose runs, and any versions, are in another MLflow."""


def list_store(store: Store, with_trainings: bool = False) -> dict[str, Any]:
    entries = _list_entries(store, with_trainings)
    return {
        "store": str(store.root),
        "size_bytes": sum(entry.size_bytes for entry in entries),
        "prunable_bytes": sum(entry.size_bytes for entry in entries if not entry.kept_because),
        "entries": list(map(asdict, entries)),
    }


def prune_store(store: Store, with_trainings: bool, dry_run: bool) -> dict[str, Any]:
    """`size_bytes` is what was freed, or would be."""
    if not dry_run:
        store.require_writable()
    entries = [entry for entry in _list_entries(store, with_trainings) if not entry.kept_because]
    if not dry_run:
        entries = [entry for entry in entries if _remove_entry(store, entry.path)]
        _remove_index_entries(store, {entry.path for entry in entries})
    return {
        "store": str(store.root),
        "dry_run": dry_run,
        "size_bytes": sum(entry.size_bytes for entry in entries),
        "entries": list(map(asdict, entries)),
    }


def _list_entries(store: Store, with_trainings: bool) -> list[Entry]:
    file_sizes = _measure_files(store.root)
    if not any(path.startswith("locks/") for path in file_sizes) and not (store.root / "locks").exists():
        raise UserError(f"There is no store at {store.root}. Give --store.")
    sizes: Counter[str] = Counter()
    for path, size in file_sizes.items():
        directory = match[0] if (match := _STAGE_DIRECTORY.match(path)) else path.partition("/")[0]
        # A finished training never reads its checkpoint, which is most of its size.
        is_spent = path == f"{directory}/{CHECKPOINT}" and f"{directory}/{RECORD}" in file_sizes
        sizes[path if is_spent else directory] += size
    # Before MLflow is asked, so that a command that registers a version and ends is seen by one of the two.
    pins = _read_pins(store)
    identities = [path for path in file_sizes if path.startswith("train/") and path.endswith(f"/{IDENTITY}")]
    references = _find_references(store, identities)

    def explain(path: str) -> str | None:
        stage, _, name = path.partition("/")
        if path not in _SHARED_DIRECTORIES and not (name and stage in (*_DERIVED_STAGES, *_TRAINING_STAGES)):
            return "it is no cache"
        if _is_in_use(path, pins):
            return _IN_USE
        if path in references.versions:
            return f"{references.versions[path]} needs it"
        if path in references.unknown_trainings or (references.unknown_trainings and stage == "shard"):
            return "a version in another MLflow may need it (set MLFLOW_TRACKING_URI)"
        if stage in _TRAINING_STAGES and not with_trainings and not path.endswith(CHECKPOINT):
            return "it is trained work (--trainings removes it)"
        return None

    return [Entry(path, size, explain(path)) for path, size in sorted(sizes.items())]


def _measure_files(root: AnyPath) -> dict[str, int]:
    """Hidden files too, such as those of interrupted writes. Links are not followed."""
    if not isinstance(root, Path):
        return {file.path: file.size for file in root.files()}
    sizes = {}
    for directory, _, names in os.walk(root):
        for path in (Path(directory, name) for name in names):
            with suppress(FileNotFoundError):  # A running command may replace it.
                sizes[str(path.relative_to(root))] = path.lstat().st_size
    return sizes


def _read_pins(store: Store) -> set[str] | None:
    """The directories that running commands use. None if no command is running."""
    running = []
    for command_id in _measure_files(store.root / RUNNING):
        if not command_id.startswith(".") and is_held(store.root / "locks" / f"{RUNNING}-{command_id}"):
            with suppress(FileNotFoundError):
                running.append(read_json(store.root / RUNNING / command_id))
    return {path for paths in running for path in paths} if running else None


def _is_in_use(path: str, pins: set[str] | None) -> bool:
    if pins is None:
        return False
    directory = path.removesuffix(f"/{CHECKPOINT}")
    # Trials run in other processes, so any training may be one of a running study's.
    may_be_trial = path.startswith("train/") and any(pin.startswith(_STUDY_STAGES) for pin in pins)
    return directory in pins or path in _SHARED_DIRECTORIES or may_be_trial


def _find_references(store: Store, identity_paths: list[str]) -> _References:
    trainings = {read_json(store.root / path)["id"]: path.rpartition("/")[0] for path in identity_paths}
    if not has_runs(store):
        return _References(unknown_trainings=set(trainings.values()))
    tracker, references = Tracker(store), _References()
    tracker.require_reachable()
    directories_by_run: dict[str | None, str] = {}
    for training_id, path in trainings.items():
        run_ids = tracker.find_run_ids(training_id)
        directories_by_run |= dict.fromkeys(run_ids, path)
        if not run_ids:
            references.unknown_trainings.add(path)
    for name in History.models(tracker):
        for version in tracker.client.search_model_versions(f"name = '{name}'"):
            data = _STAGE_DIRECTORY.match(version.tags.get(DATA_TAG, "").removeprefix(f"{store.root}/"))
            paths = (directories_by_run.get(version.run_id), version.tags.get(SHARDS_TAG), data and data[0])
            references.versions |= {path: get_version_uri(version) for path in paths if path}
    return references


def _remove_entry(store: Store, path: str) -> bool:
    """False if a command has begun to use it since it was listed."""
    lock_name = path.removesuffix(f"/{CHECKPOINT}").replace("/", "-")
    if is_held(store.root / "locks" / lock_name):
        return False
    with store.lock(lock_name):
        if _is_in_use(path, _read_pins(store)):
            return False
        if path.endswith(CHECKPOINT):
            (store.root / path).unlink(missing_ok=True)
        else:
            (store.root / path / RECORD).unlink(missing_ok=True)  # So that no remainder looks finished.
            remove_folder(store.root / path)
    return True


def _remove_index_entries(store: Store, removed_paths: set[str]) -> None:
    for path in _measure_files(store.root / INDEX):
        index_name, _, name = path.partition("/")
        directory = f"{index_name.rpartition('-')[0]}/{name}"
        if directory in removed_paths and not _is_in_use(directory, _read_pins(store)):
            (store.root / INDEX / path).unlink(missing_ok=True)
