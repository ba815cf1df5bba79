import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence

from cmi.config.training import LossConfig
from cmi.losses import mi
from cmi.losses.saliency import map_losses


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_only_collapsed_embeddings_fall_short():
    constant = torch.zeros(64, 2, 4, 6, requires_grad=True)
    cost = mi.shortfall(constant, 0.5)
    assert cost.item() == pytest.approx(4 * 0.5, abs=0.01)
    assert mi.shortfall(torch.randn(64, 2, 4, 6), 0.5) == 0
    (cost + mi.cosine(constant) + sum(mi.Club(4, 6)(constant))).backward()
    assert constant.grad.isfinite().all()


def test_cosine_is_one_a_stage_for_parallel_embeddings_and_zero_at_right_angles():
    one = torch.randn(8, 1, 4, 6)
    assert mi.cosine(torch.cat([one, -2 * one], dim=1)).item() == pytest.approx(4)
    assert mi.cosine(torch.eye(2, 6)[None, :, None]) == 0


def test_the_released_form_follows_its_definition_for_any_batch_size():
    samples, gaussians = torch.randn(5, 2, 4, 6), torch.randn(5, 2, 4, 12).tanh()
    a, g = (Normal(gaussians[:, side, :, :6], gaussians[:, side, :, 6:].exp()) for side in (0, 1))
    p, q = samples.sigmoid().unbind(1)
    entropies = F.binary_cross_entropy(p, q, reduction="sum") + F.binary_cross_entropy(q, p, reduction="sum")
    expected = (entropies - (kl_divergence(a, g) + kl_divergence(g, a)).sum()) / 5
    torch.testing.assert_close(mi.released(samples, gaussians), expected)
    torch.testing.assert_close(
        mi.released(samples.repeat(3, 1, 1, 1), gaussians.repeat(3, 1, 1, 1)), expected
    )


@pytest.mark.parametrize("rho", [0, 0.5, 0.8])
def test_club_bounds_the_information_between_gaussians(rho):
    def draw(count):
        first, noise = torch.randn(2, count, 1, 2)
        return torch.stack([first, rho * first + math.sqrt(1 - rho**2) * noise], dim=1)

    club = mi.Club(1, 2)
    optimiser = torch.optim.Adam(club.parameters(), 5e-3)
    for _ in range(300):
        optimiser.zero_grad()
        club(draw(256))[1].backward()
        optimiser.step()
    bound = club(draw(2000))[0].item()
    assert bound >= -math.log(1 - rho**2) / 2
    assert bound == pytest.approx(rho**2 / (1 - rho**2), rel=0.2, abs=0.02)


def test_club_trains_embeddings_and_critics_apart():
    club, first = mi.Club(1, 2), torch.randn(16, 1, 1, 2)
    embeddings = torch.cat([first, first], dim=1).requires_grad_()
    bound, misfit = club(embeddings)
    assert set(torch.autograd.grad(bound, list(club.parameters()), allow_unused=True)) == {None}
    assert torch.autograd.grad(misfit, embeddings, allow_unused=True) == (None,)


def test_the_iou_loss_adds_what_the_overlap_lacks():
    mask = torch.zeros(1, 1, 100, 100)
    mask[..., :50] = 1
    everything = torch.full((1, 2, 100, 100), 20.0)
    assert map_losses(everything, mask, LossConfig()).tolist() == [pytest.approx([10, 10])]
    assert map_losses(everything, mask, LossConfig(iou_weight=2)).tolist() == [
        pytest.approx([11, 11], abs=1e-3)
    ]
    assert map_losses(-everything, 0 * mask, LossConfig(iou_weight=1)).max() < 1e-3


def test_the_boundary_weight_makes_a_mistake_at_an_edge_cost_more_than_one_far_from_it():
    mask = torch.zeros(2, 1, 100, 100)
    mask[..., :50] = 1
    logits = 20 * mask - 10
    logits[0, ..., 50] = logits[1, ..., 90] = 10
    at_edge, far = map_losses(logits, mask, LossConfig())
    torch.testing.assert_close(at_edge, far)
    at_edge, far = map_losses(logits, mask, LossConfig(boundary_weight=5))
    # Four of the nine columns within reach lie across the edge.
    assert (at_edge / far).item() == pytest.approx(1 + 5 * 4 / 9, rel=1e-2)
