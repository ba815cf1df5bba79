"""Bad pixels of `cmi depth` beside OpenCV's matchers: python -m benchmarks.depth FOLDER

FOLDER holds middlebury2003 and middlebury2005, each with SCENE/{left,right,disp}.png.
"""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from cmi.depth import dense
from cmi.depth.matching import disparity
from cmi.tables import Table

LEVELS_A_PIXEL = {"middlebury2003": 4, "middlebury2005": 3}
Case = tuple[np.ndarray, np.ndarray, np.ndarray]


def sgbm(left: np.ndarray, right: np.ndarray, low: int = 0, count: int = 80, block: int = 5) -> np.ndarray:
    """Padded, or it would give up on the first columns. Holes are filled as ours are."""
    channels = np.atleast_3d(left).shape[2]
    views = [cv2.copyMakeBorder(view, 0, 0, count, count, cv2.BORDER_REPLICATE) for view in (left, right)]
    penalties = [factor * channels * block**2 for factor in (8, 32)]
    matcher = cv2.StereoSGBM.create(low, count, block, *penalties, 1, 63, 10, 100, 2)
    found = matcher.compute(*views)[:, count:-count] / 16
    return dense.fill(found, found >= low) if (found >= low).any() else np.zeros_like(found)


def flow(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    matcher = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    matcher.setFinestScale(0)
    return -matcher.calc(*(cv2.cvtColor(view, cv2.COLOR_RGB2GRAY) for view in (left, right)), None)[..., 0]


def knocked(
    case: Case, degrees: float, down: float, across: float = 0, zoom: float = 1, exact: bool = True
) -> Case:
    """With `exact`, the truth is the displacement in the moved view. Without, it stays as it was."""
    left, right, truth = case
    height, width = truth.shape
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, zoom)
    matrix[:, 2] += across, down
    rows, columns = np.indices(truth.shape)
    moved = columns - (matrix[0, 0] * (columns - truth) + matrix[0, 1] * rows + matrix[0, 2])
    right = cv2.warpAffine(right, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)
    return left, right, moved if exact else truth


def at_random(case: Case, random: np.random.Generator) -> Case:
    return knocked(case, *random.uniform((-3, -15, 0, 0.98), (3, 15, 60, 1.02)))


def channels(case: Case, first: int, second: int) -> Case:
    return cv2.merge([case[0][..., first]] * 3), cv2.merge([case[1][..., second]] * 3), case[2]


def scenes(folder: Path) -> Iterator[tuple[str, Case]]:
    for year, levels in LEVELS_A_PIXEL.items():
        for scene in sorted((folder / year).iterdir()):
            left, right = (
                cv2.imread(scene / f"{view}.png", cv2.IMREAD_COLOR_RGB) for view in ("left", "right")
            )
            truth = cv2.imread(scene / "disp.png", cv2.IMREAD_GRAYSCALE) / levels
            yield year, (left, right, np.where(truth > 0, truth, np.nan))


def bad(found: np.ndarray, truth: np.ndarray, pixels: float = 3) -> float:
    known = np.isfinite(truth)
    return 100 * float((np.abs(found - truth)[known] > pixels).mean())


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    conditions: dict[str, tuple[Callable[[Case], Case], int]] = {
        "As they are": (lambda case: case, 1),
        "Turned 0.5°, 3 px down": (lambda case: knocked(case, 0.5, 3, exact=False), 1),
        "Up to 3°, 15 px, 2% zoom, either sign": (lambda case: at_random(case, random), 4),
        "Red against blue": (lambda case: channels(case, 0, 2), 1),
        "Blue against red": (lambda case: channels(case, 2, 0), 1),
    }
    rows = []
    for name, (change, repeats) in conditions.items():
        wide = (lambda *views: sgbm(*views, -80, 160)) if repeats > 1 else sgbm
        results, unseen = [], []
        for year, case in list(scenes(folder)) * repeats:
            left, right, truth = change(case)
            for matcher in (disparity, wide, flow):
                started = time.perf_counter()
                results.append((bad(matcher(left, right), truth), time.perf_counter() - started))
            unseen += [results[-3][0]] * (year == "middlebury2005")
        shares, seconds = np.reshape(results, (-1, 3, 2)).mean(axis=0).T
        figures = [f"{value:.1f}%" for value in (shares[0], np.mean(unseen), *shares[1:])]
        rows.append([name, *figures, ", ".join(f"{value:.2f}" for value in seconds)])
    print(Table(["", "cmi", "cmi, 2005 only", "StereoSGBM", "DIS", "Seconds a pair"], rows).markdown())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
