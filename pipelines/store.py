"""The store: each stage's output in a directory named by its inputs and its code, with a record written last.

`index/STAGE-INPUTS/` lists the directories that have the same inputs. A directory that is named by
its inputs alone was written before code had fingerprints, so its code counts as different.
"""

import logging
import math
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cmi.data.folders import make_output_folder
from cmi.errors import UserError
from cmi.files import digest, discard_unfinished, file_sizes, read_json, require_format, write_json
from cmi.remote import AnyPath
from pipelines import display
from pipelines.environment import COMMAND_ID_VARIABLE
from pipelines.fingerprint import compute_fingerprint
from pipelines.locations import absolute, locate
from pipelines.locks import locked

FORMAT = 1
RECORD = "record.json"
INDEX = "index"
RUNNING = "running"
KEY_LENGTH = 20

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    folder: AnyPath
    result: Any
    cached: bool


@dataclass(frozen=True)
class CacheKey:
    inputs: Any
    code: str
    """A fingerprint of the code that turns `inputs` into the result."""
    released_inputs: Sequence[Any] = ()
    """Other forms that the same inputs had in stores without an index."""
    get_progress: Callable[[AnyPath], int] | None = None
    """For work that can be resumed: the steps that a directory holds."""


class _Candidate(NamedTuple):
    progress: float
    """Infinite for a finished directory."""
    created: float
    name: str


class Store:
    def __init__(self, location: str, no_cache: bool = False, allow_stale_cache: bool = False) -> None:
        if no_cache and allow_stale_cache:
            raise UserError("--no-cache and --allow-stale-cache contradict each other. Give one of them.")
        self.root = absolute(locate(location))
        self.no_cache, self.allow_stale_cache = no_cache, allow_stale_cache
        self.command_id = os.environ.get(COMMAND_ID_VARIABLE) or uuid.uuid4().hex
        self.compile_cache = self.root / "compile-cache"
        self.is_read_only = (
            isinstance(self.root, Path) and self.root.exists() and not os.access(self.root, os.W_OK)
        )
        self.is_made = False
        self.used_directories: set[str] = set()
        """Relative to the root."""
        self._command: ExitStack | None = None
        self._is_pinning = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_command": None}

    def require_writable(self) -> None:
        if self.is_read_only:
            raise UserError(f"The store {self.root} is read-only. Copy it, or give another --store.")

    def make(self) -> None:
        if self.is_made:
            return
        self.require_writable()
        make_output_folder(self.root)
        self.is_made = True
        if self._command is not None:
            self._command.enter_context(self.lock(f"{RUNNING}-{self.command_id}"))
            self._is_pinning = True
            self._write_pins()
            self._command.callback((self.root / RUNNING / self.command_id).unlink, missing_ok=True)

    @contextmanager
    def track_command(self) -> Iterator[None]:
        """In the block, `cmi store prune` leaves alone the directories that this process uses."""
        with ExitStack() as self._command:
            yield

    def pin(self, directory: AnyPath) -> None:
        self.used_directories.add(f"{directory.parent.name}/{directory.name}")
        # A copy in a trial's process holds its stage's lock instead.
        if self._is_pinning and self._command is not None:
            self._write_pins()

    def lock(self, name: str) -> AbstractContextManager[None]:
        if self.is_read_only:
            return nullcontext()
        self.make()
        waiting = f"Waiting for another cmi that is working on {name}."
        return locked(self.root / "locks" / name, lambda: display.note(waiting))

    def stage(
        self, name: str, inputs: Any | CacheKey, work: Callable[[AnyPath], Any], outputs: str = ""
    ) -> Record:
        """Run `work` in the directory for these inputs, unless the same code has finished there before.

        The code is that of the module that defines `work`, unless `inputs` is a CacheKey. `work` may
        find what an interrupted attempt left. It runs again if a file in the subdirectory `outputs`
        has since gone or changed size.
        """
        is_key = isinstance(inputs, CacheKey)
        key = inputs if is_key else CacheKey(inputs, compute_fingerprint([work.__module__]))
        with self.open_directory(name, key) as directory:
            if record := _read_intact_record(directory):
                logger.debug("%s is cached.", directory)
                return Record(directory, record["result"], cached=True)
            logger.debug("Running %s in %s.", name, directory)
            (directory / RECORD).unlink(missing_ok=True)
            discard_unfinished(directory)
            result = work(directory)
            sizes = {
                f"{outputs}/{file}".lstrip("/"): size
                for file, size in file_sizes(directory / outputs).items()
            }
            record = {"format": FORMAT, "inputs": key.inputs, "outputs": sizes, "result": result}
            write_json(directory / RECORD, record)
            return Record(directory, result, cached=False)

    @contextmanager
    def open_directory(self, stage: str, key: CacheKey) -> Iterator[AnyPath]:
        """The directory of `stage` to read or continue for `key`, locked for the length of the block."""
        self.make()
        index = self.root / INDEX / f"{stage}-{_hash_key(key.inputs)}"
        new_name = _hash_key([key.inputs, key.code, self.command_id if self.no_cache else None])
        name = new_name if self.no_cache else self._select_stored(stage, key, index) or new_name
        with self.lock(f"{stage}-{name}"):
            self.pin(self.root / stage / name)
            if name == new_name and not (index / name).exists():
                write_json(index / name, {"format": FORMAT, "code": key.code, "created": time.time()})
            yield self.root / stage / name

    def _select_stored(self, stage: str, key: CacheKey, index: AnyPath) -> str | None:
        """The name of the most advanced directory that may be used, and of those the newest."""
        entries = {name: read_json(index / name) for name in file_sizes(index)}
        for name, entry in entries.items():
            require_format(index / name, entry["format"], FORMAT)

        def find_best(names: Sequence[str]) -> _Candidate:
            candidates = [_Candidate(0, 0, "")]
            for name in names:
                directory, created = self.root / stage / name, entries.get(name, {}).get("created", 0)
                if (directory / RECORD).exists():
                    candidates.append(_Candidate(math.inf, created, name))
                elif key.get_progress and (progress := key.get_progress(directory)):
                    candidates.append(_Candidate(progress, created, name))
            return max(candidates)

        current = find_best([name for name, entry in entries.items() if entry["code"] == key.code])
        if current.progress == math.inf or not (self.allow_stale_cache or key.get_progress):
            return current.name
        stale_names = [name for name, entry in entries.items() if entry["code"] != key.code]
        stale = find_best([*stale_names, *map(_hash_key, (key.inputs, *key.released_inputs))])
        if stale.progress <= current.progress:
            return current.name
        state = "a finished result" if stale.progress == math.inf else f"{stale.progress} steps"
        found = f"{self.root / stage / stale.name} holds {state} of this {stage} stage from different code"
        if self.allow_stale_cache:
            display.note(f"{found}. --allow-stale-cache accepts it.")
            return stale.name
        display.note(
            f"Warning: {found}. It is kept, and the stage runs again with this code. "
            "To use it instead, stop this command and add --allow-stale-cache."
        )
        return current.name

    def _write_pins(self) -> None:
        write_json(self.root / RUNNING / self.command_id, sorted(self.used_directories))


def _hash_key(value: Any) -> str:
    return digest(value)[:KEY_LENGTH]


def _read_intact_record(directory: AnyPath) -> dict[str, Any] | None:
    if not (directory / RECORD).exists():
        return None
    record = read_json(directory / RECORD)
    require_format(directory / RECORD, record["format"], FORMAT)
    return record if record["outputs"].items() <= file_sizes(directory).items() else None
