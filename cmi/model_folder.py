"""The files of a saved model. Reading its description needs no torch."""

import json
from pathlib import Path
from typing import Any, TypeVar

from cmi.config import Config
from cmi.data.input_format import FORMAT_FILE, InputFormat
from cmi.errors import UserError
from cmi.files import copy_file, file_digest, local_copy, read_json, require_format, write_json
from cmi.remote import AnyPath

Folder = TypeVar("Folder", bound=AnyPath)

# The format fixes the network's code and the meaning of its inputs as well as the files.
FORMAT = 1
WEIGHTS = "weights.safetensors"
DESCRIPTION = "cminet.json"
TRAINING_FINGERPRINTS = "training.fingerprints"


def write_description(folder: AnyPath, config: Config, shards: AnyPath | None = None) -> None:
    """The model carries the input format and the fingerprints of its training set, from `shards`."""
    description = {"format": FORMAT, "config": config.of_the_model()}
    if shards and (shards / FORMAT_FILE).exists():
        description["input_format"] = read_json(shards / FORMAT_FILE)
    if shards:
        from cmi.data.training_images import save_training_fingerprints  # It imports pyarrow.

        save_training_fingerprints(shards, folder)
    write_json(folder / DESCRIPTION, description)


def find_model(folder: Folder) -> Folder:
    """The folder itself, or the model within an MLflow model."""
    inner: Any = folder / "artifacts" / "model"
    return inner if (inner / DESCRIPTION).exists() else folder


def read_description(folder: AnyPath) -> Config:
    return parse_description(_read_description_text(folder), folder)


def read_training_format(model: AnyPath) -> InputFormat:
    """From a model's directory or ONNX file. A model that stores none knows no file format."""
    if is_onnx(model):
        from cmi.onnx_model import load_onnx

        return load_onnx(Path(str(model)))[2]
    return parse_training_format(_read_description_text(model), model)


def parse_training_format(text: str | bytes, model: AnyPath) -> InputFormat:
    parse_description(text, model)
    try:
        return InputFormat.from_dict(json.loads(text).get("input_format", {}))
    except ValueError:
        raise UserError(f"{model} has an invalid input_format in its {DESCRIPTION}.") from None


def _read_description_text(folder: AnyPath) -> bytes:
    path = folder / DESCRIPTION
    return path.read_bytes() if path.exists() else b""


def saliency_description(folder: AnyPath) -> Config:
    config = read_description(folder)
    if config.task == "rgb_nir":
        raise UserError(
            "This model makes disparity, not saliency. Use it with cmi depth --model or cmi evaluate."
        )
    return config


def parse_description(text: str | bytes, model: AnyPath) -> Config:
    try:
        description = json.loads(text)
        require_format(model, description["format"], FORMAT)
        return Config.model_validate(description["config"])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{model} is not a cmi model: its {DESCRIPTION} is missing or damaged.") from None


def model_digest(model: AnyPath) -> str:
    """Names the contents of a model's folder or ONNX file."""
    digests = []
    for path in [model] if is_onnx(model) else [model / DESCRIPTION, model / WEIGHTS]:
        with local_copy(path) as local:
            digests.append(file_digest(local)[:32])
    return "-".join(digests)


def is_onnx(model: AnyPath) -> bool:
    return isinstance(model, Path) and model.is_file()


def copy_model(source: AnyPath, target: AnyPath) -> None:
    read_description(source)  # Says so if it is no model.
    optional = [TRAINING_FINGERPRINTS] if (source / TRAINING_FINGERPRINTS).exists() else []
    for name in (WEIGHTS, *optional, DESCRIPTION):
        copy_file(source / name, target / name)
