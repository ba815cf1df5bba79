"""Disparity from the files of an RGB-NIR pair, by a saved model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from cmi.config import Config
from cmi.data.images import decode_photo, naming
from cmi.data.preprocess import align
from cmi.depth.evaluation import in_pixels, infer
from cmi.depth.files import decode_nir, fit
from cmi.depth.matching import View
from cmi.depth.networks import CrossSpectral
from cmi.errors import UserError
from cmi.inference import load_network
from cmi.model_folder import find_model, read_description
from cmi.prediction import ImageFile, contents, label
from cmi.remote import AnyPath


@dataclass(frozen=True)
class DisparityModel:
    config: Config
    network: CrossSpectral

    @classmethod
    def load(cls, path: AnyPath | str, device: str = "cpu") -> Self:
        folder = find_model(Path(path) if isinstance(path, str) else path)
        config = read_description(folder)
        if config.task != "rgb_nir":
            raise UserError("This model makes saliency, not disparity. Train one with --set task=rgb_nir.")
        return cls(config, load_network(folder, device))

    def predict(self, rgb: ImageFile, nir: ImageFile, view: View = "left") -> np.ndarray:
        """In the pixels of that view, and at its size. The left view is the RGB one."""
        files = contents(rgb, "rgb"), contents(nir, "nir")
        with naming(label(rgb, "rgb")):
            left = decode_photo(files[0], self.config.data.size)
        with naming(label(nir, "nir")):
            right = align(decode_nir(files[1]), left)
        both = infer(self.network, *([fit(pixels, self.config.shape)] for pixels in (left.pixels, right)))[0][
            0
        ]
        return in_pixels(both[0], left.shape) if view == "left" else in_pixels(both[1], right.shape)
