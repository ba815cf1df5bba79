"""A trained network in torch: saving, loading and running it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from cmi.config import Config
from cmi.data.preprocess import Inputs
from cmi.depth.networks import CrossSpectral
from cmi.errors import Diverged, UserError
from cmi.files import local_copy, whole_file
from cmi.model_folder import WEIGHTS, read_description, write_description
from cmi.models.cminet import CMINet, as_input
from cmi.remote import AnyPath
from cmi.training.tuning import DTYPES, computing_in, fastest_precision


@torch.inference_mode()
def infer(model: CMINet, inputs: Sequence[Inputs], half: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities at the network's size, and the last stage's embeddings (N × 2 × K).

    In 32 bits unless `half`, so that scores do not depend on the hardware's 16-bit arithmetic.
    """
    device = next(model.parameters()).device
    rgb = torch.from_numpy(np.stack([one.rgb for one in inputs])).to(device)
    second = torch.from_numpy(np.stack([one.second for one in inputs])).to(device)
    dtype = DTYPES[fastest_precision(device) if half else "fp32"]
    with computing_in(dtype, device):
        output = model(as_input(rgb), as_input(second))
    if not (output.logits.isfinite().all() and output.embeddings.isfinite().all()):
        raise Diverged("The model predicts values that are not finite. Train it with a lower train.lr.")
    return output.logits[:, 0].sigmoid().cpu().numpy(), output.embeddings[:, :, -1].float().cpu().numpy()


def save_model(
    folder: AnyPath, weights: Mapping[str, Tensor], config: Config, shards: AnyPath | None = None
) -> None:
    """With `shards`, the model carries their input formats."""
    with whole_file(folder / WEIGHTS) as partial:
        # save_file would make a file that only its owner can read, and models are shared.
        partial.write_bytes(save({name: tensor.contiguous() for name, tensor in weights.items()}))
    write_description(folder, config, shards)


def build_network(config: Config, pretrained: bool = False) -> CMINet | CrossSpectral:
    if config.task == "rgb_nir":
        return CrossSpectral(config)
    return CMINet(config, pretrained=pretrained)


def load_network(folder: AnyPath, device: str = "cpu") -> Any:
    model: Any = build_network(read_description(folder))
    try:
        with local_copy(folder / WEIGHTS) as weights:
            model.load_state_dict(load_file(weights))
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"{folder / WEIGHTS} is damaged or from another model: {error}") from None
    return model.to(device, memory_format=torch.channels_last).eval()
