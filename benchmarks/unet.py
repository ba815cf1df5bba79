"""The baseline: segmentation_models_pytorch's U-Net, with depth as a fourth channel."""

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn

from cmi.models.cminet import Output
from cmi.training.saliency import SaliencyTask


class UNet(nn.Module):
    outputs = ("final",)

    def __init__(self, backbone: str, pretrained: bool) -> None:
        super().__init__()
        weights = True if pretrained else None
        self.network = smp.Unet(f"tu-{backbone}", encoder_weights=weights, in_channels=4)

    def forward(self, rgb: Tensor, depth: Tensor, noise: Tensor | None = None) -> Output:
        images = ((torch.cat([rgb, depth], dim=1) - 0.45) / 0.226).contiguous(
            memory_format=torch.channels_last
        )
        no_embeddings = rgb.new_zeros(len(rgb), 2, 1, 0)
        return Output(self.network(images).float(), no_embeddings, no_embeddings)


class UNetTask(SaliencyTask):
    """cmi's loader, augmentation, loss, step and scores around the U-Net."""

    def build_model(self) -> UNet:
        return UNet(self.config.model.backbone, pretrained=False)
