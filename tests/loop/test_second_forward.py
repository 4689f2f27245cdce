"""A backward that runs the forward again sees the model's attributes as the first forward did."""

import pytest
import torch

from tests.awkward import WIDTH
from tests.beside_plain import Network
from tests.loop.beside_plain import TWICE, check_script


class Tempered(Network):
    def __init__(self):
        super().__init__()
        self.temperature, self.history = 1.0, []

    def forward(self, x):
        return self.head(self.features(x / self.temperature))


def annealing(run):
    model = run(Tempered())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(3):
        loss = model(run.randn(8, WIDTH)).square().mean()
        model.temperature *= 2
        model.history.append(loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    run.log(model.temperature, *model.history)


@pytest.mark.parametrize("layout", [TWICE, "dp=2,microbatches=2"])
def test_attributes_may_change_before_backward(ranks, layout):
    ranks(2, check_script, annealing, layout)
