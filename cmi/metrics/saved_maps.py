"""Scores any method's saved maps against masks."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from cmi.data.folders import images_under
from cmi.data.images import decode_prediction, naming, read_file
from cmi.data.names import PREDICTION_WORDS, ROLE_WORDS, NameIndex
from cmi.data.pictures import spread_over
from cmi.data.preprocess import elongation
from cmi.data.problems import Problem, ambiguous
from cmi.errors import UserError
from cmi.machine import usable_cores
from cmi.memory import PixelBudget, count_pixels
from cmi.metrics.correspondence import (
    PairSketch,
    compute_provenance,
    find_mismatch,
    is_same_source,
    sketch_pair,
)
from cmi.metrics.saliency import ImageScores, score_image
from cmi.outputs import read_provenance
from cmi.remote import AnyPath

_PROVENANCE_PROBE_COUNT = 8


@dataclass(frozen=True)
class Target:
    """A mask to score against. Its functions raise UserError for a file that cannot be read."""

    name: str
    label: str
    """Names the mask in messages."""
    open_mask: Callable[[], tuple[int, Callable[[tuple[int, ...]], np.ndarray]]]
    """Returns the mask's pixel count, and a function from the map's shape to the decoded mask."""
    load_rgb: Callable[[], np.ndarray | None]


def match_predictions(
    predictions: AnyPath, targets: Sequence[Target], problems: list[Problem]
) -> dict[Target, AnyPath]:
    index = NameIndex(images_under(predictions), (*PREDICTION_WORDS, *ROLE_WORDS["rgb"]))
    claims = defaultdict(list)
    for target in targets:
        matches = index.find(target.name, ROLE_WORDS["mask"])
        if len(matches) == 1:
            claims[predictions / matches[0]].append(target)
        elif matches:
            problems.append(ambiguous(target.label, matches))
        else:
            problems.append(Problem(target.label, "missing", f"has no prediction in {predictions}."))
    for path, rivals in claims.items():
        if len(rivals) > 1:
            problems.append(ambiguous(str(path), (rival.label for rival in rivals)))
    return {rivals[0]: prediction for prediction, rivals in claims.items()}


def match_sets(
    predictions: AnyPath, sets: Mapping[str, Sequence[Target]], problems: list[Problem]
) -> dict[str, dict[Target, AnyPath]]:
    """A set's maps are in a subdirectory of its name, or else directly in `predictions`."""
    files = images_under(predictions)
    matches: dict[str, dict[Target, AnyPath]] = {}
    owners: dict[AnyPath, str] = {}
    for name, targets in sets.items():
        has_directory = any(file.startswith(f"{name}/") for file in files)
        matches[name] = match_predictions(
            predictions / name if has_directory else predictions, targets, problems
        )
        for path in matches[name].values():
            if owners.setdefault(path, name) != name:
                raise UserError(
                    f"{path} matches an image of both {owners[path]} and {name}. "
                    f"Put each set's maps in a directory of its name, such as {predictions / name}."
                )
    return matches


def score_maps(
    set_name: str, paths: Mapping[Target, AnyPath], problems: list[Problem], weighted_f: bool = False
) -> list[ImageScores]:
    """A pair that cannot be read is a problem and has no score. Maps of another dataset are refused."""
    budget, is_verified = PixelBudget(), _verify_provenance(set_name, paths)

    def score_pair(target: Target) -> tuple[ImageScores, PairSketch] | None:
        path = paths[target]
        try:
            with naming(str(path)):
                data = read_file(path)
            pixel_count, decode_mask = target.open_mask()
            with budget.reserve(max(pixel_count, count_pixels(data)), path):
                with naming(str(path)):
                    prediction = decode_prediction(data).pixels
                mask = decode_mask(prediction.shape)
                _require_same_orientation(path, prediction.shape, target, mask.shape)
                return score_image(prediction, mask, weighted_f, boundary_iou=True), sketch_pair(
                    prediction, mask
                )
        except UserError as error:
            culprit = str(path) if str(error).startswith(str(path)) else target.label
            problems.append(Problem(culprit, "unreadable", str(error).removeprefix(f"{culprit} ")))
            return None

    # Decoding and counting release the interpreter's lock, so threads use all cores.
    with ThreadPoolExecutor(usable_cores()) as pool:
        results = [result for result in pool.map(score_pair, paths) if result]
    is_named = all(
        str(path).split("/")[-2 - target.name.count("/")] == set_name for target, path in paths.items()
    )
    if not is_verified and not is_named and (reason := find_mismatch([sketch for _, sketch in results])):
        raise UserError(
            f"The maps in {next(iter(paths.values())).parent} seem to be of another dataset than {set_name}: "
            f"{reason}. If they are its maps, put them in a directory named {set_name}."
        )
    return [scores for scores, _ in results]


def is_transposed(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether one shape has the other's aspect ratio after a quarter turn, and not before."""
    a, b = elongation(first), elongation(second)
    return abs(a + b) < 0.02 < abs(a - b) / 2


def _require_same_orientation(
    path: AnyPath, map_shape: tuple[int, ...], target: Target, mask_shape: tuple[int, ...]
) -> None:
    if is_transposed(map_shape, mask_shape):
        raise UserError(
            f"{path} is {map_shape[1]}x{map_shape[0]} and {target.label} is {mask_shape[1]}x{mask_shape[0]}: "
            "one of them ignores the RGB image's EXIF orientation. Make the maps upright, "
            "and keep the masks beside their RGB images."
        )


def _verify_provenance(set_name: str, paths: Mapping[Target, AnyPath]) -> bool:
    """Whether `cmi predict` recorded these maps as made from the targets' images. Others are refused."""
    targets, verdicts = list(paths), {}
    for index in spread_over(len(targets), _PROVENANCE_PROBE_COUNT):
        path = paths[targets[index]]
        if (recorded := read_provenance(path)) and (rgb := targets[index].load_rgb()) is not None:
            verdicts[path] = is_same_source(recorded, compute_provenance(rgb))
    foreign = [path for path, is_same in verdicts.items() if not is_same]
    if len(foreign) > len(verdicts) / 2:
        raise UserError(
            f"{foreign[0]} was predicted from another image than the one of that name in {set_name}, "
            "so these are maps of another dataset. Give the dataset that they were made for."
        )
    return bool(verdicts)
