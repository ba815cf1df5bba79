import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cmi.config.training import AugmentConfig
from cmi.data import augment as module
from cmi.data.augment import DARKENING_DRAWS, DRAWS, augment, darken

STILL = {"flip": False, "crop": 0, "rotation": 0, "colour": 0}


def batch(seed, count=3):
    torch.manual_seed(seed)
    pixels = torch.randint(256, (5, count, 24, 32), dtype=torch.uint8)
    return pixels[:3].permute(1, 2, 3, 0).contiguous(), *pixels[3:], torch.rand(count, DRAWS) * 2 - 1


@given(seed=st.integers(0, 999))
def test_photo_depth_and_mask_move_together(seed):
    _, _, pattern, draws = batch(seed)
    photo = pattern[..., None].repeat(1, 1, 1, 3)
    rgb, depth, mask = augment([photo, pattern, pattern], draws, AugmentConfig(colour=0))
    assert not torch.allclose(mask[:, 0], pattern / 255, atol=0.1)
    torch.testing.assert_close(depth, mask)
    torch.testing.assert_close(rgb, mask.expand_as(rgb), atol=1.1 / 255, rtol=0)


@given(seed=st.integers(0, 999), rotation=st.sampled_from([0, 10, 180]), crop=st.sampled_from([0, 0.5]))
def test_the_gpus_way_gives_what_the_cpus_does(seed, rotation, crop):
    config = AugmentConfig(rotation=rotation, crop=crop, colour=0.5, depth_dropout=0.5)
    *parts, draws = batch(seed)
    by_opencv = augment(parts, draws, config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "apply_with_opencv", module.apply_with_torch)
        by_torch = augment(parts, draws, config)
    # OpenCV rounds positions to a 32nd of a pixel, which shows on this white noise.
    for first, second in zip(by_opencv, by_torch, strict=True):
        assert (first - second).abs().mean() < 2 / 255
        assert (first - second).abs().max() < 16 / 255


def test_colour_changes_the_photo_only_and_flip_mirrors():
    rgb, grey, _, _ = batch(0, 2)
    draws = torch.tensor([[0.9] * DRAWS, [-0.9] * DRAWS])
    new_rgb, depth, _ = augment([rgb, grey, grey], draws, AugmentConfig(crop=0, rotation=0))
    torch.testing.assert_close(depth[:, 0], torch.stack([grey[0], grey[1].flip(-1)]) / 255)
    assert new_rgb[0].mean() > 1.1 * (rgb[0] / 255).mean()


def test_depth_dropout_spoils_its_share_of_depth_maps_and_nothing_else():
    rgb, depth, mask, draws = batch(0, 1000)
    plain = augment([rgb, depth, mask], draws, AugmentConfig(**STILL))
    spoilt = augment([rgb, depth, mask], draws, AugmentConfig(**STILL, depth_dropout=0.3))
    torch.testing.assert_close(spoilt[::2], plain[::2])
    kinds = plain[1], 0 * plain[1], plain[1].flip(2, 3)
    shares = [(spoilt[1] == kind).flatten(1).all(1).float().mean() for kind in kinds]
    assert shares == pytest.approx([0.7, 0.15, 0.15], abs=0.04)


def test_darkening_hits_its_fraction_with_white_noise_that_depends_on_the_sample_alone():
    torch.manual_seed(0)
    rgb, draws = torch.ones(400, 3, 24, 32), torch.rand(400, DARKENING_DRAWS) * 2 - 1
    result = darken(rgb, draws, 0.25)
    assert (result.mean(dim=(1, 2, 3)) < 0.25).float().mean() == pytest.approx(0.25, abs=0.06)
    assert torch.equal(darken(rgb[7:40], draws[7:40], 0.25), result[7:40])
    noise = darken(rgb[:1], torch.tensor([[-1.0, 1, 1, 0.3]]), 0.25)[0] - 0.24
    assert (noise.mean(), noise.std()) == pytest.approx((0, 16 / 255), abs=0.004)
    assert max((noise * noise.roll(1, axis)).mean().abs() / noise.var() for axis in range(3)) < 0.08
