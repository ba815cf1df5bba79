"""What a command works with: a store, Ray and MLflow, each opened when first needed."""

import logging
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import cmi
from cmi.config.data import DataConfig
from cmi.data.layout import Layout
from cmi.data.names import Split
from cmi.data.problems import refuse_if_fatal
from cmi.errors import UserError
from cmi.model_folder import copy_model, find_model
from cmi.remote import AnyPath
from pipelines import display
from pipelines.cluster import Cluster
from pipelines.hardware import Request, usable_gpus
from pipelines.locations import locate
from pipelines.logs import LOGS, LogFile, attach_handler
from pipelines.sharing import require_shared_store
from pipelines.stages.depth import with_depth
from pipelines.stages.evaluate import evaluate
from pipelines.stages.shard import shard, shard_for_model
from pipelines.store import Record, Store

if TYPE_CHECKING:
    from pipelines.tracking import Tracker

logger = logging.getLogger(__name__)


class Workspace(ExitStack):
    def __init__(
        self,
        store: str,
        workers: int | None = None,
        gpus: int | None = None,
        no_cache: bool = False,
        allow_stale_cache: bool = False,
    ) -> None:
        super().__init__()
        self.named_store = self.store = Store(store, no_cache, allow_stale_cache)
        """`store` takes the stages' outputs. It is a temporary one if `named_store` is read-only."""
        if self.named_store.is_read_only:
            self.store = Store(self.enter_context(tempfile.TemporaryDirectory(prefix="cmi-store-")))
        self.enter_context(self.store.track_command())
        self.enter_context(self._record_log())
        self.request = Request(workers, gpus)
        self.cluster = self.enter_context(Cluster(with_gpus=gpus != 0))
        self._store_is_shared = False
        self.stages: dict[str, str] = {}
        self._downloads: dict[str, Path] = {}
        if gpus:
            usable_gpus(self.request, self.cluster.nodes)  # Too many are refused before any work.

    @cached_property
    def tracker(self) -> "Tracker":
        # MLflow takes seconds to import, and not every command needs it.
        from pipelines.tracking import Tracker

        tracker = Tracker(self.named_store)
        tracker.require_reachable()
        return tracker

    @contextmanager
    def _record_log(self) -> Iterator[None]:
        """A command that writes nothing else to the store leaves no log either."""
        log = LogFile(self.store.root / LOGS, "command", lambda: self.store.is_made)
        with attach_handler(log):
            logger.debug("cmi %s: %s", cmi.__version__, shlex.join(sys.argv))
            try:
                yield
            except BaseException:
                # This logger's records go to the file alone, as the caller shows the error.
                display.logger.exception("The command failed.")
                raise
            finally:
                logger.debug("Stages: %s", self.stages)
                if "tracker" in vars(self):
                    self.tracker.upload_log(log.local_path)

    def require_shared_store(self) -> None:
        if not self._store_is_shared:
            require_shared_store(self.store, self.cluster)
            self._store_is_shared = True

    def mark(self, stage: str, cached: bool) -> None:
        self.stages[stage] = "cached" if cached and self.stages.get(stage) != "ran" else "ran"

    def with_depth(self, layout: Layout) -> Layout:
        """Makes the depth maps of the sets that have two views instead."""
        if not layout.awaiting_depth:
            return layout
        refuse_if_fatal(layout.problems)
        self.require_shared_store()
        layout, cached = with_depth(layout, self.store, self.cluster)
        self.mark("depth", cached)
        return layout

    def shard(self, layout: Layout, config: DataConfig) -> Record:
        self.require_shared_store()
        record = shard(layout, config, self.store, self.cluster)
        self.mark("shard", record.cached)
        return record

    def shard_for(self, model: AnyPath, layout: Layout) -> AnyPath:
        return shard_for_model(self, model, layout)

    def evaluate(self, model: AnyPath, shards: AnyPath, split: Split, weighted_f: bool = False) -> Record:
        record = evaluate(model, shards, split, self.store, self.cluster, self.request, weighted_f)
        self.mark("evaluate", record.cached)
        return record

    def model(self, reference: str, onnx: bool = False) -> Path:
        """A local folder with the model at a path, URL or MLflow URI. No stored code is run."""
        if reference.startswith("s3://"):
            copy = Path(self.enter_context(tempfile.TemporaryDirectory()))
            copy_model(find_model(locate(reference)), copy)
            return copy
        path = Path(reference).expanduser()
        if onnx and path.is_file():
            return path.resolve()
        if not path.is_dir() and ":" not in reference:
            raise UserError(
                f"No model at {reference}. Give a folder, or a URI such as models:/cminet@champion."
            )
        self._pin_model(path.resolve())
        return find_model(path.resolve() if path.is_dir() else self.download(reference))

    def _pin_model(self, path: Path) -> None:
        trainings = self.store.root / "train"
        if directory := next((parent for parent in path.parents if parent.parent == trainings), None):
            self.store.make()
            self.store.pin(directory)

    def resolve_alias(self, reference: str) -> str:
        """A model reference that keeps its meaning when an alias moves or the directory changes."""
        if match := re.fullmatch(r"models:/([^/@]+)@([^/@]+)", reference):
            version = self.tracker.client.get_model_version_by_alias(*match.groups())
            return f"models:/{version.name}/{version.version}"
        path = Path(reference).expanduser()
        return display.printable(str(path.resolve()) if path.is_dir() else reference)

    def download(self, uri: str) -> Path:
        """An MLflow model's files, kept until the workspace closes."""
        if uri not in self._downloads:
            self.require_runs()
            self._downloads[uri] = self.tracker.download(
                uri, self.enter_context(tempfile.TemporaryDirectory())
            )
        return self._downloads[uri]

    def require_runs(self) -> None:
        """For commands that only read, which should not leave an empty store in the wrong place."""
        from pipelines.tracking import require_runs

        require_runs(self.named_store)
