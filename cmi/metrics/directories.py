"""Scores a directory of saved maps against mask files, which are read as `cmi evaluate` reads them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from cmi.config.data import DataConfig
from cmi.data.discover import discover
from cmi.data.folders import images_under, is_annotation
from cmi.data.images import naming, read_file
from cmi.data.input_format import InputFormat
from cmi.data.inspection import inspect
from cmi.data.layout import Layout, Sample, SampleSet
from cmi.data.mask_inference import infer_mask_format
from cmi.data.masks import decode_mask
from cmi.data.names import folder_role, sample_name
from cmi.data.problems import Problem, refuse_if_fatal
from cmi.errors import UserError
from cmi.memory import count_pixels
from cmi.metrics.saliency import summarise
from cmi.metrics.saved_maps import Target, is_transposed, match_sets, score_maps
from cmi.remote import AnyPath

_RGB_SIZE = 128


def score_directories(
    predictions: AnyPath,
    masks: AnyPath,
    weighted_f: bool = False,
    config: DataConfig | None = None,
) -> dict[str, float]:
    """`masks` holds mask files or one whole set. Every mask needs a prediction, and not the reverse."""
    layout = _find_masks(masks.resolve() if isinstance(masks, Path) else masks)
    [sample_set] = layout.sets
    input_format = _infer_format(layout, (config or DataConfig()).foreground)
    problems: list[Problem] = []
    targets = [
        Target(
            sample.name,
            str(layout.roots / str(sample.mask)),
            partial(_open_mask, layout, sample, input_format),
            partial(_load_rgb, layout, sample),
        )
        for sample in sample_set.samples
    ]
    paths = match_sets(predictions, {sample_set.name: targets}, problems)[sample_set.name]
    scores = score_maps(sample_set.name, paths, problems, weighted_f)
    refuse_if_fatal(problems)
    return summarise(scores)


def _find_masks(masks: AnyPath) -> Layout:
    """With their RGB images where those can be found, since a mask follows its image's EXIF orientation."""
    dataset = Layout(masks, [], []) if folder_role(masks.name) == "mask" else _discover_sets(masks)
    if len(dataset.sets) > 1:
        names = ", ".join(sample_set.name for sample_set in dataset.sets)
        raise UserError(f"{masks} holds the sets {names}. Give one of them, or its directory of masks.")
    if dataset.sets:
        refuse_if_fatal(dataset.problems)
        return dataset
    files = images_under(masks)
    # The set is one level above GT, and two above masks/test.
    role_directory = next((path for path in (masks, masks.parent) if folder_role(path.name) == "mask"), None)
    root = role_directory.parent if role_directory else masks
    if role_directory and _has_rgb_directory(root):
        dataset = _discover_sets(root)
    rgb_paths = {str(root / str(sample.mask)): sample.rgb for sample in dataset.samples}
    prefix = str(masks).removeprefix(str(root)).strip("/")
    samples = [
        Sample(sample_name(file), rgb_paths.get(str(masks / file)), None, f"{prefix}/{file}".lstrip("/"))
        for file in files
    ]
    name = root.name if role_directory == masks else masks.name
    return Layout(
        root, [SampleSet(name, "test", samples, ("mask",))], [], ("mask",), label_maps=dataset.label_maps
    )


def _discover_sets(root: AnyPath) -> Layout:
    """Sets of every split: a user may score maps of training images too."""
    return discover(root, roles_needed=("rgb", "mask"))


def _has_rgb_directory(root: AnyPath) -> bool:
    """Spares a walk through a large directory that merely contains the masks."""
    return not isinstance(root, Path) or any(folder_role(path.name) == "rgb" for path in root.iterdir())


def _infer_format(layout: Layout, foreground: list[int | str] | None) -> InputFormat:
    problems: list[Problem] = []
    files = [str(sample.mask) for sample in layout.samples if not is_annotation(str(sample.mask))]
    if not files:
        return InputFormat(foreground=foreground)
    paths, label_map = [layout.roots / file for file in files], layout.roots.find_label_map(files[0])
    mask_format = infer_mask_format(paths, foreground, problems, layout.sets[0].name, label_map)
    refuse_if_fatal(problems)
    return InputFormat(foreground=foreground, mask_format=mask_format)


def _open_mask(
    layout: Layout, sample: Sample, input_format: InputFormat
) -> tuple[int, Callable[[tuple[int, ...]], np.ndarray]]:
    path = layout.roots / str(sample.mask)
    if is_annotation(str(sample.mask)):
        return 0, lambda _: _read_aligned_mask(layout, sample, input_format)
    with naming(str(path)):
        data = read_file(path)

    def decode(map_shape: tuple[int, ...]) -> np.ndarray:
        with naming(str(path)):
            mask = decode_mask(data, input_format.mask_format).pixels
        # A map that has the shape of the mask as stored needs no RGB image, whose decoding would dominate.
        may_be_rotated = is_transposed(map_shape, mask.shape) or map_shape[0] == map_shape[1] != mask.shape[0]
        return _read_aligned_mask(layout, sample, input_format) if sample.rgb and may_be_rotated else mask

    return count_pixels(data), decode


def _load_rgb(layout: Layout, sample: Sample) -> np.ndarray | None:
    decoded = inspect(layout.roots, Sample(sample.name, sample.rgb, None, None), _RGB_SIZE, [])
    return decoded.photo if decoded else None


def _read_aligned_mask(layout: Layout, sample: Sample, input_format: InputFormat) -> np.ndarray:
    problems: list[Problem] = []
    if decoded := inspect(
        layout.roots, sample._replace(depth=None, others=()), _RGB_SIZE, problems, input_format
    ):
        parts = decoded.parts
        return np.dstack([parts["mask"], parts["valid"]]) if "valid" in parts else parts["mask"]
    raise UserError(" ".join(f"{layout.roots / problem.path} {problem.message}" for problem in problems))
