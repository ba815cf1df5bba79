"""Time and peak memory of `cmi check` and `cmi shard`, up to ten times COME15K's number of samples.

python benchmarks/many_samples.py
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from cmi.data.scenes import write_scenes

COUNTS = (15_600, 156_000)
PART = 600
SHAPE = (48, 64)


def write_part(root: Path, number: int) -> None:
    """Half are test images, as in COME15K, so the search for duplicates is at its largest."""
    write_scenes(root / ("test/scenes" if number % 2 else "train"), PART, number, SHAPE)


def measure(*arguments: object) -> str:
    started, own, others = time.monotonic(), 0, 0
    command = [str(part) for part in (Path(sys.executable).with_name("cmi"), *arguments)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                own = max(own, process.memory_info().rss)
                others = max(others, sum(one.memory_info().rss for one in process.children(recursive=True)))
            time.sleep(0.2)
    if process.returncode:
        sys.exit(f"{command} failed.")
    seconds = time.monotonic() - started
    return f"{seconds:5.0f} s, cmi {own / 1e6:4.0f} MB, Ray's processes {others / 1e6:4.0f} MB"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor() as pool:
        data, written = Path(folder, "data"), 0
        for count in COUNTS:
            list(pool.map(partial(write_part, data), range(written // PART, count // PART)))
            written, store = count, Path(folder, f"store-{count}")
            print(f"{count:7} check {measure('check', data, '--recipe', 'demo')}", flush=True)
            print(
                f"{count:7} shard {measure('shard', data, '--recipe', 'demo', '--store', store)}", flush=True
            )


if __name__ == "__main__":
    main()
