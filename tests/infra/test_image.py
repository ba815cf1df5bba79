"""What can be known of infra/Dockerfile without an engine to build it."""

import io
import re
import subprocess

import pytest
from docker.utils.build import exclude_paths
from dockerfile_parse import DockerfileParser

from tests.infra.files import ROOT, build_inputs, changed, locked

FILE = "infra/Dockerfile"


def context(root):
    """The paths that Docker's client would send to a build."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    return exclude_paths(str(root), [line for line in lines if line and not line.startswith("#")], FILE)


def stages(text):
    """The instructions of each stage, after those that it inherits."""
    found = {}
    for step in DockerfileParser(fileobj=io.BytesIO(text.encode())).structure:
        kind, value = step["instruction"], step["value"]
        if kind == "FROM":
            parent, _, name = value.split()
            steps = found[name] = list(found.get(parent, [(kind, parent)]))
        elif kind != "COMMENT":
            steps.append((kind, value))
    return found


def problems(text):
    sent, found = context(ROOT), set()
    for name, steps in stages(text).items():
        for kind, value in steps:
            if kind not in {"FROM", "ENV", "RUN", "COPY", "WORKDIR", "USER", "CMD"}:
                found.add(f"unknown {kind}")
            elif kind == "FROM" and not re.fullmatch(r"python:3\.11\.\d+-[a-z-]+", value):
                found.add("unpinned base")
            elif kind == "COPY":
                found |= {f"{source} is not sent" for source in value.split()[:-1] if source not in sent}
            elif kind == "RUN" and subprocess.run(["sh", "-n", "-c", value], capture_output=True).returncode:
                found.add("bad shell")
            elif "pip install" in value and not re.search("--no-deps|--constraint", value):
                found.add("install outside the lock")
        if name != "base" and not re.match(r"[1-9]\d*\b", dict(steps).get("USER", "")):
            found.add(f"{name} may run as root")
    return found


def test_the_dockerfile_has_no_known_problem():
    assert problems((ROOT / FILE).read_text()) == set()


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("WORKDIR", "WORKDIRS", "unknown WORKDIRS"),
        ("FROM python:3.11.", "FROM python:3.", "unpinned base"),
        ("COPY pipelines", "COPY tests", "tests is not sent"),
        ("&& rm", "&& && rm", "bad shell"),
        ("--no-deps ", "", "install outside the lock"),
        ("USER 1000:1000", "USER 0", "cmi may run as root"),
    ],
)
def test_a_broken_dockerfile_is_refused(old, new, problem):
    assert problem in problems(changed(FILE, old, new))


def test_the_default_stage_has_the_package_and_a_compiler():
    *_, steps = stages((ROOT / FILE).read_text()).values()
    copied = {source for kind, value in steps if kind == "COPY" for source in value.split()[:-1]}
    assert copied == build_inputs() | {"requirements.lock"}
    assert any("g++" in value.split() for kind, value in steps if kind == "RUN")
    # The package is built without isolation, so its backend must come from the lock.
    assert locked("hatchling")


def test_secrets_and_data_stay_out_of_a_build(tmp_path):
    files = {"cmi/a.py", "cmi/__pycache__/a.pyc", "cmi/.env", "infra/.env", ".cmi/mlflow.db", "data/a.png"}
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert context(tmp_path) & files == {"cmi/a.py"}
