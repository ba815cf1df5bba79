"""When a crashed training is started again. tests/cluster does the same with real crashes."""

import pytest

from cmi.errors import Paused, UserError, WorkerError
from cmi.training.events import Saved
from pipelines import ray_train
from pipelines.failures import Crashed, classify_exception, select_cause
from pipelines.hardware import Node, Request
from pipelines.launch import launch
from pipelines.store import Store
from tests.support import tiny_config


class Nodes:
    def __init__(self, *nodes):
        self.nodes = list(nodes)

    def await_nodes(self, placement):
        pass

    def roll_call(self):
        pass


@pytest.fixture
def attempts(shards, monkeypatch):
    """Launches a training whose attempts go as a script says, and returns their jobs."""

    def run(script, cluster=None, request=None):
        jobs, cluster = [], cluster or Nodes(Node(2, 0))

        def attempt(job, report, warn):
            jobs.append(job)
            action = script[len(jobs) - 1]
            if action == "save":
                report(Saved(len(jobs)))
            if action == "lose":
                cluster.nodes.pop()
            if action != "end":
                raise {
                    "pause": Paused(),
                    "refuse": UserError("refused"),
                    "bug": WorkerError("Traceback"),
                }.get(action, Crashed("a lost node"))

        monkeypatch.setattr(ray_train.Job, "run_on_ray", attempt)
        launch(
            tiny_config("train.batch_size=64"),
            shards,
            Store(str(shards)),
            cluster,
            request or Request(),
            shards,
            lambda event: None,
        )
        return jobs

    return run


def test_a_crash_is_tried_three_times_and_a_bug_or_a_refusal_once(attempts):
    with pytest.raises(UserError, match=r"crashed 3 times.*a lost node"):
        attempts(["crash"] * 3)
    with pytest.raises(UserError, match="refused"):
        attempts(["refuse"])
    with pytest.raises(WorkerError):
        attempts(["bug"])


def test_crashes_with_progress_between_them_and_spot_notices_never_use_up_the_attempts(attempts):
    script = [*["crash", "save"] * 4, *["pause"] * 4, "end"]
    assert len(attempts(script)) == len(script)


@pytest.mark.parametrize(("asked", "workers"), [(None, [4, 2]), (4, [4, 4])])
def test_after_a_lost_node_the_rest_go_on_unless_workers_were_asked_for(asked, workers, attempts):
    jobs = attempts(["lose", "end"], Nodes(Node(8, 2), Node(8, 2)), Request(asked))
    assert [job.placement.workers for job in jobs] == workers


def test_threads_outlast_a_change_of_nodes(attempts):
    jobs = attempts(["lose", "end"], Nodes(Node(4, 0), Node(4, 0)), Request(2))
    assert [(job.placement.cpus, job.threads) for job in jobs] == [(4, 4), (2, 4)]


def test_a_workers_own_error_is_preferred_to_its_echo():
    cause = UserError("a damaged shard")
    assert select_cause([RuntimeError("connection reset"), cause]) is cause
    assert isinstance(select_cause([RuntimeError("connection reset")]), Crashed)


@pytest.mark.parametrize(
    ("error", "expected_type", "expected_text"),
    [
        (RuntimeError("size mismatch"), WorkerError, "test_retries.py"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer"), Crashed, "peer"),
        (ConnectionError("s3://bucket cannot be reached"), Crashed, "s3://bucket"),
        (MemoryError(), UserError, "train.accumulation"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), UserError, "train.accumulation"),
    ],
)
def test_only_a_transient_exception_counts_as_a_crash(error, expected_type, expected_text):
    with pytest.raises(type(error)) as raised:
        raise error
    classified = select_cause([Crashed("Connection reset"), classify_exception(raised.value)])
    assert type(classified) is expected_type
    assert expected_text in str(classified)


def test_a_worker_that_ray_kills_for_memory_is_not_retried():
    cause = select_cause([RuntimeError("Task was killed due to the node running low on memory.")])
    assert (type(cause), "train.accumulation" in str(cause)) == (UserError, True)
