"""Each task with `quick`, through the command line: python -m benchmarks.tasks DATA FOLDER [PART]...

DATA has full masks and a test set. FOLDER takes the derived data and the store. The parts are `weak`,
`stereo` and `unlabelled:SEED`; the default is all, with three seeds.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from cmi.data.discover import discover
from cmi.data.layout import Sample
from cmi.data.stereo_scenes import write_stereo_scenes
from cmi.labels.output import Output

LABELLED = 200


def cmi(label: str, *arguments: object) -> dict[str, Any]:
    started = time.perf_counter()
    command = [sys.executable, "-m", "pipelines.cli", *map(str, arguments), "--json"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    scores = {
        name: f"S {own['s_measure']:.4f}, MAE {own['mae']:.4f}"
        for name, own in result.get("metrics", {}).items()
    }
    print(
        f"{label}: {time.perf_counter() - started:.0f} s",
        scores or result,
        result.get("labels", ""),
        flush=True,
    )
    return result


def run(label: str, data: Path, store: Path, *settings: str) -> dict[str, Any]:
    options = (word for setting in settings for word in ("--set", setting))
    return cmi(label, "run", "--data", data, "--store", store, "--recipe", "quick", *options)


def weak(data: Path, folder: Path) -> None:
    run("full", data, folder / "store")
    for kind in ("scribble", "polygon"):
        cmi(f"weaken {kind}", "labels", "weaken", data, "--kind", kind, "--out", folder / kind)
        run(kind, folder / kind, folder / "store", f"task={kind}")


def stereo(data: Path, folder: Path) -> None:
    for seed, (name, count) in enumerate({"train": 480, "test": 200}.items(), 10):
        write_stereo_scenes(folder / "stereo" / name, count, seed)
    run("stereo", folder / "stereo", folder / "store", "task=stereo")
    run("RGB only", folder / "stereo", folder / "store", "model.streams=rgb")
    run("made depth", folder / "stereo", folder / "store")


def unlabelled(data: Path, folder: Path, seed: str) -> None:
    """The teacher is the control: it has the labelled images alone, for as many steps as its student."""
    layout, out, store = discover(data), Output(folder / f"few-{seed}"), folder / f"store-{seed}"
    for found in layout.sets:
        for order, index in enumerate(np.random.default_rng(0).permutation(len(found.samples))):
            sample, place = found.samples[index], f"{found.split}/{found.name}"
            if found.split == "train" and order >= LABELLED:
                sample, place = Sample(sample.name, sample.rgb, sample.depth, None), "unlabelled"
            out.copy_sample(layout.roots, sample, place, sample.name)
    data = Path(str(out.folder))
    run(f"labelled only, seed {seed}", data, store, f"seed={seed}", "data.roles={unlabelled: ignore}")
    run(f"with unlabelled, seed {seed}", data, store, f"seed={seed}")
    for record in store.glob("train/*/record.json"):
        if "trial" in json.loads(record.read_text())["inputs"]:
            cmi(
                f"its teacher, seed {seed}",
                "evaluate",
                record.parent / "result/model",
                "--data",
                data,
                "--store",
                store,
            )


if __name__ == "__main__":
    for part in sys.argv[3:] or ["weak", "stereo", "unlabelled:0", "unlabelled:1", "unlabelled:2"]:
        name, *rest = part.split(":")
        {"weak": weak, "stereo": stereo, "unlabelled": unlabelled}[name](*map(Path, sys.argv[1:3]), *rest)
