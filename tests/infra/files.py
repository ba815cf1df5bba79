import tomllib
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]


def load(name):
    return yaml.safe_load((ROOT / name).read_text())


def changed(name, old, new):
    """The text of a file with a mistake put in."""
    text = (ROOT / name).read_text()
    assert old in text
    return text.replace(old, new)


def locked(package):
    pins = (line.split()[0].split("==") for line in (ROOT / "requirements.lock").read_text().splitlines())
    return dict(pins)[package]


def build_inputs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    return {"pyproject.toml", project["project"]["readme"], *packages}
