"""Moves the champion: forward through the gate, or back."""

import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlflow.entities.model_registry import ModelVersion

import cmi
from cmi.config.workflow import PromoteConfig
from cmi.data.demo import sample_files
from cmi.data.images import decode_prediction
from cmi.depth.files import decode_disparity
from cmi.errors import UserError
from cmi.model_folder import read_description
from pipelines import display
from pipelines.registry import load_check
from pipelines.registry.comparison import compare_versions
from pipelines.registry.floors import merge_floors, read_floors
from pipelines.registry.history import History
from pipelines.registry.versions import find_version, get_version_uri, list_versions
from pipelines.workspace import Workspace

MAX_REASON = 500


def promote(
    workspace: Workspace,
    name: str,
    number_or_alias: str,
    config: PromoteConfig,
    *,
    dry_run: bool = False,
    force: bool = False,
    reason: str | None = None,
) -> dict[str, Any]:
    """`passed` says whether the candidate is, or in a dry run would be, the champion."""
    if force and not (reason or "").strip():
        raise UserError('--force needs --reason "why", which goes into the history.')
    _check_reason(reason)
    if not dry_run:
        workspace.named_store.require_writable()
    tracker = workspace.tracker
    with tracker.store.lock(f"registry-{name}"):
        candidate = find_version(tracker, name, number_or_alias)
        config = merge_floors(tracker, name, config, dry_run)
        while True:
            history = History(tracker, name)
            if not dry_run:
                history.settle()
            number, champion = int(candidate.version), history.incumbent
            result = {
                "name": name,
                "version": number,
                "previous": champion,
                "dry_run": dry_run,
                "promoted": False,
            }
            if number == history.champion:
                return result | {"passed": True, "evidence": None}
            _require_working(workspace, candidate)
            found = _judge_candidate(workspace, history, candidate, config)
            passed = force or not found["objections"]
            result |= {"passed": passed, "evidence": found}
            if dry_run or not passed:
                return result
            if history.move("force" if found["objections"] else "promote", number, reason, found):
                return result | {"promoted": True}
            display.note("The champion has just changed, so the candidate meets the new one.")


def rollback(workspace: Workspace, name: str, reason: str | None, dry_run: bool) -> dict[str, Any]:
    _check_reason(reason)
    if not dry_run:
        workspace.named_store.require_writable()
    with workspace.named_store.lock(f"registry-{name}"):
        history = History(workspace.tracker, name)
        champion, earlier = history.incumbent, history.predecessor()
        if earlier is None:
            raise UserError(f"{name} has no earlier champion to go back to.")
        _require_working(workspace, find_version(workspace.tracker, name, str(earlier)))
        if not dry_run and not history.move("rollback", earlier, reason, None):
            raise UserError(
                "The champion has just changed, so nothing was rolled back. See cmi registry list."
            )
    return {"name": name, "version": earlier, "previous": champion, "dry_run": dry_run}


def overview(workspace: Workspace, name: str | None) -> dict[str, Any]:
    """Versions and history of one model, or of all that cmi has registered."""
    tracker = workspace.tracker
    models = {}
    for model in [name] if name else History.models(tracker):
        history = History(tracker, model)
        history.settle()
        moves = [asdict(move) for move in history.moves]
        models[model] = {
            "champion": history.champion,
            "floors": read_floors(tracker, model),
            "versions": list_versions(tracker, model),
            "history": moves,
        }
    return {"models": models}


def _check_reason(reason: str | None) -> None:
    # MLflow would cut a long parameter short.
    if reason and len(reason) > MAX_REASON:
        raise UserError(f"--reason may have {MAX_REASON} characters at most.")


def _judge_candidate(
    workspace: Workspace, history: History, candidate: ModelVersion, config: PromoteConfig
) -> dict[str, Any]:
    incumbent = history.incumbent
    if incumbent and not history.exists(incumbent):
        remedy = (
            "Go back to the one before with `cmi registry rollback`, or use"
            if history.predecessor()
            else "Use"
        )
        objection = f"The champion, version {incumbent}, was deleted, so there is nothing to compare with."
        return {"images": 0, "objections": [f"{objection} {remedy} --force."]}
    has_rival = incumbent not in (None, int(candidate.version))
    champion = find_version(workspace.tracker, candidate.name, str(incumbent)) if has_rival else None
    return compare_versions(workspace, candidate, champion, config)


def _require_working(workspace: Workspace, version: ModelVersion) -> None:
    """Load the version as its users will, and have it predict."""
    uri = get_version_uri(version)
    try:
        directory, config = workspace.download(uri), read_description(workspace.model(uri))
        with tempfile.TemporaryDirectory() as scratch:
            for role, contents in sample_files(config, 0).items():
                Path(scratch, role).write_bytes(contents)
            if _read_sources(directory / "code" / "cmi") == _read_sources(Path(cmi.__file__).parent):
                load_check.predict_files(directory, Path(scratch))
            else:  # This process cannot import a second cmi.
                command = [sys.executable, "-P", load_check.__file__, str(directory), scratch]
                process = subprocess.run(command, capture_output=True, text=True)
                if process.returncode:
                    raise UserError(process.stderr.strip().rpartition("\n")[2])
            prediction = Path(scratch, load_check.OUTPUT).read_bytes()
        (decode_disparity if config.task == "rgb_nir" else decode_prediction)(prediction)
    except Exception as error:
        raise UserError(f"{uri} does not load and predict, so the champion stays: {error}") from None


def _read_sources(package: Path) -> dict[Path, bytes]:
    return {path.relative_to(package): path.read_bytes() for path in package.rglob("*.py")}
