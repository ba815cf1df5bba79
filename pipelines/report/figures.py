"""The report's plots and pictures, as data URIs."""

import base64
import io
from collections.abc import Mapping

import cv2
import numpy as np
from matplotlib.figure import Figure

from cmi.data.masks import get_foreground
from cmi.data.pictures import as_tile
from cmi.data.shards import Example
from cmi.metrics.results import SetResult

_TILE_HEIGHT = 132
# Matplotlib's default cycle, which the page's legend repeats. Names stay out of the plots.
COLOURS = (
    "#1f77b4",
    "#ff7f0e",
    "#2ca02c",
    "#d62728",
    "#9467bd",
    "#8c564b",
    "#e377c2",
    "#7f7f7f",
    "#bcbd22",
    "#17becf",
)


def data_uri(contents: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(contents).decode()}"


def curves(by_colour: Mapping[str, SetResult]) -> str:
    figure = Figure(figsize=(11, 3.3), layout="constrained")
    precision, f, e = figure.subplots(1, 3)
    for colour, result in by_colour.items():
        precision.plot(result.curves["recall"], result.curves["precision"], color=colour)
        # Threshold 0 selects every pixel, and would only squash the rest of the curve.
        f.plot(range(1, 256), result.curves["f"][1:], color=colour)
        e.plot(range(1, 256), result.curves["e"][1:], color=colour)
    precision.set(xlabel="recall", ylabel="precision")
    f.set(xlabel="threshold", ylabel="F-measure")
    e.set(xlabel="threshold", ylabel="E-measure")
    return _png(figure)


def embeddings(values: np.ndarray) -> str:
    """From N × 2 × K: both modalities on their shared principal axes, and how their dimensions correlate."""
    figure = Figure(figsize=(8.4, 3.4), layout="constrained")
    scatter, matrix = figure.subplots(1, 2)
    centred = values - values.mean(axis=(0, 1))
    flat = centred.reshape(-1, values.shape[-1])
    axes = np.linalg.eigh(flat.T @ flat)[1][:, :-3:-1]
    for side, (label, colour) in enumerate((("RGB", "#7b3294"), ("depth", "#008837"))):
        scatter.scatter(*(centred[:, side] @ axes).T, s=9, alpha=0.6, color=colour, label=label)
    scatter.set(xlabel="first principal axis", ylabel="second")
    scatter.legend(frameon=False)
    standard = (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-6)
    shown = matrix.imshow(standard[:, 0].T @ standard[:, 1] / len(values), vmin=-1, vmax=1, cmap="RdBu_r")
    matrix.set(xlabel="depth dimension", ylabel="RGB dimension")
    figure.colorbar(shown, label="correlation")
    return _png(figure)


def draw_strip(example: Example, prediction: np.ndarray, with_second: bool) -> str:
    """RGB image, depth or left view, mask and prediction side by side."""
    shown = [example.rgb, *[example.second] * with_second, get_foreground(example.mask), prediction]
    height, width = example.mask.shape[:2]
    shape = (_TILE_HEIGHT, int(np.clip(_TILE_HEIGHT * width / height, 1, 3 * _TILE_HEIGHT)))
    tiles = [as_tile(pixels, shape) for pixels in shown]
    row = np.hstack([np.pad(tile, ((0, 0), (0, 3), (0, 0)), constant_values=255) for tile in tiles])
    return data_uri(cv2.imencode(".jpg", row[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, 88))[1].tobytes(), "jpeg")


def _png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return data_uri(buffer.getvalue())
