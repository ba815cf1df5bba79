"""Chooses the fastest sound way to train on the hardware at hand."""

import math
import shutil
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cmi.config import Config
from cmi.config.training import TrainConfig
from cmi.errors import UserError
from cmi.machine import keep_freed_memory

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Batch norm's statistics are fine from this many images on a worker, and too noisy below the second.
ROOMY_BATCH = 8
SMALLEST_BATCH = 4
# Pixels that one GPU must train on before a few minutes of compiling repay themselves. An estimate.
COMPILE_PIXELS = 100_000 * 352**2


@dataclass(frozen=True)
class Tuning:
    precision: str
    compile: bool
    cuda_graph: bool
    batch_norm: str


def prepare_process(device: torch.device, threads: int) -> None:
    """Settings of the whole process, for one that is there to run a network."""
    torch.set_num_threads(threads)
    keep_freed_memory()
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.backends.cudnn.benchmark = True


def choose_tuning(config: Config, device: torch.device, workers: int, steps: int) -> Tuning:
    train = config.train
    pixels = steps * train.batch_size * math.prod(config.shape) / workers
    is_pretrained = config.model.pretrained and config.task != "rgb_nir"
    repays = pixels >= COMPILE_PIXELS and _gains_from_compiling(device)
    batch_norm = choose_batch_norm(train, device.type, workers, is_pretrained)
    if batch_norm == "local" and train.images_per_pass < 2 * workers and config.data.size <= 32:
        raise UserError(
            "At data.size=32, one image on a worker leaves batch norm a single value. "
            "Raise train.batch_size or data.size, or set train.batch_norm=frozen."
        )
    return Tuning(
        precision=fastest_precision(device) if train.precision == "auto" else train.precision,
        compile=repays if train.compile == "auto" else train.compile,
        cuda_graph=choose_cuda_graph(train, device.type, workers),
        batch_norm=batch_norm,
    )


def choose_cuda_graph(train: TrainConfig, device_type: str, workers: int) -> bool:
    """A capture that fails on one of several workers can leave the others waiting in a collective."""
    if train.cuda_graph is True and device_type != "cuda":
        raise UserError("train.cuda_graph=true needs a GPU. Use auto or false.")
    return device_type == "cuda" and workers == 1 if train.cuda_graph == "auto" else train.cuda_graph


def choose_batch_norm(train: TrainConfig, device_type: str, workers: int, is_pretrained: bool) -> str:
    """Statistics that were not pretrained are never frozen, since they would never be learnt."""
    if train.batch_norm == "sync" and device_type != "cuda":
        raise UserError("train.batch_norm=sync needs GPUs. Use auto, local or frozen.")
    if train.batch_norm != "auto":
        return train.batch_norm
    per_worker = train.images_per_pass // workers
    can_sync = device_type == "cuda" and workers > 1 and train.images_per_pass >= SMALLEST_BATCH
    if can_sync and per_worker < ROOMY_BATCH:
        return "sync"
    return "local" if per_worker >= SMALLEST_BATCH or not is_pretrained else "frozen"


def choose_attention(model: nn.Module, tuning: Tuning, device: torch.device) -> None:
    """In 16 bits on a CPU, timm's transformers run plain attention at twice the fused kernel's speed."""
    if device.type == "cpu" and tuning.precision == "bf16":
        for module in model.modules():
            if hasattr(module, "fused_attn"):
                module.__dict__["fused_attn"] = False


def set_training_mode(model: nn.Module, tuning: Tuning) -> None:
    model.train()
    if tuning.batch_norm == "frozen":
        for module in model.modules():
            if isinstance(module, _BatchNorm):
                module.eval()


def computing_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    # Without these instructions bf16 is emulated, and several times slower than fp32.
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def _gains_from_compiling(device: torch.device) -> bool:
    """A CPU's step is convolutions that compiling leaves as they are. Triton needs Turing and a compiler."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (7, 5)
        and bool(shutil.which("g++"))
    )
