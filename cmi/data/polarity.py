"""Evidence for whether larger depth values are nearer or farther, and the decisions drawn from it.

Scores are approximate log-odds for `inverse_depth`, and change sign when a map is inverted. Their weights
are a logistic regression on the NJU2K and NLPR training images.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from cmi.config.data import DepthEncoding
from cmi.data.holes import is_normalised
from cmi.data.preprocess import resize_measured

THUMBNAIL_SIZE = 64
_MAX_SCORE = 4
# Frames of one clip are not independent, so a set counts as at most this many images.
_MAX_INDEPENDENT_COUNT = 16
_MIN_DECISIVE_SCORE = 1
_MIN_CONTRADICTING_SCORE = 5
_PRIOR_SCORE = 2
_INVERSE_DEPTH_NAME = re.compile(r"disparit|(?<![a-z])disps?(?![a-z])|inv(erse)?[-_ ]?depth|depth[-_ ]?inv")
_DISTANCE_NAME = re.compile(r"(?<![a-z])(distances?|mm|millimet(er|re)s|met(er|re)s)(?![a-z])")


@dataclass(frozen=True)
class Evidence:
    layout_score: float
    """The bottom of an image is usually nearer than its top."""
    object_score: float
    """An object is usually nearer than its surroundings. Without a mask, the centre stands for it."""
    has_mask: bool
    is_flat: bool
    is_raw: bool
    has_metric_range: bool
    """Raw values that are plausible as metres or millimetres."""

    @property
    def score(self) -> float:
        return float(np.clip(self.layout_score + self.object_score, -_MAX_SCORE, _MAX_SCORE))


@dataclass(frozen=True)
class Decision:
    encoding: DepthEncoding
    reason: str
    is_ambiguous: bool = False


def get_path_hint(path: str) -> DepthEncoding | None:
    """What the file's name or its two parent directories state. The innermost statement counts."""
    for part in reversed(path.lower().split("/")[-3:]):
        if _INVERSE_DEPTH_NAME.search(part):
            return "inverse_depth"
        if "depth" in part or "distance" in part:
            return "distance" if _DISTANCE_NAME.search(part) else None
    return None


def collect_evidence(depth: np.ndarray, mask: np.ndarray | None = None) -> Evidence:
    """`mask` is boolean, and THUMBNAIL_SIZE pixels a side."""
    stride = max(1, min(depth.shape) // (4 * THUMBNAIL_SIZE))
    values, missing = resize_measured(depth[::stride, ::stride].copy(), THUMBNAIL_SIZE)
    missing = np.zeros(values.shape, bool) if missing is None else missing
    ordered, is_raw = np.sort(values[~missing]), not is_normalised(depth)
    if not ordered.size or ordered[-1] - ordered[0] <= 1e-5 * np.abs(ordered).max():
        return Evidence(0, 0, False, True, is_raw, is_raw)
    median = float(np.median(ordered))
    values[missing] = median
    ranks = (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / (
        2 * ordered.size
    ) - 0.5
    trim = ordered.size // 100
    scaled = (values - median) / (ordered[-1 - trim] - ordered[trim] or ordered[-1] - ordered[0])

    position = np.linspace(-1, 1, THUMBNAIL_SIZE)
    centrality = np.abs(position).mean() - np.abs(position)
    ground_slope = np.tanh(100 * (scaled[42:] - scaled[40:-2])) * ~(missing[42:] | missing[40:-2])
    layout_score = 8.4 * np.mean(ranks.mean(axis=1) * position) + 3.9 * ground_slope.mean()
    has_mask = mask is not None and bool(mask.any()) and not mask.all()
    if mask is not None and has_mask:
        object_score = 3.5 * _measure_outline_step(scaled, mask) + 2.4 * (
            ranks[mask].mean() - ranks[~mask].mean()
        )
    else:
        object_score = np.mean((36 * ranks.mean(axis=0) + 20 * ranks.mean(axis=1)) * centrality)
    is_metric = (
        100 <= median <= 30_000 if depth.dtype == np.uint16 else 0 < median <= 20 or 300 <= median <= 30_000
    )
    return Evidence(float(layout_score), float(object_score), has_mask, False, is_raw, is_raw and is_metric)


def decide_encoding(
    evidence: Sequence[Evidence], hint: DepthEncoding | None = None, prior: DepthEncoding | None = None
) -> Decision:
    """One encoding for files of one format. `prior` is the encoding of similar files elsewhere."""
    informative = [one for one in evidence if not one.is_flat]
    if not informative:
        return Decision(hint or prior or "distance", "every sampled map is flat")
    total = combine_scores(informative)
    has_masks = 2 * sum(one.has_mask for one in informative) >= len(informative)
    is_metric = 2 * sum(one.has_metric_range for one in informative) >= len(informative)
    source = "masks and depth gradients" if has_masks else "depth gradients"

    def describe_votes(encoding: DepthEncoding) -> str:
        count = sum(one.score * _get_sign(encoding) > 0 for one in informative)
        return f"{source} indicate {encoding} in {count} of {len(informative)} sampled maps"

    layout_score = float(np.mean([one.layout_score for one in informative]))
    object_score = float(np.mean([one.object_score for one in informative]))
    if hint or is_metric:
        stated = hint or prior or "distance"
        if hint:
            reason = f"the directory or file name indicates {hint}"
        elif stated == "distance":
            reason = "the values are raw, in the range of metres or millimetres"
        else:
            reason = "the model's training set has this format"
        # Masks alone contradict nothing: a pothole is farther than the road.
        opposite = -_get_sign(stated)
        if has_masks and opposite * total > _MIN_CONTRADICTING_SCORE and opposite * layout_score > 1:
            return Decision(stated, f"{reason}, but {describe_votes(_get_encoding(total))}", True)
        return Decision(stated, reason)
    if prior is None and informative[0].is_raw:
        prior = "distance"
    encoding = _get_encoding(total + (_get_sign(prior) * _PRIOR_SCORE if prior else 0))
    if prior:
        return Decision(encoding, describe_votes(encoding))
    if has_masks and layout_score * object_score < 0 and min(abs(layout_score), abs(object_score)) > 1.5:
        reason = (
            f"masks indicate {_get_encoding(object_score)}, but depth gradients {_get_encoding(layout_score)}"
        )
        return Decision(encoding, reason, True)
    is_weak = abs(total) < _MIN_DECISIVE_SCORE or abs(layout_score + object_score) < _MIN_DECISIVE_SCORE / 2
    return Decision(encoding, describe_votes(encoding) + (", and only weakly" if is_weak else ""), is_weak)


def combine_scores(evidence: Sequence[Evidence]) -> float:
    mean_score = float(np.mean([one.score for one in evidence]))
    return mean_score * min(len(evidence), _MAX_INDEPENDENT_COUNT) ** 0.5


def has_both_polarities(evidence: Sequence[Evidence]) -> bool:
    """Whether enough maps confidently oppose the majority to justify reading every map."""
    labelled = [one for one in evidence if one.has_mask and not one.has_metric_range]
    counts = (
        sum(sign * one.score > 2 and sign * one.object_score > 1 for one in labelled) for sign in (1, -1)
    )
    return min(counts) >= max(2, len(labelled) / 16)


def segment_encodings(scores: Sequence[float], shapes: Sequence[tuple[int, int]]) -> list[DepthEncoding]:
    """An encoding for each file, in name order, of a set that mixes both.

    Concatenated datasets give long runs of one encoding, and shuffled ones may do when sorted by shape.
    A two-state hidden Markov model is fitted to each order, and each file takes its posterior state.
    """
    own_scores = np.array(scores)
    orders = np.arange(len(scores)), np.lexsort(np.transpose(shapes))
    switch_probabilities = np.array([1 / len(scores), 0.01, 0.03, 0.1, 0.25, 0.5])
    fits = [_filter_states(own_scores[order], switch_probabilities) for order in orders]
    log_likelihoods = np.array([fit[1] for fit in fits])
    # A few unusual scenes must not split a uniform set.
    uniform_log_likelihood = -min(np.logaddexp(0, sign * own_scores).sum() for sign in (1, -1))
    if log_likelihoods.max() - uniform_log_likelihood < 2 + 0.02 * len(scores):
        return [_get_encoding(sum(scores))] * len(scores)
    order_index, column = divmod(int(log_likelihoods.argmax()), len(switch_probabilities))
    order = orders[order_index]
    backward = _filter_states(own_scores[order][::-1], switch_probabilities)[0][::-1]
    own_scores[order] += (fits[order_index][0] + backward)[:, column]
    return [_get_encoding(score) for score in own_scores]


def _filter_states(scores: np.ndarray, switch_probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each switch probability: the log-odds that earlier files give each file, and the log-likelihood."""
    belief, log_likelihood, priors = np.full_like(switch_probabilities, 0.5), 0 * switch_probabilities, []
    for likelihood in 1 / (1 + np.exp(-scores)):
        priors.append(np.log(belief / (1 - belief)))
        marginal = belief * likelihood + (1 - belief) * (1 - likelihood)
        log_likelihood += np.log(marginal)
        belief = belief * likelihood / marginal
        belief += switch_probabilities * (1 - 2 * belief)
    return np.array(priors), log_likelihood


def _measure_outline_step(scaled: np.ndarray, mask: np.ndarray) -> float:
    """From -1 to 1: how consistently values are larger just inside the outline than just outside it."""
    inside, window = mask.astype(np.float32), (7, 7)
    fraction = cv2.blur(inside, window)
    on_outline = (fraction > 0.01) & (fraction < 0.99) & (cv2.Laplacian(inside, -1) != 0)
    inner, outer = (cv2.blur(scaled * weight, window)[on_outline] for weight in (inside, 1 - inside))
    steps = inner / fraction[on_outline] - outer / (1 - fraction[on_outline])
    return float(np.tanh(20 * steps).mean())


def _get_sign(encoding: DepthEncoding) -> int:
    return 1 if encoding == "inverse_depth" else -1


def _get_encoding(score: float) -> DepthEncoding:
    return "inverse_depth" if score > 0 else "distance"
