"""A model or a directory of saved maps, as a report sees it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from cmi.data.images import decode_prediction, read_file
from cmi.data.problems import Problem, refuse_if_fatal
from cmi.data.shards import count_label_pixels, decode_label
from cmi.metrics.results import SetResult
from cmi.metrics.saved_maps import Target, match_sets, score_maps
from cmi.remote import AnyPath
from pipelines.report.samples import Key, Samples


@dataclass(frozen=True)
class Search:
    summary: str
    pictures: list[bytes]


@dataclass(frozen=True)
class Diagnostics:
    """Of a model on one set. None where a value is unknown or does not apply."""

    overlap_count: int | None
    s_without_overlap: float | None
    s_without_depth: float | None


@dataclass(frozen=True)
class Method:
    name: str
    sets: dict[str, SetResult]
    predict: Callable[[Key], np.ndarray]
    facts: dict[str, str] = field(default_factory=dict)
    search: Search | None = None
    diagnostics: dict[str, Diagnostics] = field(default_factory=dict)


def load_model_predictions(model: AnyPath, samples: Samples) -> Callable[[Key], np.ndarray]:
    from cmi.evaluation import predict
    from cmi.inference import load_network

    network = load_network(model)
    return lambda key: predict(network, [samples.read_example(key)])[0][0]


def score_saved_maps(name: str, directory: AnyPath, samples: Samples) -> Method:
    problems: list[Problem] = []
    targets = defaultdict(list)
    for key in samples.indices:
        targets[key[0]].append(_make_target(samples, key))
    matches = match_sets(directory, targets, problems)
    scores = {set_name: score_maps(set_name, paths, problems) for set_name, paths in matches.items()}
    refuse_if_fatal(problems)
    paths = {
        (set_name, target.name): path for set_name in matches for target, path in matches[set_name].items()
    }
    sets = {
        set_name: SetResult.of([(set_name, target.name) for target in matches[set_name]], scores[set_name])
        for set_name in matches
    }
    return Method(name, sets, lambda key: decode_prediction(read_file(paths[key])).pixels)


def _make_target(samples: Samples, key: Key) -> Target:
    def open_mask() -> tuple[int, Callable[[tuple[int, ...]], np.ndarray]]:
        members = samples.reader.members(samples.indices[key])
        return count_label_pixels(members), lambda _: decode_label(members)

    return Target(key[1], "/".join(key), open_mask, lambda: samples.read_example(key).rgb)
