"""Disparity from two views, by a cost volume that is trained with the network around it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmi.models.filters import local_mean

FEATURES = 16
_WINDOW = 5


def correlate(reference: Tensor, other: Tensor, low: int, high: int) -> Tensor:
    """N × shifts × H × W: each position's product with the one `low` to `high` columns on in `other`.

    One matrix product gives all pairs within a row. Read with rows one longer, its diagonals are columns.
    """
    width, span = reference.shape[-1], high - low
    products = reference.permute(0, 2, 3, 1) @ F.pad(other, (-low, high)).transpose(1, 2)
    skewed = F.pad(products.flatten(2), (0, width)).unflatten(2, (width, width + span + 1))
    return skewed[..., : span + 1].contiguous().permute(0, 3, 1, 2)


class StereoDepth(nn.Module):
    """From a right and a left view to a map like normalised depth, with near bright.

    Both views pass through one small encoder. The saliency encoders' features are too coarse, and too
    alike within an object, to show shifts of a pixel or two.
    """

    def __init__(self, size: int, reach: float, rise: float) -> None:
        super().__init__()
        # The features have half the images' size.
        self.reach, self.rise = math.ceil(reach * size / 2), math.ceil(rise * size / 2)
        self.matching = nn.Conv2d(3, FEATURES, 6, 2, 2, bias=False)
        self.log_sharpness = nn.Parameter(torch.tensor(3.5))

    def forward(self, right: Tensor, left: Tensor) -> Tensor:
        with torch.autocast(right.device.type, enabled=False):
            disparity = self.disparity(right, left)
            # Cameras converge at any distance, so only differences within an image mean something.
            centred = disparity - disparity.mean(dim=(2, 3), keepdim=True)
            spread = (centred.square().mean(dim=(2, 3), keepdim=True) + 0.25).sqrt()
            return F.interpolate((centred / spread).sigmoid(), right.shape[-2:], mode="bilinear")

    def disparity(self, right: Tensor, left: Tensor) -> Tensor:
        """In pixels, at half size: how far right of its place in the right view a point is in the left."""
        reference, other = self._features(right), F.pad(self._features(left), (0, 0, self.rise, self.rise))
        height, shifts = reference.shape[2], 2 * self.reach + 1
        volumes = [
            correlate(reference, other[:, :, row : row + height], -self.reach, self.reach)
            for row in range(2 * self.rise + 1)
        ]
        volume = local_mean(torch.cat(volumes, dim=1), _WINDOW).unflatten(1, (-1, shifts))
        sharpness = self.log_sharpness.exp()
        # The vertical offset changes slowly across an image, so wide regions settle it together.
        best = volume.amax(dim=2)
        regional = F.interpolate(local_mean(F.avg_pool2d(best, 4), _WINDOW), best.shape[-2:], mode="bilinear")
        by_shift = (volume * (sharpness * regional).softmax(dim=1).unsqueeze(2)).sum(dim=1)
        offsets = torch.arange(-self.reach, self.reach + 1, device=right.device).view(1, -1, 1, 1)
        return 2 * ((sharpness * by_shift).softmax(dim=1) * offsets).sum(dim=1, keepdim=True)

    def _features(self, images: Tensor) -> Tensor:
        """Of band-passed images, so that exposure does not matter and half a step's shift matters little."""
        features = self.matching(local_mean(images, 3) - local_mean(images, 9))
        return features * (features.square().sum(dim=1, keepdim=True) + 1e-5).rsqrt()
