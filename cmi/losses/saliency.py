"""The loss on the maps."""

import torch.nn.functional as F
from torch import Tensor

from cmi.config.training import LossConfig
from cmi.models.filters import local_mean

# The reach of the boundary weight, as a share of the image's side. F3Net's is 15 pixels of 352.
_REACH = 15 / 352


def map_losses(logits: Tensor, mask: Tensor, config: LossConfig) -> Tensor:
    """N × outputs: each image's mean binary cross-entropy for each output, plus its weighted IoU loss.

    A second channel of `mask` says which pixels have a label. The others count for nothing.
    """
    mask, known = mask[:, :1], mask[:, 1:]
    weights = 1 + config.boundary_weight * _nearness_to_an_edge(mask) if config.boundary_weight else None
    if known.shape[1]:
        weights = known if weights is None else weights * known

    def total(values: Tensor) -> Tensor:
        return (values if weights is None else values * weights).sum((2, 3))

    area = mask[0].numel() if weights is None else weights.sum((2, 3)).clamp(min=1)
    losses = (
        total(F.binary_cross_entropy_with_logits(logits, mask.expand_as(logits), reduction="none")) / area
    )
    if not config.iou_weight:
        return losses
    predicted = logits.sigmoid()
    shared = total(predicted * mask)
    union = total(predicted) + total(mask) - shared
    # One pixel more on both sides gives an empty mask a finite loss.
    return losses + config.iou_weight * (1 - (shared + 1) / (union + 1))


def _nearness_to_an_edge(mask: Tensor) -> Tensor:
    """How much each pixel differs from the mean of its surroundings (Wei et al., AAAI 2020)."""
    reach = round(_REACH * mask.shape[-1])
    return (local_mean(mask, 2 * reach + 1) - mask).abs()
