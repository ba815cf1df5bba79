"""The tasks that train CMINet."""

import math

import torch
from torch import Tensor

from cmi import evaluation
from cmi.config import Config
from cmi.data.augment import DARKENING_DRAWS, DRAWS, Images, augment, darken
from cmi.data.batches import Pass
from cmi.losses import mi
from cmi.losses.saliency import map_losses
from cmi.losses.scribble import scribble_losses
from cmi.models.cminet import CMINet
from cmi.models.encoder import STAGES
from cmi.remote import AnyPath
from cmi.training.task import Task, summed
from cmi.training.team import Team
from cmi.training.tuning import computing_in


class AugmentedTask(Task):
    """A sample's first random values are the augmentation's, and its last ones the darkening's."""

    scoring = evaluation

    def __init__(self, config: Config, shards: AnyPath) -> None:
        super().__init__(config, shards)
        self.draws = DRAWS + (DARKENING_DRAWS if config.augment.darkening else 0)

    def augment_batch(self, batch: Pass) -> Images:
        config = self.config.augment
        rgb, second, label = augment(batch.parts, batch.draws[:, :DRAWS], config)
        # A stereo pair has no depth to fall back on.
        if config.darkening and self.config.second == "depth":
            rgb = darken(rgb, batch.draws[:, -DARKENING_DRAWS:], config.darkening)
        return rgb, second, label


class SaliencyTask(AugmentedTask):
    """On masks or polygons, from depth or from two views."""

    def __init__(self, config: Config, shards: AnyPath) -> None:
        super().__init__(config, shards)
        self._samples_embeddings = config.loss.mi_form == "released" and config.model.embedding_size > 0
        self._noise_count = 2 * STAGES * config.model.latent_dim if self._samples_embeddings else 0
        self.draws += self._noise_count
        # A tensor, so that trials with different values of λ share their compiled kernels.
        self.mi_weight = torch.tensor(config.loss.mi_weight)

    def move_to(self, device: torch.device) -> None:
        self.mi_weight = self.mi_weight.to(device)

    def compute_loss(
        self, model: CMINet, batch: Pass, progress: Tensor, team: Team, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        rgb, second, mask = self.augment_batch(batch)
        noise = None
        if self._samples_embeddings:
            uniform = batch.draws[:, DRAWS : DRAWS + self._noise_count]
            uniform = uniform.unflatten(1, (2, STAGES, -1)).clamp(-0.999999, 0.999999)
            noise = math.sqrt(2) * uniform.erfinv()
        with computing_in(dtype, rgb.device):
            logits, embeddings, gaussians = model(rgb, second, noise)

        # One small exchange makes the loss blind to how the batch is divided.
        loss = self.config.loss
        parts = [map_losses(logits, mask, loss), embeddings, gaussians]
        by_output, embeddings, gaussians = team.whole_batch(parts, batch.total)
        terms = dict(zip(model.outputs, by_output.mean(dim=0), strict=True))
        weights = dict(zip(("final", "fused", "rgb", "depth"), loss.output_weights, strict=True))
        total = torch.stack([weights[name] * term for name, term in terms.items()]).sum()
        if embeddings.numel():
            terms |= self._mi_terms(model, embeddings, gaussians)
            total = total + self.mi_weight * terms["mi"]
        if "critic" in terms:
            # This adds the gradient and not the value. Every worker has the critics' whole gradient.
            total = total + (terms["critic"] - terms["critic"].detach()) / team.size
        return terms | {"total": total}

    def _mi_terms(self, model: CMINet, embeddings: Tensor, gaussians: Tensor) -> dict[str, Tensor]:
        loss = self.config.loss
        if loss.mi_form == "released":
            return {"mi": mi.released(embeddings, gaussians)}
        terms = {"mi": mi.shortfall(embeddings, loss.spread_floor) + mi.cosine(embeddings)}
        if loss.mi_form == "club":
            bound, terms["critic"] = model.club(embeddings)
            terms["mi"] = terms["mi"] + bound
        return terms


class ScribbleTask(AugmentedTask):
    def compute_loss(
        self, model: CMINet, batch: Pass, progress: Tensor, team: Team, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        rgb, depth, strokes = self.augment_batch(batch)
        with computing_in(dtype, rgb.device):
            logits = model(rgb, depth).logits
        return summed(
            scribble_losses(logits, rgb, depth, strokes, self.config.scribble, progress),
            team,
            batch.total,
        )
