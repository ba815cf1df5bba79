"""Infers how each set of a dataset codes its depth, RGB values and masks, from a sample of its files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cmi.config.data import DataConfig
from cmi.data import depth_inference
from cmi.data.depth_inference import SETTING_ADVICE, DepthGroup, DepthSummary
from cmi.data.images import measure_bit_depth
from cmi.data.input_format import FORMAT_FILE, InputFormat
from cmi.data.label_inference import LabelAnalysis, analyse_labels
from cmi.data.layout import Layout, Roots, Sample, SampleSet
from cmi.data.problems import Problem, refuse_if_fatal
from cmi.data.sampling import SAMPLE_COUNT, decode_file, map_readable, select_evenly
from cmi.files import write_json
from cmi.remote import AnyPath

_MIN_GROUP_SAMPLES = 12
_WIDE_SUFFIXES = (".png", ".tif", ".tiff", ".pgm")


@dataclass(frozen=True)
class DatasetFormats:
    sets: dict[str, InputFormat]
    problems: list[Problem]
    training_format: InputFormat
    """Of all training sets together."""
    descriptions: dict[str, dict[str, Any]]

    def describe(self, set_name: str) -> dict[str, Any]:
        return self.descriptions[set_name]

    def save(self, shard_directory: AnyPath) -> None:
        write_json(shard_directory / FORMAT_FILE, self.training_format.to_dict())


@dataclass
class _SetAnalysis:
    sample_set: SampleSet
    rgb_bit_depth: int | None
    labels: LabelAnalysis
    has_object: bool | None
    depth_groups: list[DepthGroup]
    problems: list[Problem]

    def report(self, message: str, is_fatal: bool = True) -> None:
        self.problems.append(Problem(self.sample_set.name, "ambiguous" if is_fatal else "suspect", message))


def infer_formats(
    layout: Layout, config: DataConfig, training_format: InputFormat | None = None
) -> DatasetFormats:
    """For training and scoring. A model's `training_format` settles what the files leave ambiguous."""
    return _infer(layout, config, training_format or InputFormat(), is_prediction=False)


def infer_prediction_formats(
    layout: Layout, config: DataConfig, training_format: InputFormat | None = None
) -> DatasetFormats:
    """Files of the training set's format are read as it was, whatever else is in the directory."""
    return _infer(layout, config, training_format or InputFormat(), is_prediction=True)


def infer_label_formats(layout: Layout, config: DataConfig) -> dict[Sample, InputFormat]:
    """For tools that read masks and no depth. Raises UserError if the masks are ambiguous."""
    sets = [
        replace(one, samples=[sample._replace(depth=None) for sample in one.samples]) for one in layout.sets
    ]
    formats = infer_formats(replace(layout, sets=sets), config)
    refuse_if_fatal(formats.problems)
    return {sample: formats.sets[one.name] for one in layout.sets for sample in one.samples}


def _infer(layout: Layout, config: DataConfig, training: InputFormat, is_prediction: bool) -> DatasetFormats:
    stated = None if config.depth_encoding == "auto" else config.depth_encoding
    analyses = [_analyse_set(layout.roots, one, config, training) for one in layout.sets]
    training_sets = [one for one in analyses if one.sample_set.split == "train"]
    all_groups = [group for one in analyses for group in one.depth_groups]
    depth_inference.decide_groups(all_groups, stated, training, is_prediction)
    training_bit_depth = max((one.rgb_bit_depth or 0 for one in training_sets), default=0) or None
    has_training_object = any(one.has_object is not False for one in training_sets)

    sets = {}
    for analysis in analyses:
        _report_depth_problems(analysis, is_prediction)
        if analysis.has_object is False:
            analysis.report(
                "has only empty masks, so there is no object to learn or find. Check the export, or list the "
                "object's values in data.foreground.",
                is_fatal=analysis.sample_set.split == "train" and not has_training_object,
            )
        bit_depth, reference = analysis.rgb_bit_depth, training.rgb_bit_depth or training_bit_depth
        # A dark set may not use its sensor's top bits. A larger difference means another sensor.
        is_same_sensor = reference and reference - 2 <= (bit_depth or reference) <= reference
        if not config.rgb_bit_depth and (is_same_sensor or (is_prediction and training.rgb_bit_depth)):
            bit_depth = reference
        encodings = depth_inference.tabulate_encodings(analysis.depth_groups)
        for file_format, trained in training.depth_encodings.items():
            own = encodings.get(file_format, {})
            encodings[file_format] = own | trained if is_prediction else own or trained
        sets[analysis.sample_set.name] = InputFormat(
            depth_encodings=encodings,
            depth_encoding_by_path={
                path: one for group in analysis.depth_groups for path, one in group.encoding_by_path.items()
            },
            forced_depth_encoding=stated,
            rgb_bit_depth=bit_depth,
            foreground=analysis.labels.foreground,
            mask_format=analysis.labels.mask_format,
        )
    training_groups = [group for one in training_sets for group in one.depth_groups]
    return DatasetFormats(
        sets,
        [problem for one in analyses for problem in one.problems],
        InputFormat(
            depth_encodings=depth_inference.tabulate_encodings(training_groups),
            is_stated=stated is not None,
            rgb_bit_depth=training_bit_depth,
            foreground=config.foreground,
        ),
        {one.sample_set.name: _describe_set(one, sets[one.sample_set.name]) for one in analyses},
    )


def _analyse_set(
    roots: Roots, sample_set: SampleSet, config: DataConfig, training: InputFormat
) -> _SetAnalysis:
    groups = depth_inference.group_by_selector(sample_set.samples)
    sampled = {
        selector: select_evenly(
            samples, max(_MIN_GROUP_SAMPLES, SAMPLE_COUNT * len(samples) // len(sample_set.samples))
        )
        for selector, samples in groups.items()
    }
    labels = analyse_labels(roots, sample_set, list(sampled.values()), config.foreground, training.foreground)

    def summarise_depth(sample: Sample) -> DepthSummary:
        return depth_inference.summarise_depth(roots, sample, labels.get_thumbnail(sample))

    depth_groups = [
        group
        for selector, samples in groups.items()
        for group in depth_inference.create_groups(selector, samples, sampled[selector], summarise_depth)
    ]
    bit_depth = config.rgb_bit_depth or _infer_rgb_bit_depth(roots, sample_set.samples)
    has_object = labels.has_object(sample_set.samples)
    return _SetAnalysis(sample_set, bit_depth, labels, has_object, depth_groups, list(labels.problems))


def _infer_rgb_bit_depth(roots: Roots, samples: Sequence[Sample]) -> int | None:
    """One scale for the set, since scaling each image would brighten the dark ones."""
    paths = [sample.rgb for sample in samples if sample.rgb and sample.rgb.lower().endswith(_WIDE_SUFFIXES)]

    def measure_maximum(selected: Sequence[str]) -> int | None:
        bit_depths = map_readable(lambda path: decode_file(roots / path, measure_bit_depth), selected)
        return max(filter(None, bit_depths.values()), default=None)

    sampled = select_evenly(paths, 16)
    bit_depth = measure_maximum(sampled)
    return bit_depth if bit_depth in (None, 16) or len(sampled) == len(paths) else measure_maximum(paths)


def _report_depth_problems(analysis: _SetAnalysis, is_prediction: bool) -> None:
    if any(problem.fatal for problem in analysis.problems):
        return  # With wrong masks, or swapped directories, the rest would mislead.
    summaries = [one for group in analysis.depth_groups for one in group.summaries.values()]
    if 2 * sum(one.has_overflow for one in summaries) > len(summaries):
        analysis.report(
            "has depth maps that are clipped at 255 or wrap around there, as when millimetres are "
            "saved in 8 bits. Export them again as 16-bit PNG or .npy, or train on RGB alone with "
            "--set model.streams=rgb."
        )
    elif summaries and all(one.evidence.is_flat for one in summaries):
        analysis.report(
            f"has constant depth in all {len(summaries)} sampled maps. Check the export, or train "
            "on RGB alone with --set model.streams=rgb.",
            is_fatal=analysis.sample_set.split == "train" and not is_prediction,
        )
    for group in analysis.depth_groups:
        if group.decision.is_ambiguous:
            assumption = f" They are read as {group.decision.encoding}." if is_prediction else ""
            analysis.report(
                f"has an ambiguous depth encoding in files like {group.example_path}: "
                f"{group.decision.reason}.{assumption} {SETTING_ADVICE}",
                is_fatal=not is_prediction,
            )


def _describe_set(analysis: _SetAnalysis, input_format: InputFormat) -> dict[str, Any]:
    groups = analysis.depth_groups
    encodings = depth_inference.get_encodings(groups)
    # The largest group of each encoding stands for the others.
    largest = {group.decision.encoding: group for group in sorted(groups, key=lambda group: group.file_count)}
    reasons = [
        group.decision.reason + (f" (files like {group.example_path})" if len(largest) > 1 else "")
        for group in largest.values()
    ]
    description: dict[str, Any] = {
        "depth_encoding": "mixed" if len(encodings) > 1 else min(encodings, default=None),
        "depth_encoding_reason": "; ".join(reasons) or None,
    }
    if analysis.rgb_bit_depth:
        description["rgb_bit_depth"] = input_format.rgb_bit_depth
    return description
