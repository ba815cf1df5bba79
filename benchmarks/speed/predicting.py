"""A directory to PNG files with the paper's network, against a batched loop in plain PyTorch.

The baseline has our weights, precision, batch size and cores, and reads and writes in threads.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.speed.bench import Bench, Row, files, in_a_new_process, require_agreement, seconds
from benchmarks.speed.plain import awake, make_plain
from cmi.batch_prediction import BATCH_SIZE, GPU_BATCH_SIZE, Item, write_maps
from cmi.data.preprocess import DEPTH_MAX, normalise_depth
from cmi.inference import load_network, save_model
from cmi.machine import usable_cores
from cmi.models.cminet import CMINet
from cmi.prediction import Predictor
from cmi.recipes import load_config
from cmi.training.tuning import DTYPES, computing_in, fastest_precision, prepare_process

IMAGE_COUNTS = {"cpu": 16, "cuda": 96}
BATCH_SIZES = {"cpu": BATCH_SIZE, "cuda": GPU_BATCH_SIZE}


def predict(bench: Bench) -> Row:
    return _measure_rates(bench, half=False) | {"note": "by default"}


def predict_half(bench: Bench) -> Row:
    return _measure_rates(bench, half=True) | {"note": "with --half"}


def _measure_rates(bench: Bench, half: bool) -> Row:
    config, model, count = load_config("paper"), bench.folder / "model", IMAGE_COUNTS[bench.device]
    torch.manual_seed(0)
    save_model(model, awake(CMINet(config)).state_dict(), config)
    sides: dict[str, Callable[..., float]] = {"ours": _time_ours, "baseline": _time_baseline}
    row = {
        side: count / in_a_new_process(time_side, model, bench.data, bench.folder / side, bench.device, half)
        for side, time_side in sides.items()
    }
    for number in range(count):
        ours, theirs = (np.asarray(Image.open(bench.folder / side / f"{number}.png"), float) for side in row)
        require_agreement("the maps", np.abs(ours - theirs).mean(), 4)
    return row


def _time_ours(model: Path, data: Path, out: Path, device: str, half: bool) -> float:
    prepare_process(torch.device(device), usable_cores())
    predictor, batch_size = Predictor.load(model, device, half), BATCH_SIZES[device]
    items = [Item(str(number), *files(data, number)[:2]) for number in range(IMAGE_COUNTS[device])]
    write_maps(predictor, items[:batch_size], out, [], usable_cores(), batch_size)
    return seconds(lambda: write_maps(predictor, items, out, [], usable_cores(), batch_size))


@torch.inference_mode()
def _time_baseline(model: Path, data: Path, out: Path, device: str, half: bool) -> float:
    torch.backends.cudnn.benchmark = True
    network, batch_size = make_plain(load_network(model, device)), BATCH_SIZES[device]
    dtype = DTYPES[fastest_precision(torch.device(device)) if half else "fp32"]
    out.mkdir(exist_ok=True)

    def read_sample(number: int) -> tuple[Tensor, Tensor, tuple[int, int]]:
        image, depth = map(Image.open, files(data, number)[:2])
        rgb = torch.tensor(np.asarray(image.resize((352, 352), Image.Resampling.BOX))).permute(2, 0, 1) / 255
        return (
            rgb,
            torch.tensor(normalise_depth(np.asarray(depth), 352) / DEPTH_MAX).float()[None],
            image.size,
        )

    def write_map(number: int, saliency: np.ndarray, size: tuple[int, int]) -> None:
        Image.fromarray(saliency).resize(size, Image.Resampling.BILINEAR).save(
            out / f"{number}.png", compress_level=1
        )

    def predict_images(count: int) -> None:
        with ThreadPoolExecutor(usable_cores()) as pool:
            samples = pool.map(read_sample, range(count))
            for start in range(0, count, batch_size):
                rgb, depth, sizes = zip(*(next(samples) for _ in range(batch_size)), strict=True)
                with computing_in(dtype, torch.device(device)):
                    logits = network(torch.stack(rgb).to(device), torch.stack(depth).to(device)).logits
                maps = (255 * logits[:, 0].sigmoid()).round().byte().cpu().numpy()
                pool.map(write_map, range(start, count), maps, sizes)

    predict_images(batch_size)
    return seconds(lambda: predict_images(IMAGE_COUNTS[device]))
