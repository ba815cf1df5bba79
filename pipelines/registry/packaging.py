"""A model's folder as an MLflow model that loads anywhere, without pickle."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

import cmi
from cmi.model_folder import copy_model, read_description
from cmi.remote import AnyPath

# cmi itself travels with the model as code, since no package index has it.
REQUIREMENTS = (
    *("mlflow", "numpy", "opencv-python-headless", "pandas", "pillow"),
    *("pydantic", "safetensors", "timm", "torch", "torchvision"),
)


@contextmanager
def pyfunc_options(model: AnyPath) -> Iterator[dict[str, Any]]:
    """The arguments for mlflow.pyfunc's log_model or save_model, to be called within the block."""
    config = read_description(model)
    columns = config.inputs
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as scratch:
        local = Path(scratch, "model")
        copy_model(model, local)
        # Given an example, MLflow would load and run the model only to infer the signature.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        yield {
            "python_model": str(Path(__file__).with_name("served_model.py")),
            "artifacts": {"model": str(local)},
            "code_paths": [str(Path(cmi.__file__).parent)],
            "signature": ModelSignature(
                Schema([ColSpec("binary", column) for column in columns]), Schema([ColSpec("binary", "map")])
            ),
            # Without the local part, as in 2.14.1+cpu, which PyPI does not serve.
            "pip_requirements": [f"{one}=={metadata.version(one).partition('+')[0]}" for one in REQUIREMENTS],
        }
