"""Which entries of an optimizer's state are sharded like their parameter."""

import pytest
import torch
from torch import nn

from shardwise.model.optimizer import is_per_element, scalar_state_keys


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize(
    ("kind", "expected"), [(torch.optim.NAdam, {"exp_avg", "exp_avg_sq"}), (torch.optim.ASGD, {"ax"})]
)
def test_scalars_are_told_apart_even_beside_a_scalar_parameter(kind, expected, shape):
    parameter = nn.Parameter(torch.ones(shape))
    optimizer = kind([parameter])
    parameter.grad = torch.ones(shape)
    optimizer.step()
    scalars, state = scalar_state_keys(optimizer), optimizer.state[parameter]
    assert {key for key in state if is_per_element(key, state[key], shape, scalars)} == expected


def test_another_optimizers_scalars_are_learned_from_its_state():
    parameter = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([parameter])
    optimizer.state[parameter] = {"mu": torch.zeros(3), "scale": torch.zeros(())}
    assert scalar_state_keys(optimizer) == {"step", "scale"}
