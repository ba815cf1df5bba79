"""Writes a model as ONNX, and keeps the file only if it agrees with torch."""

import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cmi.data.demo import sample_files
from cmi.errors import UserError
from cmi.files import whole_file
from cmi.inference import load_network
from cmi.model_folder import DESCRIPTION, saliency_description
from cmi.models.cminet import CMINet
from cmi.prediction import Predictor
from cmi.remote import AnyPath

# A quarter of a grey level.
TOLERANCE = 1e-3
CHECKED_BATCH_SIZES = (1, 3)


class _Saliency(nn.Module):
    def __init__(self, network: CMINet) -> None:
        super().__init__()
        self.network = network

    def forward(self, rgb: Tensor, second: Tensor | None = None) -> Tensor:
        return self.network(rgb, rgb[:, :1] if second is None else second).logits[:, :1].sigmoid()


def export_onnx(folder: Path, out: AnyPath) -> float:
    """Returns the largest difference from torch's probabilities."""
    config = saliency_description(folder)
    channels = {role: 1 if role == "depth" else 3 for role in config.inputs}
    # With an example of one image, the exporter would fix the batch size at one.
    example = tuple(torch.zeros(2, count, config.data.size, config.data.size) for count in channels.values())
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Saliency(load_network(folder)).eval(),
            example,
            input_names=list(channels),
            output_names=["saliency"],
            dynamic_shapes=[{0: "batch"} for _ in channels],
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths in them.
    program.model.metadata_props[DESCRIPTION] = (folder / DESCRIPTION).read_text()

    with whole_file(out) as partial:
        program.save(partial, external_data=False)
        exported, original = Predictor.load(partial), Predictor.load(folder)
        inputs = [
            original.prepare(*sample_files(config, seed).values()) for seed in range(max(CHECKED_BATCH_SIZES))
        ]
        difference = max(
            float(
                np.abs(exported.probabilities(inputs[:count]) - original.probabilities(inputs[:count])).max()
            )
            for count in CHECKED_BATCH_SIZES
        )
        if not difference <= TOLERANCE:
            raise UserError(f"The ONNX model differs from torch by {difference:.2g}, so it was not written.")
    return difference
