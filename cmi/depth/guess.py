"""A first guess at the disparity of an RGB-NIR pair, which has no weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmi.models.filters import differences, local_mean

_SHARPNESS = 30


class Guess(nn.Module):
    """Matches the directions of edges, which the two spectra share even where dark and bright swap."""

    def __init__(self, reach: int) -> None:
        super().__init__()
        self.reach = reach

    @torch.no_grad()
    def forward(self, rgb: Tensor, nir: Tensor) -> Tensor:
        """N × 2 × H × W: both views' disparities, as shares of the width."""
        with torch.autocast(rgb.device.type, enabled=False):
            left, right = edge_directions(rgb), edge_directions(nir)
            views = self._volume(left, right, -1), self._volume(right, left, 1)
            shares = torch.arange(self.reach + 1, device=rgb.device).view(1, -1, 1, 1) / rgb.shape[-1]
            chances = ((_SHARPNESS * _gathered(one)).softmax(dim=1) for one in views)
            return torch.stack([(chance * shares).sum(dim=1) for chance in chances], dim=1)

    def _volume(self, own: Tensor, other: Tensor, sign: int) -> Tensor:
        """A shift at a time. At full size, products of whole rows would take gigabytes."""
        padded = F.pad(other, (self.reach, self.reach))
        shifted = (
            padded.narrow(3, self.reach + sign * shift, own.shape[3]) for shift in range(self.reach + 1)
        )
        return torch.stack([(own * one).sum(dim=1) for one in shifted], dim=1)


def _gathered(volume: Tensor) -> Tensor:
    """Its means over windows of 10, 20 and 40 pixels, added. A faint pattern shows only in wide ones."""
    total, coarse = torch.zeros_like(volume), volume
    for _ in range(3):
        coarse = local_mean(F.avg_pool2d(coarse, 2), 5)
        total += F.interpolate(coarse, volume.shape[-2:], mode="bilinear")
    return total


def edge_directions(images: Tensor) -> Tensor:
    """N × 2 × H × W: gradients at twice their angle, so that opposite ones agree, no longer than one."""
    across, down = differences(images)
    energy = (across.square() + down.square()).sum(dim=1, keepdim=True)
    doubled = torch.stack(
        [(across.square() - down.square()).sum(dim=1), 2 * (across * down).sum(dim=1)], dim=1
    )
    return doubled / (energy + 0.1 * energy.mean(dim=(2, 3), keepdim=True) + 1e-9)
