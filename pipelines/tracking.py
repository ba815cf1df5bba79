"""MLflow runs. Workers leave the logging to whoever started them."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from unittest.mock import patch
from urllib.parse import quote, unquote, urlsplit

import mlflow
from mlflow.entities import Metric, Param, ViewType
from mlflow.exceptions import MlflowException

from cmi.config import Config
from cmi.data.folders import make_output_folder
from cmi.errors import Paused, UserError
from cmi.files import file_sizes, local_copy
from cmi.recipes import flatten
from cmi.remote import AnyPath
from pipelines.database import ARTIFACTS, get_database_uri, prepare_database
from pipelines.environment import DEFAULT_STORE
from pipelines.locks import locked
from pipelines.logs import LOGS
from pipelines.store import Store

_DATABASE = "mlflow.db"
_TRAINING_TAG = "cmi.training"
PARENT_TAG = "mlflow.parentRunId"
TRIAL_TAG = "cmi.trial"
_STATUS = {
    "finished": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
    "pruned": "KILLED",
    "paused": "KILLED",
    "running": "KILLED",
}
_IN_EVERY_POINT = "loss/total"
_POINTS_A_CALL = 25


@contextmanager
def mlflow_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        raise UserError(f"MLflow could not {doing}: {error.message}") from None


@contextmanager
def _impatient() -> Iterator[None]:
    """Calls that give up within seconds. Others outlast a server's restart."""
    with patch.dict(os.environ, {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "5"}):
        yield


def _database(store: Store) -> Path:
    """SQLite cannot be on S3, so such a store's runs stay on this machine."""
    if isinstance(store.root, Path):
        return store.root / _DATABASE
    return Path(DEFAULT_STORE, quote(str(store.root), safe=""), _DATABASE).resolve()


def has_runs(store: Store) -> bool:
    return bool(os.environ.get("MLFLOW_TRACKING_URI")) or _database(store).exists()


def require_runs(store: Store) -> None:
    if not has_runs(store):
        raise UserError(f"There are no runs in {store.root}. Give --store, or set MLFLOW_TRACKING_URI.")


class Tracker:
    """The server in MLFLOW_TRACKING_URI, or else a SQLite file with its artifacts in the store."""

    def __init__(self, store: Store, uri: str | None = None) -> None:
        self.store = store
        own_uri = get_database_uri(_database(store))
        self.uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or own_uri
        self._is_server = self.uri.startswith(("http:", "https:", "databricks"))
        self.opened_run_ids: set[str] = set()
        with self._setting_up():
            if self.uri in (own_uri, unquote(own_uri)):
                self.uri = get_database_uri(self._prepare_own_database())
            with mlflow_errors("open MLFLOW_TRACKING_URI"):
                self.client = mlflow.MlflowClient(self.uri)

    def __reduce__(self) -> tuple[type, tuple[Store, str]]:
        return Tracker, (self.store, self.uri)

    def require_reachable(self) -> None:
        with _impatient(), mlflow_errors("reach MLFLOW_TRACKING_URI"):
            self.client.search_experiments(max_results=1)

    def _setting_up(self) -> AbstractContextManager[None]:
        """Making a client creates a database's tables, which two processes must not do at once."""
        if self._is_server or self.store.is_read_only:
            return nullcontext()
        make_output_folder(_database(self.store).parent)
        return locked(_database(self.store).parent / "locks" / "mlflow")

    def _prepare_own_database(self) -> Path:
        """The store's database, or for a read-only store a private copy that can be relocated."""
        path, root = _database(self.store), self.store.root
        if self.store.is_read_only:
            self._scratch = tempfile.TemporaryDirectory()
            path = Path(shutil.copyfile(path, Path(self._scratch.name, _DATABASE)))
        prepare_database(path, root if isinstance(root, Path) else None)
        return path

    def upload_log(self, path: Path) -> None:
        """To each run that this command has worked on. An absent server must not delay the exit."""
        with suppress(MlflowException, OSError), _impatient():
            for run_id in self.opened_run_ids:
                self.client.log_artifact(run_id, path, LOGS)

    @contextmanager
    def as_default(self) -> Iterator[None]:
        """For the parts of MLflow that take no client."""
        before = os.environ.get("MLFLOW_TRACKING_URI")
        mlflow.set_tracking_uri(self.uri)
        try:
            yield
        finally:
            mlflow.set_tracking_uri(before)  # type: ignore[arg-type]

    def download(self, uri: str, folder: str) -> Path:
        with self.as_default(), mlflow_errors(f"find {uri} (cmi registry list shows what there is)"):
            return Path(mlflow.artifacts.download_artifacts(uri, dst_path=folder))

    def experiment(self, name: str) -> str:
        folder = self.store.root / ARTIFACTS
        artifacts = None if self._is_server else folder.as_uri() if isinstance(folder, Path) else str(folder)
        with mlflow_errors(f"open the experiment {name}"):
            found = self.client.get_experiment_by_name(name)
            if not found:
                try:
                    return self.client.create_experiment(name, artifacts)
                except MlflowException:
                    if not (found := self.client.get_experiment_by_name(name)):  # Unless a rival made it.
                        raise
        if found.lifecycle_stage == "deleted":
            raise UserError(f"MLflow's experiment {name} is deleted. Restore it, or give another --name.")
        return found.experiment_id

    def require_remote_artifacts(self, experiment: str) -> None:
        location = self.client.get_experiment(experiment).artifact_location
        if self._is_server and urlsplit(location).scheme in ("", "file"):
            raise UserError(
                f"MLflow would have each node keep artifacts on its own disk, in {location}. "
                "Start the server with --artifacts-destination, and give a new --name."
            )

    def run(self, experiment: str, training_id: str, config: Config, tags: Mapping[str, str]) -> "Run":
        """The run of a training, made on first sight."""
        found = self.client.search_runs([experiment], f"tags.`{_TRAINING_TAG}` = '{training_id}'")
        run = (
            found[0]
            if found
            else self.client.create_run(experiment, tags={**tags, _TRAINING_TAG: training_id})
        )
        if not run.data.params:
            settings = config.model_dump(mode="json")
            self.client.log_dict(run.info.run_id, settings, "config.yaml")
            params = [Param(key, str(value)) for key, value in flatten(settings).items()]
            self.client.log_batch(run.info.run_id, params=params)
        self.opened_run_ids.add(run.info.run_id)
        return Run(self.client, run.info.run_id)

    def find_run_ids(self, training_id: str) -> list[str]:
        """The runs of a training in any experiment, deleted ones included."""
        experiments = [one.experiment_id for one in self.client.search_experiments(ViewType.ALL)]
        runs = self.client.search_runs(experiments, f"tags.`{_TRAINING_TAG}` = '{training_id}'", ViewType.ALL)
        return [run.info.run_id for run in runs]

    def close_children(self, experiment: str, parent: str, states: Mapping[int, str]) -> None:
        """Give trials' runs the status of their state. MLflow has none for pruned, so that is a tag."""
        for child in self.client.search_runs(
            [experiment], f"tags.`{PARENT_TAG}` = '{parent}'", max_results=50_000
        ):
            state = states.get(int(child.data.tags.get(TRIAL_TAG, -1)))
            if state and (child.info.status, child.data.tags.get("cmi.state")) != (_STATUS[state], state):
                self.client.set_tag(
                    child.info.run_id, "cmi.state", "interrupted" if state == "running" else state
                )
                self.client.set_terminated(child.info.run_id, _STATUS[state])


class Run:
    """Logs each value once, however often a training is resumed or replayed."""

    def __init__(self, client: mlflow.MlflowClient, run_id: str) -> None:
        self.client, self.id = client, run_id
        self._logged = {point.step for point in client.get_metric_history(run_id, _IN_EVERY_POINT)}

    def log_points(self, points: Iterable[tuple[int, Mapping[str, float]]]) -> None:
        new = [point for point in dict(points).items() if point[0] not in self._logged]
        # MLflow would split a long list itself, and a failure half-way would then send some twice.
        for start in range(0, len(new), _POINTS_A_CALL):
            part = dict(new[start : start + _POINTS_A_CALL])
            self._log(part)
            self._logged.update(part)

    def log_results(self, results: Mapping[str, float], step: int) -> None:
        """Log those of the final figures that the run does not show yet."""
        shown = self.client.get_run(self.id).data.metrics
        named = {_metric_name(name): value for name, value in results.items()}
        self._log({step: {name: value for name, value in named.items() if shown.get(name) != value}})

    def upload_logs(self, directory: AnyPath) -> None:
        """An absent server must not hide the error that a log explains."""
        with suppress(MlflowException, OSError), _impatient():
            for name in file_sizes(directory):
                with local_copy(directory / name) as path:
                    self.client.log_artifact(self.id, path, LOGS)

    def set_tags(self, tags: Mapping[str, object]) -> None:
        for name, value in tags.items():
            self.client.set_tag(self.id, name, value)

    @property
    def finished(self) -> bool:
        return self.client.get_run(self.id).info.status == "FINISHED"

    @contextmanager
    def active(self) -> Iterator[None]:
        """Show the run as running, and as failed or killed if the block ends that way."""
        self.client.update_run(self.id, status="RUNNING")
        try:
            yield
        except BaseException as error:
            failed = isinstance(error, Exception) and not isinstance(error, Paused)
            # An absent server must not hide the cause, or keep Ctrl-C waiting.
            with suppress(MlflowException), nullcontext() if failed else _impatient():
                self.client.set_terminated(self.id, "FAILED" if failed else "KILLED")
            raise

    def _log(self, points: Mapping[int, Mapping[str, float]]) -> None:
        now = int(time.time() * 1000)
        rows = [
            Metric(name, value, now, step)
            for step, values in points.items()
            for name, value in values.items()
        ]
        if rows:
            self.client.log_batch(self.id, metrics=rows)


def _metric_name(name: str) -> str:
    """Set names may hold characters that MLflow refuses."""
    return re.sub(r"[^\w\-/ ]", lambda match: f"_{ord(match[0]):x}_", name)
