"""A pipeline's cut is used only if a trial run has shown that it keeps the loss."""

from types import SimpleNamespace

import torch
from torch import nn

from shardwise.analysis.analyse import analyse
from shardwise.model.workload import Workload
from shardwise.setup.rehearsal import failed_cut


def rehearse(loss, example):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    workload = Workload.of(model, optimizer, loss, example, device=torch.device("cpu"))
    stages = [SimpleNamespace(start=0), SimpleNamespace(start=1)]
    return failed_cut(workload, analyse(workload, values=False).structure, stages)


def test_rows_that_count_are_found_late_in_the_example():
    example = torch.zeros(32, 4)
    example[-1] = 1
    assert rehearse(lambda model, x: model(x)[x[:, 0] > 0].mean(), example) is None


def test_a_loss_that_needs_more_rows_is_checked_on_the_whole_example():
    assert rehearse(lambda model, x: model(x)[2:].mean(), torch.ones(32, 4)) is None


def test_a_cut_that_cannot_be_checked_is_refused():
    failure = rehearse(lambda model, x: model(x)[32:].mean(), torch.ones(32, 4))
    assert failure.call == 1
    assert "not finite on the example" in failure.why
