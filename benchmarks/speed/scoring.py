"""MAE, S, and the F and E curves of decoded maps at 1280x720, against PySODMetrics. One core each."""

import warnings
from pathlib import Path

import cv2
import numpy as np
import py_sod_metrics as sod

from benchmarks.speed.bench import Bench, Row, files, in_a_new_process, require_agreement, side_by_side
from cmi.metrics.saliency import score_image, summarise

IMAGES = 32


def score(bench: Bench) -> Row:
    return in_a_new_process(_measure, bench.data)


def _measure(data: Path) -> Row:
    cv2.setNumThreads(1)
    warnings.filterwarnings("ignore", module="py_sod_metrics")
    pairs = []
    for number in range(IMAGES):
        photo, _, mask = (cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in files(data, number))
        pairs.append((cv2.addWeighted(cv2.blur(mask, (41, 41)), 0.9, photo, 0.1, 0), mask))

    def ours() -> list[float]:
        scores = summarise([score_image(*pair) for pair in pairs])
        return [scores[name] for name in ("mae", "s_measure", "f_mean", "e_mean")]

    def baseline() -> list[float]:
        meters = sod.MAE(), sod.Smeasure(), sod.Fmeasure(), sod.Emeasure()
        for pair in pairs:
            for meter in meters:
                meter.step(*pair)
        found = {name: value for meter in meters for name, value in meter.get_results().items()}
        return [found["mae"], found["sm"], found["fm"]["curve"].mean(), found["em"]["curve"].mean()]

    require_agreement("the scores", np.abs(np.subtract(ours(), baseline())).max(), 1e-6)
    return side_by_side(IMAGES, ours, baseline, rounds=5)
