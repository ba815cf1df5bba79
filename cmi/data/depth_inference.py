"""Infers the depth encoding of each group of files that come from one source."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from cmi.config.data import DepthEncoding
from cmi.data.depth_codings import has_8_bit_overflow
from cmi.data.depth_files import decode_depth
from cmi.data.input_format import ANY_NAME, InputFormat, get_selectors
from cmi.data.layout import Roots, Sample
from cmi.data.polarity import (
    Decision,
    Evidence,
    collect_evidence,
    combine_scores,
    decide_encoding,
    get_path_hint,
    has_both_polarities,
    segment_encodings,
)
from cmi.data.sampling import decode_file, map_readable

SETTING_ADVICE = (
    "State it with --set data.depth_encoding=distance (larger values are farther) or inverse_depth (nearer)."
)
_MAX_NAME_GROUPS = 8
_MIN_NAME_GROUP_SIZE = 4
_CONFIDENT_SCORE = 3


@dataclass(frozen=True)
class DepthSummary:
    file_format: str
    declared_encoding: DepthEncoding | None
    shape: tuple[int, int]
    evidence: Evidence
    has_overflow: bool


@dataclass
class DepthGroup:
    """The files of one set that share a selector and a file format."""

    selector: str
    file_format: str
    summaries: dict[Sample, DepthSummary]
    file_count: int
    """Estimated from the sample."""
    decision: Decision = field(init=False)
    encoding_by_path: dict[str, DepthEncoding] = field(default_factory=dict)
    """Every file's, if the group mixes both encodings."""

    @property
    def evidence(self) -> list[Evidence]:
        return [summary.evidence for summary in self.summaries.values()]

    @property
    def example_path(self) -> str:
        return str(next(iter(self.summaries)).depth)


def group_by_selector(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    """Each group is in natural name order. Rare name patterns share one group."""
    groups = defaultdict(list)
    for sample in samples:
        groups[get_selectors(sample.depth or str(sample.rgb))[0]].append(sample)
    by_name = sorted((key for key in groups if key.startswith("name:")), key=lambda key: -len(groups[key]))
    for index, key in enumerate(by_name):
        if index >= _MAX_NAME_GROUPS or len(groups[key]) < _MIN_NAME_GROUP_SIZE:
            groups[ANY_NAME] += groups.pop(key)
    return {key: sorted(group, key=_get_natural_sort_key) for key, group in groups.items()}


def summarise_depth(roots: Roots, sample: Sample, mask: np.ndarray | None) -> DepthSummary:
    def summarise(data: bytes) -> DepthSummary:
        depth = decode_depth(data)
        evidence, has_overflow = collect_evidence(depth.pixels, mask), has_8_bit_overflow(depth.pixels)
        return DepthSummary(depth.file_format, depth.declared_encoding, depth.shape, evidence, has_overflow)

    return decode_file(roots / str(sample.depth), summarise)


def create_groups(
    selector: str,
    samples: Sequence[Sample],
    sampled: Sequence[Sample],
    summarise: Callable[[Sample], DepthSummary],
) -> list[DepthGroup]:
    """Reads `sampled`, and all `samples` only if they seem to mix both encodings."""
    summaries = map_readable(summarise, [sample for sample in sampled if sample.depth])
    may_mix = not selector.startswith("path:")
    if may_mix and has_both_polarities(
        [one.evidence for one in summaries.values() if not one.declared_encoding]
    ):
        summaries = map_readable(summarise, [sample for sample in samples if sample.depth])
    by_format: dict[str, dict[Sample, DepthSummary]] = defaultdict(dict)
    for sample, summary in summaries.items():
        by_format["tagged" if summary.declared_encoding else summary.file_format][sample] = summary
    return [
        DepthGroup(selector, file_format, members, round(len(members) * len(samples) / len(summaries)))
        for file_format, members in by_format.items()
    ]


def decide_groups(
    groups: Sequence[DepthGroup], stated: DepthEncoding | None, training: InputFormat, is_prediction: bool
) -> None:
    """Sets the decision of every group of a dataset. Confident groups are the prior of similar ones."""
    scores = [combine_scores(group.evidence) for group in groups]
    for group in groups:
        trained = training.find_depth_encoding(group.file_format, group.example_path)
        hint = get_path_hint(group.example_path)
        if group.file_format == "tagged":
            group.decision = Decision("inverse_depth", "cmi computed these disparity maps")
        elif stated:
            group.decision = Decision(stated, "data.depth_encoding states it")
        elif trained and (is_prediction or training.is_stated):
            observed = decide_encoding(group.evidence, hint, trained)
            reason = "the model's training set has this format"
            is_contradicted = is_prediction and observed.encoding != trained and len(group.summaries) >= 8
            group.decision = Decision(
                trained, f"{reason}, but {observed.reason}" if is_contradicted else reason, is_contradicted
            )
        else:
            votes: Counter[DepthEncoding] = Counter()
            for other, score in zip(groups, scores, strict=True):
                is_similar = other is not group and other.file_format == group.file_format
                if is_similar and abs(score) > _CONFIDENT_SCORE and not other.evidence[0].has_metric_range:
                    votes["inverse_depth" if score > 0 else "distance"] += other.file_count
            prior = trained or max(votes, key=votes.__getitem__, default=None)
            group.decision = decide_encoding(group.evidence, hint, prior)
            if not hint and has_both_polarities(group.evidence):
                _split_group(group)


def tabulate_encodings(groups: Iterable[DepthGroup]) -> dict[str, dict[str, DepthEncoding]]:
    """The `depth_encodings` of an InputFormat. Name patterns appear only where they separate encodings."""
    found: dict[str, dict[str, set[DepthEncoding]]] = defaultdict(lambda: defaultdict(set))
    for group in groups:
        if group.file_format != "tagged":
            found[group.file_format][group.selector] |= get_encodings([group])
    table = {}
    for file_format, by_selector in found.items():
        entries = {key: min(encodings) for key, encodings in by_selector.items() if len(encodings) == 1}
        if len(every := set().union(*by_selector.values())) == 1:
            entries = {key: value for key, value in entries.items() if key.startswith("path:")} | {
                ANY_NAME: min(every)
            }
        table[file_format] = entries
    return table


def get_encodings(groups: Iterable[DepthGroup]) -> set[DepthEncoding]:
    return {one for group in groups for one in group.encoding_by_path.values() or [group.decision.encoding]}


def _split_group(group: DepthGroup) -> None:
    encodings = segment_encodings(
        [one.score for one in group.evidence], [one.shape for one in group.summaries.values()]
    )
    counts = Counter(encodings)
    if len(counts) == 2:
        paths = [str(sample.depth) for sample in group.summaries]
        group.encoding_by_path = dict(zip(paths, encodings, strict=True))
        reason = f"masks and depth gradients indicate distance in {counts['distance']} of {len(paths)} maps"
        group.decision = Decision(counts.most_common(1)[0][0], f"{reason} and inverse_depth in the others")


def _get_natural_sort_key(sample: Sample) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), sample.name)
