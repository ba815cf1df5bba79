"""The forms that training on a GPU uses, run on a CPU beside the built-in operations."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cmi.models import blocks, filters


def compute_output_and_gradients(function, inputs, parameters, as_on_gpu):
    with pytest.MonkeyPatch.context() as patch:
        for module in (blocks, filters):
            patch.setattr(module, "is_gpu_training", lambda tensor: as_on_gpu)
        output = function(inputs)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output, *torch.autograd.grad((output * weights).sum(), [inputs, *parameters])


def assert_forms_agree(function, inputs):
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    expected, actual = (
        compute_output_and_gradients(function, inputs, parameters, as_on_gpu) for as_on_gpu in (False, True)
    )
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=1e-3)


@settings(max_examples=30)
@given(channels=st.sampled_from([1, 3, 8]), sides=st.lists(st.integers(2, 23), min_size=4, max_size=4))
def test_matrix_products_resize_and_pool_like_the_built_in_operations(channels, sides):
    torch.manual_seed(0)
    maps = torch.randn(2, channels, *sides[:2], requires_grad=True)
    assert_forms_agree(lambda one: filters.resized(one, sides[2:]), maps)
    assert_forms_agree(lambda one: filters.pool_to_grid(one, 4), maps)
    assert_forms_agree(lambda one: filters.pool_by_factor(one, sides[2]), maps)


@pytest.mark.parametrize(
    "create", [lambda: blocks.DenseASPP(14, 8), *(lambda p=p: blocks.DualAttention(14, p, 6) for p in (1, 4))]
)
def test_padded_widths_and_group_norm_change_no_value(create):
    torch.manual_seed(0)
    block = create()
    for parameter in block.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    assert_forms_agree(block, torch.randn(2, 14, 9, 11, requires_grad=True))


@pytest.mark.parametrize("pool", [1, 4])
def test_leaving_tiled_channels_out_of_attention_changes_no_value(pool):
    torch.manual_seed(0)
    block, features = blocks.DualAttention(14, pool, 6), torch.randn(2, 14, 9, 11)
    features[:, 8:] = features[:, 8:, :1, :1].clone()
    block.gains.data = torch.tensor([1.0, 0.0])
    positions = features.flatten(2).mT
    context = torch.nn.functional.avg_pool2d(features, pool, ceil_mode=True).flatten(2).mT
    expected = positions + (block.query(positions) @ block.key(context).mT).softmax(-1) @ block.value(context)
    torch.testing.assert_close(block(features).flatten(2).mT, expected)
