"""infra/compose.yaml as Compose itself reads it. No engine is needed."""

import json
import os
import shutil
import subprocess

import pytest
from mlflow.cli import server

from tests.infra.files import ROOT, changed

FILE = "infra/compose.yaml"
SECRETS = {"POSTGRES_PASSWORD": "p@ss/word", "S3_ACCESS_KEY": "access-1", "S3_SECRET_KEY": "secret-1"}


@pytest.fixture
def compose(tmp_path):
    program = shutil.which("docker-compose")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("docker-compose is not on PATH")

    def read(variables, file=ROOT / FILE):
        # An empty --env-file keeps a developer's infra/.env out.
        command = [program, "--env-file", os.devnull, "--file", file, "config", "--format", "json"]
        variables = {"HOME": str(tmp_path), **variables}
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=30)

    return read


def services(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


def published(found):
    return {
        name: [port["host_ip"] for port in each["ports"]] for name, each in found.items() if "ports" in each
    }


def server_options(found):
    assert found["mlflow"]["command"][:2] == ["mlflow", "server"]
    return server.make_context("server", found["mlflow"]["command"][2:]).params


def test_ports_are_on_loopback_unless_asked(compose):
    assert published(services(compose(SECRETS))) == {"mlflow": ["127.0.0.1"], "s3": ["127.0.0.1"]}
    opened = services(compose(SECRETS | {"MLFLOW_BIND": "192.0.2.1", "MLFLOW_HOSTS": "runs.example:5000"}))
    assert published(opened) == {"mlflow": ["192.0.2.1"], "s3": ["127.0.0.1"]}
    assert server_options(opened)["allowed_hosts"] == "localhost:5000,127.0.0.1:5000,runs.example:5000"


@pytest.mark.parametrize("name", SECRETS)
def test_no_secret_has_a_default(compose, name):
    absent = {key: value for key, value in SECRETS.items() if key != name}
    for variables in (absent, absent | {name: ""}):
        result = compose(variables)
        assert result.returncode != 0
        assert f"required variable {name}" in result.stderr


def test_compose_refuses_a_broken_file(compose, tmp_path):
    broken = tmp_path / "compose.yaml"
    broken.write_text(changed(FILE, "healthcheck:", "health_check:"))
    result = compose(SECRETS, broken)
    assert result.returncode != 0
    assert "health_check" in result.stderr


def test_mlflow_proxies_artifacts_and_keeps_secrets_off_its_command_line(compose):
    found = services(compose(SECRETS))
    options = server_options(found)
    assert options["serve_artifacts"] and options["artifacts_destination"] == "s3://mlflow"
    assert options["allowed_hosts"] == "localhost:5000,127.0.0.1:5000"
    assert not any(
        secret in str(each.get("command")) for secret in SECRETS.values() for each in found.values()
    )
    variables = found["mlflow"]["environment"]
    assert variables["PGPASSWORD"] == found["postgres"]["environment"]["POSTGRES_PASSWORD"]
    assert found["s3"]["environment"].items() <= variables.items()


def test_images_are_pinned_or_built_from_a_stage_that_exists(compose):
    for each in services(compose(SECRETS)).values():
        if build := each.get("build"):
            assert build["context"] == str(ROOT)
            assert f" AS {build['target']}\n" in (ROOT / build["dockerfile"]).read_text()
        else:
            assert each["image"].partition(":")[2][:1].isdigit()
