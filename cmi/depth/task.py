"""RGB-NIR stereo as a task of the training loop."""

import torch
from torch import Tensor

from cmi.data.batches import Pass
from cmi.depth import evaluation
from cmi.depth.losses import pair_losses, straying
from cmi.depth.networks import CrossSpectral, normalise
from cmi.depth.pairs import PairReader
from cmi.training.task import Task, summed
from cmi.training.team import Team
from cmi.training.tuning import computing_in

_GUIDANCE = 30


class CrossSpectralTask(Task):
    reader = PairReader
    scoring = evaluation

    def compute_loss(
        self, model: CrossSpectral, batch: Pass, progress: Tensor, team: Team, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        left, right, camera, maps = batch.parts
        (rgb, rgb_factor), (nir, nir_factor) = normalise(left), normalise(right)
        exposure = (camera[:, 1] / camera[:, 0]).view(-1, 1, 1, 1) * nir_factor / rgb_factor
        with computing_in(dtype, rgb.device):
            prediction = model(rgb, nir, camera[:, 2:])
        config = self.config.rgb_nir
        materials = None
        if maps.numel():
            # Until plain_start, every pixel counts as the first, common material.
            common = (torch.arange(maps.shape[2], device=maps.device) == 0).view(-1, 1, 1)
            materials = torch.where(progress >= config.plain_start, maps / 255, common.float())
        terms = pair_losses(prediction, rgb, nir, exposure, materials, config)
        if prediction.guess is not None:
            # Alignment has a gradient only within a pixel or two of the truth, so the guess leads there.
            terms["guess"] = _GUIDANCE * (1 - 2 * progress).clamp(min=0) * straying(prediction)
        return summed(terms, team, batch.total)
