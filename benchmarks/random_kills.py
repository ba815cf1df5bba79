"""Kills drivers, workers and nodes at seeded random moments of whole runs, and checks that nothing is lost.

python -m infra.stack -- python benchmarks/random_kills.py --runs 20 --seed 0
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlflow
import psutil

from cmi.data.scenes import write_scenes
from cmi.files import file_sizes, writable
from cmi.model_folder import WEIGHTS
from infra.stack import WORKERS, Stack
from pipelines.locations import locate

DATA = "s3://cmi/kills/data"
SETTINGS = (
    *("model.backbone=test_resnet", "model.channels=8", "model.aspp_growth=8", "data.size=32"),
    *("train.batch_size=5", "train.epochs=2", "train.log_every=2", "train.checkpoint_minutes=0"),
)
KILLS_A_RUN = 2
# A word in the command line of each kind of process. Ray names a worker after the task that it runs.
VICTIMS = {"driver": ("pipelines.cli",), "worker": ("ray::RayTrainWorker", "ray::_call"), "node": ()}


def kill(stack: Stack, victim: str, node: str) -> bool:
    """False if there is no such process just now."""
    if victim == "node":
        stack.stop(node)
        stack.start(node)  # As an autoscaler would.
        return True
    for process in stack.processes("head" if victim == "driver" else node):
        with suppress(psutil.Error):
            if any(word in " ".join(process.cmdline()) for word in VICTIMS[victim]):
                process.kill()
                return True
    return False


def run(stack: Stack, name: str, plan: list[tuple[float, str, str]]) -> tuple[dict[str, Any], list[str]]:
    """What a run leaves, and the kills that it met."""
    command = ["cmi", "submit", "--json", "--", "run", "--data", DATA, "--store", f"s3://cmi/kills/{name}"]
    command += ["--name", name, "--workers", "2", "--recipe", "demo", *(f"--set={one}" for one in SETTINGS)]
    landed = []
    with tempfile.TemporaryFile("w+") as log:
        job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)
        started = time.monotonic()
        for moment, victim, node in plan:
            while job.poll() is None:
                if (now := time.monotonic() - started) >= moment and kill(stack, victim, node):
                    landed.append(f"{victim} at {now:.0f} s")
                    break
                time.sleep(0.2)
        answer = json.loads(job.communicate()[0])
        if job.returncode:
            log.seek(0)
            return {"log": log.read()}, landed
    return outcome(name, answer["result"]), landed


def outcome(name: str, result: dict[str, Any]) -> dict[str, Any]:
    client, store = mlflow.MlflowClient(), locate(f"s3://cmi/kills/{name}")
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    points = client.get_metric_history(result["run_id"], "val/s_measure")
    with tempfile.TemporaryDirectory() as folder:
        mlflow.artifacts.download_artifacts(result["model"], dst_path=folder)
        weights = next(Path(folder).rglob(WEIGHTS)).read_bytes()
    return {
        "weights": weights,
        "scores": result["metrics"],
        "runs": [one.info.status for one in runs],
        "steps": sorted(point.step for point in client.get_metric_history(result["run_id"], "loss/total")),
        "validation": sorted((point.step, point.value) for point in points),
        "versions": len(client.search_model_versions(f"name = '{name}'")),
        "shards": [
            (store / path).read_bytes() for path in sorted(file_sizes(store)) if path.endswith(".tar")
        ],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options, stack = parser.parse_args(), Stack.current()
    with writable(locate(DATA)) as folder:
        write_scenes(folder / "train", 270, 0, (48, 64))
        write_scenes(folder / "test/scenes", 12, 1, (48, 64))
    started = time.monotonic()
    expected, _ = run(stack, f"undisturbed-{options.seed}", [])
    length = time.monotonic() - started
    if "log" in expected:
        sys.exit(expected["log"])
    print(f"An undisturbed run takes {length:.0f} s.", flush=True)
    intact = 0
    for number in range(options.runs):
        draw = random.Random(f"{options.seed}-{number}")
        plan = [
            (draw.uniform(0, length), draw.choice(list(VICTIMS)), draw.choice(WORKERS))
            for _ in range(KILLS_A_RUN)
        ]
        found, landed = run(stack, f"run-{options.seed}-{number}", sorted(plan))
        differing = [key for key in expected if found.get(key) != expected[key]]
        intact += not differing
        verdict = found.get("log") or (f"differs in {', '.join(differing)}" if differing else "nothing lost")
        print(f"{number:2}  {', '.join(landed) or 'ended before any kill'}: {verdict}", flush=True)
    print(f"{intact} of {options.runs} runs ended like the undisturbed one.")
    return int(intact < options.runs)


if __name__ == "__main__":
    sys.exit(main())
