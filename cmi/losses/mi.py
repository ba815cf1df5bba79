"""The MI term, in several forms. docs/mi.md compares them.

Each takes the embeddings of all workers' images, N × 2 × stages × K, and sums over stages.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HIDDEN = 32


def released(embeddings: Tensor, gaussians: Tensor) -> Tensor:
    """The loss that the paper's authors released, with both of its parts averaged over images.

    `embeddings` are samples, and `gaussians` their means followed by their log deviations.
    """
    mean, log_deviation = gaussians.chunk(2, dim=-1)
    targets = embeddings.flip(1).sigmoid().detach()
    cross_entropy = F.binary_cross_entropy_with_logits(embeddings, targets, reduction="none")
    variance = (2 * log_deviation).exp()
    # The logarithms of the two directions' divergences cancel.
    divergence = ((variance + (mean - mean.flip(1)) ** 2) / variance.flip(1) - 1) / 2
    return (cross_entropy - divergence).mean(dim=0).sum()


def cosine(embeddings: Tensor) -> Tensor:
    """The paper's own measure of redundancy, squared so that it lets go once the angle is right."""
    return F.cosine_similarity(embeddings[:, 0], embeddings[:, 1], dim=-1).square().mean(dim=0).sum()


def shortfall(embeddings: Tensor, floor: float) -> Tensor:
    """What each dimension's deviation across images lacks of `floor`.

    A constant shares information with nothing, so without this any penalty is drawn to constants.
    """
    return F.relu(floor - _deviation(embeddings)).mean(dim=(0, 2)).sum()


class Club(nn.Module):
    """The contrastive log-ratio upper bound on mutual information (Cheng et al., ICML 2020).

    For each stage, a small critic learns a Gaussian over the depth embedding given the RGB one.
    The bound is how much likelier it finds an image's own depth embedding than other images'.
    """

    def __init__(self, stages: int, latent_dim: int) -> None:
        super().__init__()
        self.critics = nn.ModuleList(
            nn.Sequential(nn.Linear(latent_dim, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 2 * latent_dim))
            for _ in range(stages)
        )

    def forward(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The bound, which trains only the embeddings, and the misfit, which trains only the critics."""
        # Standardised, so that shrinking the embeddings gains nothing.
        rgb, depth = _standardise(embeddings).permute(1, 2, 0, 3)
        bounds, misfits = [], []
        for critic, given, target in zip(self.critics, rgb, depth, strict=True):
            fixed = {name: weight.detach() for name, weight in critic.named_parameters()}
            surprise = _surprise(torch.func.functional_call(critic, fixed, given), target)
            # Below zero the critic has fallen behind, and pushing on would only exploit that.
            bounds.append(F.relu(surprise.mean() - surprise.diagonal().mean()))
            misfits.append(_surprise(critic(given.detach()), target.detach()).diagonal().mean())
        return torch.stack(bounds).sum(), torch.stack(misfits).sum()


def _surprise(gaussians: Tensor, targets: Tensor) -> Tensor:
    """N × N: the negative log-likelihood of every target under every Gaussian, for each dimension."""
    mean, log_variance = gaussians[:, None].chunk(2, dim=-1)
    log_variance = 2 * log_variance.tanh()
    return ((targets - mean) ** 2 / log_variance.exp() + log_variance).mean(dim=-1) / 2


def _deviation(embeddings: Tensor) -> Tensor:
    return (embeddings.var(dim=0) + 1e-6).sqrt()


def _standardise(embeddings: Tensor) -> Tensor:
    return (embeddings - embeddings.mean(dim=0)) / _deviation(embeddings)
