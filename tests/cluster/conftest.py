"""These tests run inside the stack: python -m infra.stack -- pytest tests/cluster"""

import uuid
from types import SimpleNamespace

import mlflow
import pytest

from cmi.data.scenes import write_scenes
from cmi.files import writable
from infra.stack import HOME, WORKERS, Stack
from pipelines.jobs.client import Jobs
from pipelines.locations import locate
from tests.cluster.support import DATA, Submitted, training_options


@pytest.fixture(scope="session")
def stack():
    return Stack.current()


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """An empty folder on S3, and an empty cache."""
    monkeypatch.setenv("CMI_CACHE", str(tmp_path / "cache"))
    return locate(f"s3://cmi/{uuid.uuid4().hex}/my störe+100%")


@pytest.fixture(scope="session")
def data():
    """More files than one listing holds, and enough for sharding to use Ray."""
    with writable(locate(DATA)) as folder:
        write_scenes(folder / "train", 330, 0, (48, 64))
        write_scenes(folder / "test/first", 12, 1, (48, 64))
    return locate(DATA)


@pytest.fixture(scope="session")
def client():
    return mlflow.MlflowClient()


@pytest.fixture
def submit(stack, data, tmp_path):
    """Submits jobs, and leaves a whole and idle cluster whatever the test did to it."""
    submitted = []

    def submit(*arguments, **variables):
        submitted.append(Submitted(tmp_path / f"log-{len(submitted)}", *arguments, **variables))
        return submitted[-1]

    yield submit
    stack.start_all()
    for job in submitted:
        job.process.kill()
    jobs = Jobs(None)
    for job in jobs.all():
        if job["exit_code"] is None:
            jobs.stop(job["job"])


@pytest.fixture(scope="session")
def undisturbed(stack, data, tmp_path_factory):
    """A whole run as a job, with the nodes that had a worker of its training."""
    options = training_options("undisturbed")
    job = Submitted(tmp_path_factory.mktemp("undisturbed") / "log", "run", *options, "--promote")
    job.wait_for_line("From step 0")
    nodes = [name for name in ("head", "worker-1", "worker-2") if job.workers(stack, name)]
    answer = job.answer()
    assert answer["exit_code"] == 0, job.log
    caches = {
        node: {path.read_bytes() for path in stack.path(node, HOME / ".cache/cmi/shards").glob("*.tar")}
        for node in WORKERS
    }
    return SimpleNamespace(job=job, answer=answer, result=answer["result"], nodes=nodes, caches=caches)
