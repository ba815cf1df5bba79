"""Measures each stage beside its baseline, prints a table and writes build/bench.json."""

import argparse
import importlib
import json
import platform
import re
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.speed.bench import Bench
from cmi.machine import usable_cores
from cmi.tables import Table

# Each row's module and target.
ROWS = {
    "train_paper": ("training", 2),
    "train_best": ("training", 2),
    "loader": ("loading", 10),
    "score": ("scoring", 25),
    "shard": ("sharding", 2),
    "predict": ("predicting", 2),
    "predict_half": ("predicting", 2),
    "ddp": ("scaling", 1.7),
    "train_whole": ("command", 0.9),
}
# These need no Ray, and use a GPU if there is one.
MODEL_ROWS = [name for name, (module, _) in ROWS.items() if module in ("training", "predicting")]


def hardware(device: str) -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    bf16 = "with" if torch.cpu._is_avx512_bf16_supported() else "without"
    parts = [f"{usable_cores()} cores of {found[1] if found else platform.machine()}, {bf16} AVX-512 BF16"]
    parts.append(torch.cuda.get_device_name() if device == "cuda" else "no GPU")
    return "; ".join([*parts, f"torch {torch.__version__}"])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}. Default: all.")
    parser.add_argument("--out", type=Path, default=Path("build/bench.json"))
    parser.add_argument("--model", action="store_true", help=f"The same as {' '.join(MODEL_ROWS)}.")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), device)
        for name in options.rows + MODEL_ROWS * options.model or ROWS:
            module, target = ROWS[name]
            row = getattr(importlib.import_module(f"benchmarks.speed.{module}"), name)(bench)
            results[name] = {"ratio": row["ours"] / row["baseline"], "target": target, **row}
            results[name]["hardware"] = hardware(device)
            print(name, json.dumps(results[name]), file=sys.stderr, flush=True)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(results, indent=1))
    lines = [
        [
            name,
            f"{r['ours']:.4g}",
            f"{r['baseline']:.4g}",
            f"{r['ratio']:.2f}",
            str(r["target"] or ""),
            r.get("note", ""),
        ]
        for name, r in results.items()
    ]
    print(f"Images a second on {hardware(device)}\n")
    print(Table(["row", "ours", "baseline", "ratio", "target", ""], lines).markdown())


if __name__ == "__main__":
    main()
