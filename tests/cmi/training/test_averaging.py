import torch
from torch import nn

from cmi.training.averaging import Average


def test_a_plain_mean_becomes_a_moving_one_and_is_in_the_model_only_on_request():
    model = nn.Linear(1, 1, bias=False)
    average, seen = Average(model, horizon=2), []
    for step, value in enumerate([4, 8, 2, 12], 1):
        with torch.no_grad():
            model.weight.fill_(value)
        average.set_rate(step)
        average.update()
        with average.in_the_model():
            seen.append(model.weight.item())
        assert model.weight.item() == value
    assert seen == [4, 6, 4, 8]
