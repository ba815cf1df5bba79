"""ray_cluster.yaml against Ray's schema, and its commands against programs that only take notes."""

import shlex
import shutil
import subprocess
import time
import warnings

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.command_runner import _with_interactive
from ray.autoscaler._private.util import prepare_config, validate_config, with_head_node_ip

from tests.infra.files import ROOT, build_inputs, changed, load

FILE = "ray_cluster.yaml"
NOTE = """#!/bin/sh
echo "${0##*/} $*|threads=$OMP_NUM_THREADS secret=$SECRET address=$RAY_ADDRESS" >> ~/calls
"""
# Stays until the test lets it go, as the real watcher stays until the node ends.
WATCH = "for _ in $(seq 200); do [ -e ~/done ] && break; sleep 0.1; done\n"


@pytest.fixture
def config():
    return prepare_config(load(FILE))


def test_ray_accepts_the_file(config):
    validate_config(config)
    assert config["auth_mode"] == "token"


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("idle_timeout_minutes", "idle_minutes", jsonschema.ValidationError),
        ("auth_mode: token", "auth_mode: tokens", jsonschema.ValidationError),
        ("head_node_type: head", "head_node_type: other", ValueError),
    ],
)
def test_ray_refuses_a_broken_file(old, new, error):
    with pytest.raises(error):
        validate_config(prepare_config(yaml.safe_load(changed(FILE, old, new))))


def test_the_file_itself_says_how_far_the_cluster_grows():
    types = load(FILE)["available_node_types"]
    assert all({"CPU", "GPU"} <= kind["resources"].keys() for kind in types.values())
    assert {name: kind["max_workers"] > 0 for name, kind in types.items()} == {
        "head": False,
        "gpu": True,
        "gpu_spot": False,
    }
    assert not any(kind.get("min_workers") for kind in types.values())


@pytest.mark.parametrize("key", ["head_setup_commands", "worker_setup_commands"])
def test_nodes_install_only_the_lock_and_cmi(config, key):
    installs = [command.split() for command in config[key] if "pip install" in command]
    assert [words[-1] for words in installs] == ["~/src/requirements.lock", "~/src"]
    assert all("--no-deps" in words for words in installs)


def test_nodes_get_what_the_package_is_built_from(config):
    assert all(remote == f"~/src/{local}" for remote, local in config["file_mounts"].items())
    assert all((ROOT / local).exists() for local in config["file_mounts"].values())
    assert {*build_inputs(), "requirements.lock"} <= set(config["file_mounts"].values())


class Node:
    def __init__(self, home):
        self.home = home
        for name in ("bin/sudo", "bin/python3.11", "venv/bin/pip", "venv/bin/ray", "venv/bin/python"):
            program = home / name
            program.parent.mkdir(parents=True, exist_ok=True)
            program.write_text(NOTE + (WATCH if program.name == "python" else ""))
            program.chmod(0o755)
        (home / ".bashrc").touch()
        (home / "cmi.env").write_text("SECRET=kept\n")

    def run(self, commands):
        variables = {"HOME": str(self.home), "PATH": f"{self.home}/bin:/usr/bin:/bin"}
        for command in with_head_node_ip(commands, "127.0.0.1"):
            (script,) = shlex.split(_with_interactive(command)[-1])
            # With pipes, a background process that kept them open would time out, as it would hang SSH.
            subprocess.run(["bash", "-c", script], env=variables, check=True, capture_output=True, timeout=10)

    def calls(self, prefix):
        lines = (self.home / "calls").read_text().splitlines()
        return [line.split("|") for line in lines if line.startswith(prefix)]

    def started(self):
        """The options of `ray start` as Ray reads them, and its variables."""
        # Ray's command line imports Serve, which warns of its own deprecated code.
        with warnings.catch_warnings(action="ignore"):
            from ray.scripts.scripts import start

        command, variables = self.calls("ray start")[-1]
        return start.make_context("start", command.split()[2:]).params, variables


@pytest.fixture
def node(tmp_path):
    yield Node(tmp_path)
    (tmp_path / "done").touch()


def test_the_head_keeps_its_dashboard_on_loopback(config, node):
    node.run(config["head_setup_commands"] + config["head_start_ray_commands"])
    options, variables = node.started()
    assert options["head"] and options["dashboard_host"] == "127.0.0.1"
    assert options["autoscaling_config"] == "~/ray_bootstrap_config.yaml"
    assert variables == "threads= secret=kept address="


@pytest.mark.skipif(not shutil.which("setsid"), reason="needs util-linux")
def test_a_worker_leaves_one_spot_watcher_behind_however_often_it_starts(config, node):
    node.run((config["worker_setup_commands"] + config["worker_start_ray_commands"]) * 2)
    options, variables = node.started()
    assert options["address"] == "127.0.0.1:6379"
    assert variables == "threads= secret=kept address="
    for _ in range(20):
        time.sleep(0.3)
        if node.calls("python "):
            break
    ((command, variables),) = node.calls("python ")
    assert command == "python -m pipelines.spot"
    assert variables.endswith("secret=kept address=127.0.0.1:6379")
    assert (node.home / ".bashrc").read_text().count("cmi_profile") == 1
