import os
from types import SimpleNamespace

import pytest

from pipelines import environment
from tests.pipelines.watching import can_watch, watched
from tests.support import cmi_json, tiny_options

# Only for this process's own use of MLflow: commands must show that they set these themselves.
_before = dict(os.environ)
environment.quieten()
import mlflow  # noqa: E402, F401

os.environ.clear()
os.environ.update(_before)


@pytest.fixture(scope="session")
def finished(scenes, tmp_path_factory):
    """One whole run with two workers, watched in a network namespace where that is possible."""
    folder = tmp_path_factory.mktemp("run")
    store, home = folder / "my störe 100%", folder / "home"
    home.mkdir()
    arguments = ["run", "--data", scenes, "--store", store, *tiny_options("train.epochs=12"), "--workers", 2]
    prefix = watched(folder / "calls") if can_watch() else []
    result = cmi_json(*arguments, prefix=prefix, HOME=str(home))
    return SimpleNamespace(arguments=arguments, result=result, store=store, calls=folder / "calls", home=home)
