"""CMINet (Zhang et al., ICCV 2021) and its ablations, as docs/model.md reads the paper."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from cmi.config import Config
from cmi.data.preprocess import DEPTH_MAX
from cmi.losses.mi import Club
from cmi.models.blocks import DenseASPP, DualAttention, Embedding, conv_block, reducer
from cmi.models.cost_volume import StereoDepth
from cmi.models.encoder import STAGES, Encoder
from cmi.models.filters import resized

STRIDE = 4


class Output(NamedTuple):
    logits: Tensor
    """N × outputs × H × W, in the order of `CMINet.outputs`. The first is the prediction."""
    embeddings: Tensor
    """N × 2 × 4 × K: RGB then depth, by stage. K is zero in a network without embeddings."""
    gaussians: Tensor
    """Likewise, the means and log deviations that the released MI term draws its embeddings from."""


class Stream(nn.Module):
    """All that belongs to one modality."""

    def __init__(self, backbone: str, channels: int, config: Config, pretrained: bool, frozen: float) -> None:
        super().__init__()
        model = config.model
        frozen *= model.pretrained  # Random weights are not worth keeping.
        self.encoder = Encoder(backbone, channels, config.data.size, pretrained, frozen)
        factors = (4, 2, 1, 1) if self.encoder.is_flat else (1,) * STAGES
        self.reducers = nn.ModuleList(
            reducer(width, model.channels, factor)
            for width, factor in zip(self.encoder.widths, factors, strict=True)
        )
        numbers = model.embedding_size * (2 if config.loss.mi_form == "released" else 1)
        self.embedders = nn.ModuleList(
            Embedding(model.channels, numbers, model.embedding == "conv")
            for _ in range(STAGES if numbers else 0)
        )
        self.width = STAGES * model.channels + model.embedding_size
        self.decoder = DenseASPP(self.width, model.aspp_growth)
        if model.streams == "both":
            self.attention = DualAttention(self.width, model.attention_pool, model.embedding_size)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The four stages' features joined at stride 4, and their embeddings."""
        size = [-(-side // STRIDE) for side in images.shape[-2:]]
        stages = [reduce(stage) for reduce, stage in zip(self.reducers, self.encoder(images), strict=True)]
        features = torch.cat([resized(stage, size) for stage in stages], dim=1)
        if not self.embedders:
            return features, images.new_zeros(images.shape[0], STAGES, 0)
        embeddings = [embed(stage) for embed, stage in zip(self.embedders, stages, strict=True)]
        return features, torch.stack(embeddings, dim=1)


class CMINet(nn.Module):
    def __init__(self, config: Config, *, pretrained: bool = False) -> None:
        super().__init__()
        model = config.model
        self.streams = model.streams
        self.samples_embeddings = config.loss.mi_form == "released"
        self.rgb = Stream(model.backbone, 3, config, pretrained, model.frozen)
        self.outputs: tuple[str, ...] = ("final",)
        if model.streams == "joined":
            self.join = nn.Conv2d(4, 3, 3, padding=1)
            # The pretrained encoder starts out seeing the photo, tinted by depth.
            with torch.no_grad():
                self.join.weight.zero_()[:, :, 1, 1] = torch.cat(
                    [0.75 * torch.eye(3), torch.full((3, 1), 0.25)], 1
                )
                self.join.get_parameter("bias").zero_()
        self.stereo = None
        if config.second == "left":
            self.stereo = StereoDepth(config.data.size, config.stereo.reach, config.stereo.rise)
        if config.task == "scribble":
            self.outputs = ("final", "coarse", "edge")
            self.edge = nn.Sequential(conv_block(self.rgb.width, 16), nn.Conv2d(16, 1, 1))
            self.refine = nn.Sequential(
                nn.Conv2d(2, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1)
            )
        if model.streams != "both":
            return

        self.depth = Stream(model.depth_backbone or model.backbone, 1, config, pretrained, model.depth_frozen)
        self.fusion = DenseASPP(2 * self.rgb.width, model.aspp_growth)
        self.outputs = ("final", "rgb", "depth")
        if model.output == "merged":
            self.outputs = ("final", "fused", "rgb", "depth")
            self.merge = nn.Conv2d(3, 1, 3)
            # As the mean of its three inputs, the final output is useful from the first step.
            with torch.no_grad():
                self.merge.weight.zero_()[:, :, 1, 1] = 1 / 3
        if config.loss.mi_form == "club" and model.embedding_size:
            # Only the loss calls it. It lives here to be optimised, shared and saved with the rest.
            self.club = Club(STAGES, model.embedding_size)

    def forward(self, rgb: Tensor, second: Tensor, noise: Tensor | None = None) -> Output:
        """Takes photos and their depth maps or left views, as N × C × H × W in [0, 1].

        `noise`, shaped like the embeddings, is for training with the released MI term.
        """
        size = list(rgb.shape[-2:])
        depth = self.stereo(rgb, second) if self.stereo else second
        if self.streams != "both":
            features, nothing = self.rgb(
                self.join(torch.cat([rgb, depth], 1)) if self.streams == "joined" else rgb
            )
            nothing = torch.stack([nothing, nothing], dim=1)
            logits = self.rgb.decoder(features).float()
            if "edge" in self.outputs:
                both = torch.cat([logits, self.edge(features).float()], dim=1)
                logits = torch.cat([logits + self.refine(both), both], dim=1)
            return Output(resized(logits, size), nothing, nothing)

        rgb_features, rgb_embeddings = self.rgb(rgb)
        depth_features, depth_embeddings = self.depth(depth)
        embeddings = torch.stack([rgb_embeddings, depth_embeddings], dim=1)
        gaussians = embeddings[..., :0]
        if self.samples_embeddings:
            gaussians = embeddings.tanh()
            mean, log_deviation = gaussians.chunk(2, dim=-1)
            embeddings = mean if noise is None else mean + log_deviation.exp() * noise
        refined_rgb = _tile(embeddings[:, 0, -1], onto=depth_features)
        refined_depth = _tile(embeddings[:, 1, -1], onto=rgb_features)

        attended = torch.cat([self.rgb.attention(refined_rgb), self.depth.attention(refined_depth)], dim=1)
        maps = [self.fusion(attended), self.rgb.decoder(refined_rgb), self.depth.decoder(refined_depth)]
        with torch.autocast(rgb.device.type, enabled=False):
            logits = torch.cat(maps, dim=1).float()
            if "fused" in self.outputs:
                logits = torch.cat([self.merge(_repeat_edges(logits)), logits], dim=1)
        return Output(resized(logits, size), embeddings, gaussians)


def as_input(images: Tensor) -> Tensor:
    """Stacked 8-bit photos or 16-bit depth maps, as CMINet takes them."""
    if images.ndim == 4:
        return images.permute(0, 3, 1, 2).float() / 255
    return images.unsqueeze(1).float() / DEPTH_MAX


def _repeat_edges(maps: Tensor) -> Tensor:
    """Replication padding, whose built-in backward pass fails under torch.compile in channels-last."""
    for side in (2, 3):
        maps = torch.cat([maps.narrow(side, 0, 1), maps, maps.narrow(side, -1, 1)], dim=side)
    return maps


def _tile(embedding: Tensor, onto: Tensor) -> Tensor:
    if embedding.shape[1] == 0:
        return onto
    tiled = embedding.to(onto.dtype)[:, :, None, None].expand(-1, -1, *onto.shape[-2:])
    return torch.cat([onto, tiled.contiguous(memory_format=torch.channels_last)], dim=1)
