"""Every move of a model's champion, as the record that the alias follows.

An alias has no history, and no way to move it only if it has not moved. A run's parameter can be
written once only, on every MLflow server, so move number n is the parameter `move.n` of a run kept
for the purpose: of two rival moves exactly one is written. The alias is set afterwards, and
whoever comes next sets it if that did not happen.
"""

import getpass
import json
import os
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from mlflow.exceptions import MlflowException

from cmi.errors import UserError
from cmi.files import require_format
from pipelines.tracking import Tracker

FORMAT = 1
CHAMPION = "champion"
_EXPERIMENT = "cmi-promotions"
_RUN_TAG = "cmi.history_run"
_APPLIED_TAG = "cmi.moves_applied"

Action = Literal["promote", "force", "rollback", "outside"]


@dataclass(frozen=True)
class Move:
    action: Action
    version: int | None
    previous: int | None
    who: str
    when: str
    reason: str | None
    evidence: dict[str, Any] | None


class History:
    """A snapshot of a registered model's moves."""

    def __init__(self, tracker: Tracker, name: str) -> None:
        self.client, self.name = tracker.client, name
        tags = self.client.get_registered_model(name).tags
        if _RUN_TAG not in tags:
            raise UserError(f"cmi has registered no version of {name}. Train one with cmi run --name {name}.")
        self.run_id = tags[_RUN_TAG]
        _restore_experiment(tracker)
        if self.client.get_run(self.run_id).info.lifecycle_stage == "deleted":
            self.client.restore_run(self.run_id)
        self._read()

    @staticmethod
    def create(tracker: Tracker, name: str) -> None:
        """Make the registered model with its history's run, unless it has one."""
        client = tracker.client
        known = client.search_registered_models(f"name = '{name}'")
        if known and _RUN_TAG in known[0].tags:
            return
        _restore_experiment(tracker)
        run_id = client.create_run(tracker.experiment(_EXPERIMENT), run_name=name).info.run_id
        client.set_terminated(run_id)
        if known:
            client.set_registered_model_tag(name, _RUN_TAG, run_id)
            return
        try:
            client.create_registered_model(name, tags={_RUN_TAG: run_id})
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            client.delete_run(run_id)  # Another machine was first.

    @staticmethod
    def models(tracker: Tracker) -> list[str]:
        """The names that cmi has registered."""
        return [
            model.name
            for model in tracker.client.search_registered_models(f"tags.`{_RUN_TAG}` LIKE '%'", 1000)
        ]

    @property
    def champion(self) -> int | None:
        """The version that the alias names, or is about to."""
        return self._recorded if self._unapplied else self._alias

    @property
    def incumbent(self) -> int | None:
        """The version that a candidate must beat. It outlasts the alias, which MLflow deletes with it."""
        return self.champion or next(filter(None, reversed(self._list_champions())), None)

    def predecessor(self) -> int | None:
        """The champion before this one, leaving out those that were rolled back or deleted."""
        line = self._list_champions()
        if self.champion != self._recorded:
            line.append(self.champion)
        return next((version for version in reversed(line[:-1]) if version and self.exists(version)), None)

    def exists(self, version: int) -> bool:
        try:
            self.client.get_model_version(self.name, str(version))
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False
        return True

    def _list_champions(self) -> list[int | None]:
        """Oldest first. None stands for a time without the alias."""
        line: list[int | None] = []
        for move in self.moves:
            if move.action != "rollback":
                line.append(move.version)
                continue
            line.pop()
            while line and line[-1] != move.version:
                line.pop()
        return line

    def settle(self) -> None:
        """Finish a move that was recorded and not applied."""
        while self._unapplied:
            if self._recorded is not None and self.exists(self._recorded):
                self.client.set_registered_model_alias(self.name, CHAMPION, str(self._recorded))
            count = len(self.moves)
            self.client.set_tag(self.run_id, _APPLIED_TAG, count)
            # A later move may have been applied in between, and then it must be applied again.
            self._read()
            self._unapplied |= len(self.moves) > count

    def move(self, action: Action, version: int, reason: str | None, evidence: dict[str, Any] | None) -> bool:
        """False, and nothing changed, if the champion has moved since this snapshot."""
        previous = self.champion
        change = "The alias was set by hand." if previous else "The alias or its version was deleted."
        if previous != self._recorded and not self._append("outside", previous, change, None):
            return False
        if not self._append(action, version, reason, evidence):
            return False
        self._unapplied = True
        self.settle()
        return True

    @property
    def _recorded(self) -> int | None:
        return self.moves[-1].version if self.moves else None

    def _append(self, action: Action, version: int | None, reason: str | None, evidence: Any) -> bool:
        who = "unknown" if action == "outside" else _user()
        move = Move(
            action,
            version,
            self._recorded,
            who,
            datetime.now(UTC).isoformat(timespec="seconds"),
            reason,
            evidence,
        )
        key = f"move.{len(self.moves) + 1:06d}"
        # The id makes rivals differ, since MLflow accepts the same value twice.
        value = json.dumps(
            {"format": FORMAT, "id": uuid.uuid4().hex, "move": asdict(move)}, ensure_ascii=False
        )
        try:
            self.client.log_param(self.run_id, key, value, synchronous=True)
        except MlflowException:
            if key in self.client.get_run(self.run_id).data.params:
                return False
            raise
        self.moves.append(move)
        return True

    def _read(self) -> None:
        # The run is read on both sides of the alias, so that a move in between is not taken for a hand's.
        before = self.client.get_run(self.run_id).data
        alias = self.client.get_registered_model(self.name).aliases.get(CHAMPION)
        entries = [
            json.loads(value) for _, value in sorted(self.client.get_run(self.run_id).data.params.items())
        ]
        for entry in entries:
            require_format(f"The history of {self.name}", entry["format"], FORMAT)
        self.moves = [Move(**entry["move"]) for entry in entries]
        self._alias = None if alias is None else int(alias)
        self._unapplied = int(before.tags.get(_APPLIED_TAG, 0)) < len(self.moves)


def _restore_experiment(tracker: Tracker) -> None:
    """Deleting it, as when tidying MLflow's pages, must not end promotions."""
    experiment = tracker.client.get_experiment_by_name(_EXPERIMENT)
    if experiment and experiment.lifecycle_stage == "deleted":
        tracker.client.restore_experiment(experiment.experiment_id)


def _user() -> str:
    with suppress(KeyError, OSError):  # A container may run as a user with no name.
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    return f"uid {os.getuid()}"
