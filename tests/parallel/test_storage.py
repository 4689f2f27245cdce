"""Parameters that are views of a flat tensor behave as the user's own did."""

import pytest
import torch
from torch import nn

import shardwise
from shardwise.errors import LayoutError
from tests.architectures import Case
from tests.parity import check_parity, weights_of


class MaxNorm(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.25)
        return super().forward(x)


def loss(model, x):
    return model(x).float().square().mean()


def constrained():
    model = nn.Sequential(MaxNorm(8, 16), nn.Tanh(), nn.Linear(16, 4))
    return Case(model, loss, lambda rows, step: torch.randn(rows, 8))


def test_values_that_forward_assigns_are_kept_under_zero(ranks):
    ranks(2, check_parity, constrained, "dp=2,zero=1,microbatches=1", rows=(6, 4, 8))


def test_values_that_forward_assigns_are_refused_under_fsdp(ranks):
    with pytest.raises(LayoutError, match=r"0\.weight new values"):
        ranks(2, check_parity, constrained, "fsdp=2", rows=(6, 4, 8))


class ScaledSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad, alpha=0.1 * getattr(parameter, "lr_scale", 1))


@pytest.mark.parametrize(("layout", "precision"), [("dp=2,zero=1", "fp32"), ("dp=2,zero=0", "bf16-master")])
def test_the_optimizer_sees_a_parameters_attributes(ranks, layout, precision):
    def train():
        model, x = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4)), torch.randn(4, 8)
        model[0].weight.lr_scale, start = 0, weights_of(model)
        options = {"layout": layout, "precision": precision}
        with shardwise.Trainer(model, ScaledSGD(model.parameters()), loss, x, **options) as trainer:
            trainer.step(x)
        return [name for name, each in weights_of(model).items() if torch.equal(each, start[name])]

    assert ranks(2, train) == [["0.weight"]] * 2
