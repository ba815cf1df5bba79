"""Loads an MLflow model as its users will, and has it predict.

As a script: `load_check.py MODEL_DIRECTORY FILE_DIRECTORY`. It imports no cmi, so the model's is used.
"""

import sys
from pathlib import Path

import mlflow
import pandas as pd

OUTPUT = "map"


def predict_files(model_directory: Path, file_directory: Path) -> None:
    """Each file in `file_directory` is the input of its name. The prediction is written beside them."""
    inputs = {path.name: path.read_bytes() for path in file_directory.iterdir()}
    model = mlflow.pyfunc.load_model(str(model_directory))
    (file_directory / OUTPUT).write_bytes(model.predict(pd.DataFrame([inputs]))[OUTPUT][0])


if __name__ == "__main__":
    predict_files(*map(Path, sys.argv[1:]))
