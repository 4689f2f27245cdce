"""Set-up's trial runs leave no trace."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import shardwise
from shardwise.model.trial import undone


class Restless(nn.Module):
    """Changes something of every kind in each forward."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(4, 4) for _ in range(2)))
        self.teacher = nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("seen", torch.zeros(()), persistent=False)
        self.total, self.calls, self.history = torch.zeros(4), 0, []

    def forward(self, x):
        self.teacher.weight.data = 0.9 * self.teacher.weight.data + 0.1 * self.blocks[0].weight.data
        self.teacher.bias.data.mul_(0.9)
        with torch.no_grad():
            self.blocks[1].weight[0].clamp_(-0.1, 0.1)
        self.seen += 1
        self.total += x.mean(0)
        self.calls += 1
        self.history.append(self.calls)
        self.last = self.blocks(x) - self.teacher(x)
        return self.last


def tensors_of(model):
    return [*model.parameters(), *model.buffers(), model.total]


def set_up_and_close(precision):
    torch.manual_seed(0)
    model, criterion, centre = Restless(), nn.BatchNorm1d(4, affine=False), torch.ones(4)
    criterion.to(shardwise.device())
    model.total, centre = model.total.to(shardwise.device()), centre.to(shardwise.device())
    before = copy.deepcopy(model)

    def loss(model, x):
        centre.data = centre * 0.5
        return (criterion(model(x).float()) - centre).square().mean()

    optimizer = torch.optim.SGD(model.blocks.parameters(), lr=0.1)
    shardwise.Trainer(model, optimizer, loss, torch.randn(8, 4), precision=precision).close()
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(*map(tensors_of, (model, before)), strict=True))
    assert (model.calls, model.history, hasattr(model, "last")) == (0, [], False)
    assert centre.eq(1).all()
    assert not criterion.running_mean.any()
    assert criterion.num_batches_tracked == 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_building_a_trainer_changes_nothing(ranks, precision):
    ranks(2, set_up_and_close, precision)


def test_only_what_is_written_is_copied_and_results_outlive_the_trial():
    model = Restless()
    with undone([model]) as trial:
        total = torch.tensor(1.0)
        total += model(torch.randn(2, 4)).relu_().sum() * 0 + 1
        written = {name for name, each in model.named_parameters() if trial.writes.has_written(each)}
        assert written == {"teacher.weight", "teacher.bias", "blocks.1.weight"}
        copied = [each for each in trial.writes.targets if isinstance(each, torch.UntypedStorage)]
        assert len(copied) == 4  # Two of those, the buffer and the attribute.
    assert total == 2


def test_a_hook_goes_with_the_flag_that_says_it_is_installed():
    model = nn.Linear(2, 2)
    model.helper = SimpleNamespace(installed={"hooks": []}, generator=torch.Generator().manual_seed(0))
    with undone([model]) as trial:
        model.helper.installed["hooks"].append(model.register_forward_hook(lambda *_: torch.zeros(2)))
        first = torch.rand(2, generator=model.helper.generator)
        assert trial.attributes.changed() == ["helper"]
    assert model.helper.installed == {"hooks": []}
    assert model(torch.ones(2)).any()
    assert torch.rand(2, generator=model.helper.generator).equal(first)
