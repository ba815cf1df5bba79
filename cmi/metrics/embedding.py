"""How distinct the two modalities' embeddings are, and whether they vary at all."""

import numpy as np
from scipy.spatial import KDTree
from scipy.special import digamma

NEIGHBOURS = 3


def embedding_statistics(embeddings: np.ndarray) -> dict[str, float]:
    """From N × 2 × K: mean absolute cosine, each side's spread and effective rank, and their MI."""
    if embeddings.size == 0:
        return {}
    rgb, depth = embeddings.astype(np.float64).swapaxes(0, 1)
    lengths = np.linalg.norm(rgb, axis=1) * np.linalg.norm(depth, axis=1)
    statistics = {
        "cosine": float(np.mean(np.abs((rgb * depth).sum(axis=1)) / np.maximum(lengths, 1e-12))),
        "spread_rgb": float(rgb.std(axis=0).mean()),
        "spread_depth": float(depth.std(axis=0).mean()),
        "effective_rank_rgb": compute_effective_rank(rgb),
        "effective_rank_depth": compute_effective_rank(depth),
    }
    if len(rgb) > 2 * NEIGHBOURS:
        statistics["mutual_information"] = mutual_information(rgb, depth)
    return statistics


def compute_effective_rank(embeddings: np.ndarray) -> float:
    """From N × K: the exponential of the entropy of the centred matrix's normalised singular values.

    It is K where all directions vary equally, 1 where only one does, and 0 for constant embeddings.
    """
    singular_values = np.linalg.svd(embeddings - embeddings.mean(axis=0), compute_uv=False)
    singular_values = singular_values[singular_values > 1e-9]
    weights = singular_values / singular_values.sum()
    return float(np.exp(-weights @ np.log(weights))) if weights.size else 0.0


def mutual_information(first: np.ndarray, second: np.ndarray) -> float:
    """In nats, by the nearest-neighbour estimator of Kraskov, Stögbauer and Grassberger.

    No form of the MI term trains on it. It reads low when the samples are few for their size.
    """
    # The estimator needs distinct points. At this scale the noise also drowns collapsed embeddings.
    random = np.random.default_rng(0)
    sides = [side + random.normal(scale=1e-3, size=side.shape) for side in (first, second)]
    sides = [side / side.std(axis=0) for side in sides]
    joint = np.hstack(sides)
    radius = np.nextafter(KDTree(joint).query(joint, NEIGHBOURS + 1, p=np.inf)[0][:, -1], 0)
    within = [KDTree(side).query_ball_point(side, radius, p=np.inf, return_length=True) for side in sides]
    return float(digamma(NEIGHBOURS) + digamma(len(joint)) - digamma(within).sum(axis=0).mean())
