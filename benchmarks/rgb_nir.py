"""An RGB-NIR model beside StereoSGBM: python -m benchmarks.rgb_nir MODEL_FOLDER [PAIRS]

The generated scenes have a seed that no training or validation uses. PAIRS holds real ones, as
NAME/{left,right}.png, which are compared with SIFT matches since they have no ground truth.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.depth import sgbm
from cmi.data.images import encode_png
from cmi.data.stereo_scenes import draw_nir_scene
from cmi.depth.alignment import matched_features
from cmi.depth.evaluation import count_errors, error_scores, in_pixels
from cmi.depth.files import fit
from cmi.depth.networks import normalise
from cmi.depth.pairs import Truth
from cmi.depth.prediction import DisparityModel
from cmi.tables import Table

Method = Callable[[np.ndarray, np.ndarray], np.ndarray]


def methods(model: DisparityModel) -> dict[str, Method]:
    def guess(rgb: np.ndarray, nir: np.ndarray) -> np.ndarray:
        views = (normalise(torch.from_numpy(fit(view, model.config.shape)[None]))[0] for view in (rgb, nir))
        return in_pixels(model.network.guess(*views)[0, 0].numpy(), nir.shape)

    found: dict[str, Method] = {"The model": lambda *views: model.predict(*map(encode_png, views))}
    found |= {"Its cost volume alone": guess} if model.network.guess else {}
    for block in (3, 5, 9):
        found[f"StereoSGBM, block {block}"] = lambda rgb, nir, block=block: sgbm(grey(rgb), nir, 0, 16, block)
    return found


def grey(rgb: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)


def on_generated(rivals: dict[str, Method]) -> Table:
    errors = defaultdict(list)
    for number in range(200):
        rgb, nir, disparity, kinds, _ = draw_nir_scene(np.random.default_rng([78, number]), (142, 192))
        truth = Truth(nir.shape, *np.indices(nir.shape).reshape(2, -1), disparity.ravel(), kinds[0].ravel())
        for name, method in (rivals | {"3 px everywhere": lambda _, nir: np.full(nir.shape, 3)}).items():
            errors[name].append(count_errors(method(rgb, nir), truth))
    rows = []
    for name, counts in errors.items():
        by_material, pooled = error_scores(np.sum(counts, axis=0)), np.sum(counts, axis=(0, 1))
        figures = [by_material[key] for key in ("rmse", "bad_1", "bad_3", "bad_5")]
        rows.append([name, *(f"{value:.2f}" for value in (*figures, 100 * pooled[3] / pooled[0]))])
    return Table(["", "RMSE", "% > 1 px", "% > 3 px", "% > 5 px", "% > 3 px, of all pixels"], rows)


def on_real(rivals: dict[str, Method], folder: Path) -> Table:
    errors = defaultdict(list)
    for pair in sorted(folder.iterdir()):
        rgb, nir = cv2.imread(pair / "left.png", cv2.IMREAD_COLOR_RGB), cv2.imread(pair / "right.png", 0)
        here, there = matched_features(grey(rgb), nir)
        shift, offset = (here - there).T
        plausible = (np.abs(offset) <= 1) & (shift > -1) & (shift < 16)
        columns, rows = np.rint(here[plausible]).astype(int).T
        for name, method in rivals.items():
            errors[name].append(np.abs(method(rgb, nir)[rows, columns] - shift[plausible]))
        errors["Each pair's median match"].append(np.abs(shift[plausible] - np.median(shift[plausible])))
    rows = []
    for name, by_pair in errors.items():
        error = np.concatenate(by_pair)
        rows.append(
            [name, len(error), f"{np.median(error):.2f}", *(f"{np.mean(error <= px):.0%}" for px in (1, 3))]
        )
    return Table(["", "Matches", "Median difference, px", "Within 1 px", "Within 3 px"], rows)


if __name__ == "__main__":
    compared = methods(DisparityModel.load(sys.argv[1]))
    print(on_generated(compared).markdown())
    for real in sys.argv[2:]:
        print(on_real(compared, Path(real)).markdown())
