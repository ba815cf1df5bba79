"""The code of a registered model. MLflow stores this file and runs it to load the model."""

from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext

from cmi.data.images import encode_png
from cmi.depth.maps import as_npy
from cmi.depth.prediction import DisparityModel
from cmi.errors import UserError
from cmi.model_folder import read_description
from cmi.prediction import Predictor


class Model(PythonModel):
    """Takes the contents of image files, in a column for each input, and gives files in `map`.

    Those are PNGs of saliency, or from an RGB-NIR model the left view's disparity as NumPy files.
    """

    def load_context(self, context: PythonModelContext) -> None:
        folder = Path(context.artifacts["model"])
        makes_depth = read_description(folder).task == "rgb_nir"
        self.predictor: Any = (DisparityModel if makes_depth else Predictor).load(folder)
        self.encode = as_npy if makes_depth else encode_png

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        maps = []
        for number, row in enumerate(model_input.to_dict("records")):
            try:
                # A string would be read as a path on the server.
                if not all(isinstance(contents, bytes) for contents in row.values()):
                    raise UserError("each column must hold the contents of an image file.")
                maps.append(self.encode(self.predictor.predict(**row)))
            except UserError as error:
                raise MlflowException.invalid_parameter_value(f"Row {number}: {error}") from None
        return pd.DataFrame({"map": maps})


set_model(Model())
