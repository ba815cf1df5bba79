"""The training step's rate on a GPU in each mode of execution: python -m benchmarks.gpu_step"""

import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.speed.bench import Bench
from benchmarks.speed.training import UNET, UNET_LIKE_BEST, measure_in_process, measure_ours, measure_plain
from cmi.tables import Table

NETWORKS = {"paper": ("paper", ()), "best": ("best", ()), "U-Net": (UNET, UNET_LIKE_BEST)}
# train.compile and train.cuda_graph. The last row starts from the kernels that the one before it stored.
MODES = {
    "Eager": (False, False),
    "CUDA graph": (False, True),
    "Compiled, in a CUDA graph": (True, True),
    "The same again": (True, True),
}


def measure_mode(bench: Bench, network: str, mode: str) -> str:
    recipe, settings = NETWORKS[network]
    if mode not in MODES:
        return f"{measure_in_process(bench, measure_plain, recipe, settings)['rate']:.0f}"
    compiles, captures = MODES[mode]
    settings = *settings, f"train.compile={compiles}", f"train.cuda_graph={captures}"
    result = measure_in_process(bench, measure_ours, recipe, settings)
    if (result["compile"], result["cuda_graph"]) != MODES[mode]:
        sys.exit(f"{network} fell back from the mode '{mode}'.")
    return f"{result['rate']:.0f} (starts in {result['startup_seconds']:.0f} s)"


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        bench = Bench(Path(directory), "cuda")
        rows = [
            [mode, *(measure_mode(bench, network, mode) for network in NETWORKS)]
            for mode in ("Plain PyTorch", *MODES)
        ]
    print(f"Images a second on {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(Table(["", *NETWORKS], rows).markdown())


if __name__ == "__main__":
    main()
