"""The stack keeps the promises that the other cluster tests rest on."""

import os
import subprocess
import sys
import uuid

import requests

from infra.stack import HOME, NAMES, NODES, WORK
from infra.stack.layout import CHECKOUT, JOBS_URL


def run_on(stack, name, *command):
    return subprocess.run([*stack.enter(name), *map(str, command)], capture_output=True, text=True)


def test_nodes_share_no_writable_folder(stack, tmp_path):
    mark = uuid.uuid4().hex
    files = [f"{folder}/{mark}" for folder in ("/tmp", "/var/tmp", "/dev/shm", HOME, WORK)]
    assert run_on(stack, "worker-1", "touch", *files).returncode == 0
    assert all(stack.path("worker-1", file).exists() for file in files)
    assert not any(os.path.exists(file) for file in files)

    for name in NODES:
        seen = run_on(stack, name, "ls", "-d", *files, tmp_path, stack.folder / "settings.json").stdout
        assert set(seen.split()) == (set(files) if name == "worker-1" else set())
        for folder in (CHECKOUT, sys.prefix):
            assert run_on(stack, name, "test", "-r", folder).returncode == 0
            assert run_on(stack, name, "test", "-w", folder).returncode == 1


def test_the_only_route_is_to_the_stack(stack):
    for prefix in ([], *map(stack.enter, NAMES)):
        routes = subprocess.check_output([*prefix, stack.settings.programs["ip"], "route"], text=True)
        assert [line.split()[0] for line in routes.splitlines()] == ["10.77.0.0/24"]


def test_the_jobs_api_needs_the_token(stack):
    def status(token):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return requests.get(f"{JOBS_URL}/api/jobs/", headers=headers, timeout=30).status_code

    assert status(None) == 401
    assert status("wrong") == 403
    assert status(stack.settings.ray_token) == 200
