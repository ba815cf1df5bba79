"""Saliency maps from image files, by a saved model in torch or ONNX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, get_args

import cv2
import numpy as np

from cmi.config import Config
from cmi.config.data import DepthEncoding
from cmi.data.images import naming, read_file
from cmi.data.input_format import InputFormat
from cmi.data.inputs import prepare
from cmi.data.pairing import NOUNS
from cmi.data.preprocess import Inputs
from cmi.errors import UserError
from cmi.model_folder import find_model, is_onnx, read_training_format, saliency_description
from cmi.remote import AnyPath

ImageFile = AnyPath | str | bytes
"""A path, or a file's contents."""


def as_map(probabilities: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """8 bits at the image's size. Not stretched, which would invent an object in an empty scene."""
    resized = cv2.resize(probabilities, shape[::-1], interpolation=cv2.INTER_LINEAR)
    return cv2.convertScaleAbs(resized, alpha=255)


@dataclass(frozen=True)
class Predictor:
    """A saved model with the preprocessing it was trained with."""

    config: Config
    probabilities: Callable[[Sequence[Inputs]], np.ndarray]
    input_format: InputFormat = field(default_factory=InputFormat)
    """That of the training set."""

    @classmethod
    def load(cls, path: AnyPath | str, device: str = "cpu", half: bool = False) -> Self:
        """From a model's folder, or from an exported ONNX file, which needs no torch.

        With `half`, a folder's model computes in 16 bits where the hardware does so natively.
        """
        path = Path(path) if isinstance(path, str) else path
        if is_onnx(path):
            from cmi.onnx_model import load_onnx

            return cls(*load_onnx(Path(str(path))))
        from cmi.inference import infer, load_network

        folder = find_model(path)
        config, network = saliency_description(folder), load_network(folder, device)
        return cls(config, lambda inputs: infer(network, inputs, half)[0], read_training_format(folder))

    def prepare(
        self,
        rgb: ImageFile,
        second: ImageFile | None = None,
        *,
        input_format: InputFormat | None = None,
        allow_missing_depth: bool = False,
    ) -> Inputs:
        """`second` is the depth map or the left view, whichever the model reads."""
        role = self.config.second
        if role and second is None and not (allow_missing_depth and role == "depth"):
            raise UserError(f"This model needs a {NOUNS[role]} with each photo.")
        photo, other = contents(rgb, "rgb"), contents(second, role) if role and second is not None else None
        names = label(rgb, "rgb"), label(second, str(role))
        return prepare(photo, other, self.config.data.size, names, role, input_format or self.input_format)

    def with_depth_encoding(self, encoding: DepthEncoding | None) -> Self:
        """Reads all depth with `encoding`. By default, the training set's file format is read as it was."""
        if encoding not in (None, *get_args(DepthEncoding)):
            raise UserError(f"The depth encoding is {encoding!r}. Give distance or inverse_depth.")
        return replace(self, input_format=replace(self.input_format, forced_depth_encoding=encoding))

    def predict(
        self, rgb: ImageFile, depth: ImageFile | None = None, left: ImageFile | None = None
    ) -> np.ndarray:
        """The 8-bit map, of the photo's size. For a stereo model, the photo is the right view."""
        inputs = self.prepare(rgb, left if self.config.second == "left" else depth)
        return as_map(self.probabilities([inputs])[0], inputs.shape)


def label(file: ImageFile | None, role: str) -> str:
    return str(file) if isinstance(file, AnyPath | str) else role


def contents(file: ImageFile, role: str) -> bytes:
    with naming(label(file, role)):
        file = Path(file) if isinstance(file, str) else file
        return read_file(file) if isinstance(file, AnyPath) else file
