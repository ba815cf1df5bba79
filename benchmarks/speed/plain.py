"""CMINet as the paper's text would be typed in, on cmi's weights so that the two can be compared."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cmi.models.blocks import DenseASPP, DualAttention, GroupNorm
from cmi.models.cminet import CMINet


def make_plain(model: CMINet) -> CMINet:
    for module in model.modules():
        if forward := _PLAIN_FORWARDS.get(type(module)):
            module.forward = partial(forward, module)
    return model


def _dense_aspp(block: DenseASPP, features: Tensor) -> Tensor:
    weights, biases = block.from_input.weight.split(block.widths), block.from_input.bias.split(block.widths)
    dense = features
    mixed = F.conv2d(dense, weights[0][..., None, None], biases[0])
    for branch, earlier, weight, bias in zip(
        block.branches, block.from_branches, weights[1:], biases[1:], strict=True
    ):
        dense = torch.cat([dense, branch(mixed.relu())], dim=1)
        mixed = F.conv2d(dense, torch.cat([weight, earlier.weight], dim=1)[..., None, None], bias)
    return mixed


def _attend(block: DualAttention, features: Tensor) -> Tensor:
    positions = features.flatten(2).mT
    query, key = block.query(positions), block.key(positions)
    by_position = (query * query.shape[-1] ** -0.5 @ key.mT).softmax(dim=-1) @ block.value(positions)
    by_channel = positions @ (positions.mT @ positions / positions.shape[1]).softmax(dim=1)
    return (positions + block.gains[0] * by_position + block.gains[1] * by_channel).mT.reshape(features.shape)


_PLAIN_FORWARDS = {GroupNorm: torch.nn.GroupNorm.forward, DenseASPP: _dense_aspp, DualAttention: _attend}


def awake(model: CMINet) -> CMINet:
    """Attention's gains start at zero, where two forms of it would agree whatever they computed."""
    for module in model.modules():
        if isinstance(module, DualAttention):
            module.gains.data.fill_(0.5)
    return model
