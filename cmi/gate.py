"""Whether a candidate has earned the champion's place, from their scores on the same images."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cmi.config.workflow import PromoteConfig
from cmi.metrics.objective import label, objective
from cmi.metrics.results import bootstrap_interval

# Below this, a percentile bootstrap's interval is too narrow to trust.
FEWEST_IMAGES = 10
ByImage = Mapping[str, np.ndarray]


def count_required_images(has_champion: bool) -> int:
    return FEWEST_IMAGES if has_champion else 1


def judge(candidate: ByImage, champion: ByImage | None, config: PromoteConfig) -> dict[str, Any]:
    """The evidence. The candidate passes if it has no `objections`."""
    key = objective(candidate)
    images = len(candidate[key])
    evidence: dict[str, Any] = {"images": images, "objections": []}
    if images < count_required_images(bool(champion)):
        evidence["objections"].append(f"Only {images} images can be used, which is too few to judge by.")
        return evidence

    means = evidence["candidate"] = {name: float(values.mean()) for name, values in candidate.items()}
    floors = {"s_measure": config.min_s_measure, "f_mean": config.min_f_mean, "e_mean": config.min_e_mean}
    objections = [
        f"Its {name} of {means[name]:.4f} is below promote.min_{name}, {floor}."
        for name, floor in floors.items()
        if not means.get(name, floor) >= floor
    ]
    if not means.get("mae", 0) <= config.max_mae:
        objections.append(f"Its mae of {means['mae']:.4f} is above promote.max_mae, {config.max_mae}.")
    if key != "s_measure" and config.has_floors():
        objections.append("The floors in promote cannot be checked, as the images have no masks.")
    if champion:
        gains = candidate[key] - champion[key]
        low, high = bootstrap_interval(gains)
        evidence["champion"] = {name: float(values.mean()) for name, values in champion.items()}
        evidence |= {"gain": float(gains.mean()), "gain_interval": [low, high]}
        if not low > config.min_gain:
            objections.append(
                f"Its gain in {label(key)} is {gains.mean():+.4f}, and the 95% interval "
                f"({low:+.4f} to {high:+.4f}) does not lie above {config.min_gain:g}."
            )
    return evidence | {"objections": objections}
