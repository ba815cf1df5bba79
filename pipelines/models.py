"""Models for Python programs."""

import os

from cmi.prediction import Predictor
from pipelines import environment
from pipelines.workspace import Workspace


def load(model: str, store: str | None = None, device: str = "cpu") -> Predictor:
    """From an MLflow URI, a model's folder or an exported ONNX file."""
    environment.quieten()
    with Workspace(store or os.environ.get("CMI_STORE", environment.DEFAULT_STORE)) as workspace:
        return Predictor.load(workspace.model(model, onnx=True), device)
