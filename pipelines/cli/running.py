"""What surrounds every command."""

import json
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

import typer

from cmi.errors import UserError, WorkerError, is_disk_full
from pipelines import display

if TYPE_CHECKING:
    from cmi.config import Config
    from pipelines.workspace import Workspace

logger = logging.getLogger(__name__)


@contextmanager
def reporting(as_json: bool, show: Callable[[dict[str, Any]], None]) -> Iterator[dict[str, Any]]:
    """Print the result that the block fills in, or the one message that says why there is none."""
    result: dict[str, Any] = {}
    try:
        # Whatever libraries print must not end up among the results.
        with redirect_stdout(sys.stderr):
            yield result
    except (Exception, KeyboardInterrupt) as error:
        message = _explain(error)
        if message is None:
            raise
        logger.debug("The traceback of the error:", exc_info=True)
        display.note(message)
        if as_json:
            print(json.dumps({"error": display.printable(message)}))
        raise typer.Exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1) from None
    if as_json:
        print(json.dumps(result))
    else:
        show(result)


def _explain(error: BaseException) -> str | None:
    """None for a bug, which keeps its traceback."""
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    if isinstance(error, WorkerError):
        return f"Error: a worker raised an exception, which a retry would raise again.\n{error}"
    if isinstance(error, UserError):
        return f"Error: {error}"
    if is_disk_full(error):
        path = getattr(error, "filename", None) or "the store"
        return (
            f"Error: the disk that holds {path} is full, or that of TMPDIR. "
            "Free some space, as with `cmi store prune`, and the same command continues."
        )
    if isinstance(error, OSError):
        return f"Error: {error}"
    if isinstance(error, MemoryError):
        return "Error: the host ran out of memory. Lower --workers or data.size, or close other programs."
    if "mlflow" in sys.modules and isinstance(error, sys.modules["mlflow"].MlflowException):
        return f"Error from MLflow: {error}"
    return None


def open_workspace(
    store: str,
    workers: int | None = None,
    gpus: int | None = None,
    no_cache: bool = False,
    allow_stale_cache: bool = False,
) -> "Workspace":
    from pipelines.workspace import Workspace

    return Workspace(store, workers, gpus, no_cache, allow_stale_cache)


def read_config(recipe: str, settings: list[str] | None = None, roles: list[str] | None = None) -> "Config":
    """--role is a friendlier way to add to the setting data.roles."""
    from cmi.config.workflow import PromoteConfig
    from cmi.recipes import load_config, with_settings

    config = load_config(recipe, settings or [])
    by_folder: dict[str, str] = dict(config.data.roles)
    for given in roles or []:
        folder, _, role = given.rpartition("=")
        if not folder:
            raise UserError(f"--role {given}: write DIR=ROLE, as in disparities=depth.")
        by_folder[folder] = role
    config = with_settings(config, {"data.roles": by_folder}) if roles else config
    # A saved config lists every setting. Its defaults must not lower the floors of a registered model.
    given_keys = {setting.partition("=")[0].strip().removeprefix("promote.") for setting in settings or []}
    stated = config.promote.model_dump(exclude_defaults=True) | config.promote.model_dump(include=given_keys)
    return config.model_copy(update={"promote": PromoteConfig(**stated)})


def default_recipe(workspace: "Workspace") -> str:
    from pipelines.hardware import usable_gpus

    return "best" if usable_gpus(workspace.request, workspace.cluster.nodes) else "quick"
