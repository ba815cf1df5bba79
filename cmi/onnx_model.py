"""Runs an exported model in ONNX Runtime."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from cmi.config import Config
from cmi.data.input_format import InputFormat
from cmi.data.preprocess import DEPTH_MAX, Inputs
from cmi.errors import UserError
from cmi.model_folder import DESCRIPTION, parse_description, parse_training_format


def load_onnx(path: Path) -> tuple[Config, Callable[[Sequence[Inputs]], np.ndarray], InputFormat]:
    """The config, a function from inputs to probabilities, and the training set's format."""
    # ONNX Runtime reports to its maker unless this is set before it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidProtobuf

    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except (InvalidProtobuf, InvalidArgument, Fail):
        raise UserError(f"{path} is not an ONNX model. Make one with cmi export.") from None
    description = session.get_modelmeta().custom_metadata_map.get(DESCRIPTION, "")
    config = parse_description(description, path)

    def probabilities(inputs: Sequence[Inputs]) -> np.ndarray:
        given = [
            _scaled(np.stack(part)) for part in zip(*((one.rgb, one.second) for one in inputs), strict=True)
        ]
        return session.run(None, dict(zip(config.inputs, given, strict=False)))[0][:, 0]

    return config, probabilities, parse_training_format(description, path)


def _scaled(images: np.ndarray) -> np.ndarray:
    if images.ndim == 4:
        return images.transpose(0, 3, 1, 2) / np.float32(255)
    return images[:, None] / np.float32(DEPTH_MAX)
