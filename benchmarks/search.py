"""Sets `cmi tune` against a full grid, then watches start-up and memory over 30 small trials.

python benchmarks/search.py DATA
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

RECIPE = str(Path(__file__).with_name("small.yaml"))
# The grid does not measure seed noise, so the search does not either.
SCALE = ("data.size=64", "tune.repeats=0")
GRID = ("tune.space={loss.mi_weight: [0, 0.01, 0.1, 1], model.latent_dim: [3, 6, 32]}", "tune.rungs=0")


def tune(data: str, *settings: str, workers: int = 1) -> dict[str, Any]:
    """The search's result, with its time and the most memory seen at each count of ended trials."""
    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryFile() as output:
        command = [
            Path(sys.executable).with_name("cmi"),
            "tune",
            "--data",
            data,
            "--recipe",
            RECIPE,
            "--json",
        ]
        command += [
            "--store",
            store,
            "--workers",
            str(workers),
            *(f"--set={one}" for one in (*SCALE, *settings)),
        ]
        started, memory = time.monotonic(), {}
        with subprocess.Popen(command, stdout=output) as process:
            while process.poll() is None:
                for ledger in Path(store).glob("tune/*/ledger.json"):
                    ended = sum(
                        trial["state"] != "running" for trial in json.loads(ledger.read_text())["trials"]
                    )
                    memory[ended] = max(memory.get(ended, 0), gigabytes(process.pid))
                time.sleep(2)
        if process.returncode:
            sys.exit(process.returncode)
        output.seek(0)
        return json.load(output) | {"seconds": time.monotonic() - started, "memory": memory}


def gigabytes(pid: int) -> float:
    """Of a process and all that it started, counting shared pages once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total / 1e9


def describe(name: str, result: dict[str, Any]) -> None:
    trials = result["trials"]
    startups = [trial["startup_seconds"] for trial in trials]
    print(
        f"{name}: S {result['score']:.4f} with {result['best']}, {len(trials)} trials, "
        f"{sum(trial['steps'] for trial in trials)} steps, {result['seconds']:.0f} s; "
        f"start-up median {statistics.median(startups):.1f} s, longest {max(startups):.1f} s",
        flush=True,
    )


def main(data: str) -> None:
    describe("grid", tune(data, *GRID, "tune.trials=12"))
    describe("search", tune(data, "tune.trials=8"))
    small = ("train.max_steps=3", "data.validation_fraction=0.02")
    for workers, trials in ((1, 30), (2, 6)):
        result = tune(data, *small, f"tune.trials={trials}", workers=workers)
        describe(f"{workers} worker(s) a trial", result)
        thirds = [
            [gb for ended, gb in result["memory"].items() if 3 * ended // trials == third]
            for third in range(3)
        ]
        print(
            "  most memory in each third of the trials (GB):",
            [round(max(part, default=0), 2) for part in thirds],
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
