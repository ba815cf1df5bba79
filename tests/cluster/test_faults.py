"""One training meets one fault after another, and must end as if it had met none."""

import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from infra.stack import NODES
from infra.stack.layout import LAPTOP
from tests.cluster.support import STEPS, processes, store_of, stored, training_options
from tests.support import cmi_json, saved_step


def runs(client, name):
    return client.search_runs([client.get_experiment_by_name(name).experiment_id])


def logged_steps(client, name):
    [run] = runs(client, name)
    return sorted(point.step for point in client.get_metric_history(run.info.run_id, "loss/total"))


def require_like_undisturbed(client, name):
    assert stored(name, "weights.safetensors") == stored("undisturbed", "weights.safetensors")
    assert [run.info.status for run in runs(client, name)] == ["FINISHED"]
    assert logged_steps(client, name) == [
        step for step, _ in json.loads(stored(name, "summary.json"))["history"]
    ]
    assert logged_steps(client, name) == logged_steps(client, "undisturbed")


@contextmanager
def held(job, stack):
    """Keeps the training from ending while a slow fault is arranged."""
    [worker] = job.workers(stack, "worker-1")
    worker.suspend()
    yield
    worker.resume()


class Metadata(BaseHTTPRequestHandler):
    """An instance's metadata service, which has a notice from the second time that it is asked."""

    def do_PUT(self):
        self.answer(200)

    def do_GET(self):
        self.server.asked += 1
        has_token = self.headers["X-aws-ec2-metadata-token"] == "text"
        due = self.path == "/latest/meta-data/spot/instance-action" and self.server.asked > 1
        self.answer(401 if not has_token else 200 if due else 404)

    def answer(self, status):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"text")


def give_spot_notice(stack, node):
    with ThreadingHTTPServer((LAPTOP, 0), Metadata) as server:
        server.asked = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"AWS_EC2_METADATA_SERVICE_ENDPOINT=http://{LAPTOP}:{server.server_port}"
        watch = [*stack.enter(node), "env", endpoint, sys.executable, "-m", "pipelines.spot"]
        subprocess.run(watch, check=True, timeout=100)
        server.shutdown()
    assert server.asked == 2


def test_a_spot_notice_and_a_stop_lose_no_step(undisturbed, submit, stack, client):
    name = "warned"
    # No checkpoint falls due, so any that appears was asked for.
    job = submit("train", *training_options(name, "train.checkpoint_minutes=60"))
    job.wait_for_line("From step 0")
    job.wait_for(lambda: logged_steps(client, name))
    with held(job, stack):
        give_spot_notice(stack, "worker-2")
    job.wait_for_line("Waiting for the cluster to start nodes")
    first = saved_step(store_of(name))
    assert max(logged_steps(client, name)) <= first < STEPS
    stack.stop("worker-2")
    stack.start("worker-2")
    job.wait_for_line(f"From step {first}:")

    with held(job, stack):
        stopping = threading.Thread(target=cmi_json, args=["jobs", "stop", job.name])
        stopping.start()
        job.wait_for_line("Stopping after a checkpoint")
    stopping.join()
    assert job.answer()["status"] == "stopped"
    second = saved_step(store_of(name))
    assert first < second < STEPS
    assert max(logged_steps(client, name)) <= second
    assert [run.info.status for run in runs(client, name)] == ["KILLED"]
    deadline = time.monotonic() + 20
    while left := [
        one
        for node in NODES
        for word in ("ray::Train", "ray::RayTrain", "pipelines")
        for one in processes(stack, node, word)
    ]:
        assert time.monotonic() < deadline, left

    job = submit("train", *training_options(name))
    assert job.answer()["exit_code"] == 0
    assert f"From step {second}:" in job.log
    require_like_undisturbed(client, name)


def test_a_killed_worker_node_and_driver_and_a_minute_without_mlflow(undisturbed, submit, stack, client):
    name = "killed"
    job = submit("train", *training_options(name, "train.checkpoint_minutes=0"))

    def await_progress(starts):
        job.wait_for_line("From step", starts)
        step = saved_step(store_of(name))
        job.wait_for(lambda: saved_step(store_of(name)) > step)

    await_progress(1)
    job.workers(stack, "worker-2")[0].kill()
    await_progress(2)
    stack.stop("worker-1")
    job.wait_for_line("Waiting for the cluster to start nodes")
    stack.start("worker-1")
    await_progress(3)
    processes(stack, "head", "pipelines.cli")[0].kill()
    await_progress(4)

    stack.stop("mlflow")
    back_at = time.monotonic() + 60
    assert saved_step(store_of(name)) < STEPS
    job.wait_for(lambda: saved_step(store_of(name)) == STEPS and time.monotonic() > back_at)
    stack.start("mlflow")
    assert job.answer()["exit_code"] == 0, job.log
    assert job.log.count("From step 0:") == 1
    require_like_undisturbed(client, name)
