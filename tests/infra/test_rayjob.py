"""infra/rayjob.yaml against Kubernetes' schema and Ray's, and against KubeRay's CRD where one is given."""

import os
import shlex
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import typer.main
import yaml
from ray.runtime_env import RuntimeEnv

from pipelines.cli import app
from tests.infra.files import changed, load, locked

FILE = "infra/rayjob.yaml"
JOB = load(FILE)
CLUSTER = JOB["spec"]["rayClusterSpec"]


def pods(job):
    cluster = job["spec"]["rayClusterSpec"]
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def check_pods(job):
    return [
        kubernetes_validate.validate(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "cmi"}, **pod}, "1.33", strict=True
        )
        for pod in pods(job)
    ]


def test_kubernetes_accepts_the_pods():
    assert check_pods(JOB) == ["1.33", "1.33"]


@pytest.mark.parametrize(("old", "new"), [("tolerations:", "tolerates:"), ("Seconds: 120", "Seconds: 2m")])
def test_kubernetes_refuses_a_broken_pod(old, new):
    with pytest.raises(kubernetes_validate.ValidationError):
        check_pods(yaml.safe_load(changed(FILE, old, new)))


def closed(schema):
    """The schema, made to refuse the unknown fields that an API server would drop or refuse."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(inner) for name, inner in schema["properties"].items()}
        schema.setdefault("additionalProperties", schema.get("x-kubernetes-preserve-unknown-fields", False))
    if "items" in schema:
        schema["items"] = closed(schema["items"])
    return schema


def test_the_crd_accepts_the_job_and_refuses_a_broken_one():
    if "CMI_RAYJOB_CRD" not in os.environ:
        pytest.skip("CMI_RAYJOB_CRD is not set")
    crd = yaml.safe_load(Path(os.environ["CMI_RAYJOB_CRD"]).read_text())
    (version,) = (each for each in crd["spec"]["versions"] if f"ray.io/{each['name']}" == JOB["apiVersion"])
    validator = jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))
    validator.validate(JOB)
    with pytest.raises(jsonschema.ValidationError, match="shutdownAfterJob'"):
        validator.validate(yaml.safe_load(changed(FILE, "shutdownAfterJobFinishes", "shutdownAfterJob")))


def test_cmi_understands_the_entrypoint():
    program, name, *arguments = shlex.split(JOB["spec"]["entrypoint"])
    assert (program, name) == ("cmi", "run")
    command = typer.main.get_command(app).commands[name]
    options, rest, _ = command.make_parser(command.context_class(command)).parse_args(arguments)
    assert not rest
    assert [value[:5] for value in options.values()] == ["s3://", "s3://"]


def test_a_stopped_job_has_as_long_as_its_pods_and_holds_no_secret():
    variables = RuntimeEnv(**yaml.safe_load(JOB["spec"]["runtimeEnvYAML"])).env_vars()
    assert variables == {"RAY_JOB_STOP_WAIT_TIME_S": "120"}
    assert {pod["spec"]["terminationGracePeriodSeconds"] for pod in pods(JOB)} == {120}


def test_the_cluster_has_the_locked_ray_a_token_a_fixed_size_and_an_end():
    assert CLUSTER["rayVersion"] == locked("ray")
    assert CLUSTER["authOptions"] == {"mode": "token"}
    assert JOB["spec"]["shutdownAfterJobFinishes"] is True
    for group in CLUSTER["workerGroupSpecs"]:
        assert group["minReplicas"] == group["replicas"] == group["maxReplicas"] > 0
        assert int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]) > 0


def test_every_pod_has_the_same_image_the_secret_and_shared_memory():
    containers = [container for pod in pods(JOB) for container in pod["spec"]["containers"]]
    assert len({container["image"] for container in containers}) == 1
    for pod, container in zip(pods(JOB), containers, strict=True):
        assert container["envFrom"] == [{"secretRef": {"name": "cmi"}}] and "env" not in container
        mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        assert volumes[mounts["/dev/shm"]]["emptyDir"]["medium"] == "Memory"
