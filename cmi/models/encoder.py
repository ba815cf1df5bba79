"""A timm backbone as four feature maps."""

from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmi.errors import UserError

STAGES = 4


class Encoder(nn.Module):
    """Takes images in [0, 1] and normalises them as its pretraining did."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, channels: int, size: int, pretrained: bool, frozen: float) -> None:
        super().__init__()
        self.backbone = _create(name, channels, size, pretrained)
        self.widths: list[int] = self.backbone.feature_info.channels()
        self.channels_come_last = getattr(self.backbone, "output_fmt", "NCHW") == "NHWC"
        self.is_flat = _is_flat(self.backbone)
        self.side = _whole_patches(self.backbone, size)
        weights = list(self.backbone.parameters())
        for weight in weights[: round(frozen * len(weights))]:
            weight.requires_grad = False
        for statistic in ("mean", "std"):
            values = torch.tensor(self.backbone.pretrained_cfg[statistic])
            if len(values) != channels:
                values = values.mean().expand(channels)
            self.register_buffer(statistic, values.reshape(1, channels, 1, 1).clone())

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.is_flat and images.shape[-1] != self.side:
            images = F.interpolate(images, self.side, mode="bilinear")
        normalised = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        stages = self.backbone(normalised)
        if self.is_flat:
            # A transformer's blocks leave a few positions far larger than the rest.
            return [F.layer_norm(s.movedim(1, 3), s.shape[1:2]).movedim(3, 1) for s in stages]
        return [stage.permute(0, 3, 1, 2) for stage in stages] if self.channels_come_last else stages


def _is_flat(backbone: Any) -> bool:
    """Whether all stages have one resolution, as in a plain vision transformer."""
    return len({stage["reduction"] for stage in backbone.feature_info.info}) == 1


def _whole_patches(backbone: Any, size: int) -> int:
    """A transformer would drop the edge that fills no patch, and its maps would then not line up."""
    patch = backbone.feature_info.info[0]["reduction"] if _is_flat(backbone) else 1
    return -(-size // patch) * patch


def _create(name: str, channels: int, size: int, pretrained: bool) -> Any:
    if not timm.is_model(name):
        raise UserError(f"timm has no model {name}. Choose a backbone from timm.list_models().")
    try:
        published = timm.get_pretrained_cfg(name)
        options: dict[str, Any] = {"img_size": size} if published and published.fixed_input_size else {}
        options |= {"features_only": True, "in_chans": channels}
        backbone: Any = timm.create_model(name, pretrained, **options)
        stages = len(backbone.feature_info.info)
        if stages < STAGES:
            raise UserError(f"The backbone {name} has {stages} stages. Choose one with {STAGES} or more.")
        apart = stages // STAGES if _is_flat(backbone) else 1
        wanted = tuple(range(stages - 1, -1, -apart))[:STAGES][::-1]
        side = _whole_patches(backbone, size)
        if tuple(backbone.feature_info.out_indices) != wanted or side != size:
            options |= {"img_size": side} if "img_size" in options else {}
            backbone = timm.create_model(name, pretrained, out_indices=wanted, **options)
        return backbone
    except OSError as error:
        raise UserError(
            f"The weights of {name} could not be downloaded from huggingface.co ({type(error).__name__}). "
            "Connect once so that they are cached, or set model.pretrained=false."
        ) from None
    except (RuntimeError, AssertionError, TypeError) as error:
        raise UserError(f"timm cannot make {name} as a backbone for {size} px: {error}") from None
