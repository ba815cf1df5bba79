"""Registers trained models, and finds and lists their versions."""

import io
import re
from contextlib import redirect_stderr, suppress
from datetime import UTC, datetime
from typing import Any

import mlflow
from mlflow.entities import LoggedModelStatus
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from cmi.data.layout import Layout
from cmi.data.names import readable
from cmi.errors import UserError
from cmi.metrics.objective import objective
from cmi.remote import AnyPath
from pipelines.registry.evidence import log_evidence
from pipelines.registry.history import History
from pipelines.registry.packaging import pyfunc_options
from pipelines.stages.train import INITIAL_MODEL_TAG, LABELS_TAG
from pipelines.tracking import Tracker, mlflow_errors

CHALLENGER = "challenger"
DATA_TAG = "cmi.data"
SHARDS_TAG = "cmi.shards"
_PROVENANCE = ("cmi.data_digest", "cmi.version", "cmi.source_digest", "mlflow.source.git.commit")


def require_valid_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.\-]{0,99}", name):
        raise UserError(f"--name {name}: use letters, digits, '.', '_' and '-'.")


def register(
    tracker: Tracker, name: str, run_id: str, model: AnyPath, layout: Layout, shards: AnyPath
) -> tuple[int, bool]:
    """The number of the run's version, and whether it was there already. A new one is the challenger.

    `shards` are those of the dataset, in `tracker`'s store.
    """
    client = tracker.client
    with tracker.store.lock(f"registry-{name}"), tracker.as_default():
        found = client.search_model_versions(f"name = '{name}' and run_id = '{run_id}'")
        if found:
            number = int(found[0].version)
        else:
            History.create(tracker, name)
            try:
                log_evidence(tracker, run_id, model, shards)
                with mlflow.start_run(run_id) as run, pyfunc_options(model) as options:
                    logged = mlflow.pyfunc.log_model(name="model", **options)
            finally:
                _delete_partial_models(tracker, run_id)
            tags = {
                key: run.data.tags[key]
                for key in (*_PROVENANCE, LABELS_TAG, INITIAL_MODEL_TAG)
                if key in run.data.tags
            }
            with redirect_stderr(io.StringIO()):  # MLflow announces each version.
                version = mlflow.register_model(
                    logged.model_uri, name, tags=tags | {DATA_TAG: readable(str(layout.root))}
                )
            number = int(version.version)
        if number > int(client.get_registered_model(name).aliases.get(CHALLENGER, 0)):
            client.set_registered_model_alias(name, CHALLENGER, str(number))
        # Set each time, as the test sets may have changed since the version was registered.
        client.set_model_version_tag(name, str(number), SHARDS_TAG, f"{shards.parent.name}/{shards.name}")
    return number, bool(found)


def _delete_partial_models(tracker: Tracker, run_id: str) -> None:
    """Remove what a failed or killed registration left. The files go first, as the disk may be full."""
    with suppress(MlflowException, OSError):
        experiment = tracker.client.get_run(run_id).info.experiment_id
        for model in tracker.client.search_logged_models([experiment], f"source_run_id = '{run_id}'"):
            if model.status != LoggedModelStatus.READY:
                get_artifact_repository(model.artifact_location, tracker.uri).delete_artifacts()
                tracker.client.delete_logged_model(model.model_id)


def get_version_uri(version: ModelVersion) -> str:
    return f"models:/{version.name}/{version.version}"


def choose_model(tracker: Tracker, name: str | None) -> str:
    if name:
        require_valid_name(name)
        return name
    known = History.models(tracker)
    return known[0] if len(known) == 1 else "cminet"


def split_reference(tracker: Tracker, reference: str, name: str | None = None) -> tuple[str, str]:
    """The model's name and the number or alias, from one of those two or from a models:/ URI."""
    if match := re.fullmatch(r"models:/([^/@]+)[/@]([^/@]+)", reference):
        name, reference = match.groups()
    return choose_model(tracker, name), reference.removeprefix("@")


def find_version(tracker: Tracker, name: str, number_or_alias: str) -> ModelVersion:
    with mlflow_errors(f"find {number_or_alias} of {name} (cmi registry list shows what there is)"):
        if number_or_alias.isdecimal():
            return tracker.client.get_model_version(name, number_or_alias)
        return tracker.client.get_model_version_by_alias(name, number_or_alias)


def list_versions(tracker: Tracker, name: str) -> list[dict[str, Any]]:
    aliases = tracker.client.get_registered_model(name).aliases
    described = []
    for version in tracker.client.search_model_versions(f"name = '{name}'", order_by=["version_number ASC"]):
        metrics = tracker.client.get_run(version.run_id).data.metrics if version.run_id else {}
        described.append(
            {
                "version": int(version.version),
                "uri": get_version_uri(version),
                "aliases": sorted(
                    alias for alias, target in aliases.items() if str(target) == str(version.version)
                ),
                "created": datetime.fromtimestamp(version.creation_timestamp / 1000, UTC).isoformat(
                    timespec="seconds"
                ),
                "validation_s": metrics.get("best/val/s_measure"),
                "validation_score": metrics.get(objective(metrics, "best/val/")),
                "objective": objective(metrics, "best/val/").rpartition("/")[2],
                "labels": version.tags.get(LABELS_TAG),
                "initial_model": version.tags.get(INITIAL_MODEL_TAG),
                "run_id": version.run_id,
                "config": f"runs:/{version.run_id}/config.yaml",
                "data_digest": version.tags.get("cmi.data_digest"),
                "code": {key: version.tags[key] for key in _PROVENANCE[1:] if key in version.tags},
            }
        )
    return described
