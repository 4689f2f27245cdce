from functools import partial

import pytest
import torch

from shardwise.model.workload import Workload
from shardwise.profiling.update import OptimizerProfiler
from tests.optimizers import Lookahead
from tests.profiling import jobs


def update_of(make_optimizer, **defaults):
    model = jobs.NoSubmodules()
    optimizer = make_optimizer(model.parameters())
    return OptimizerProfiler(
        Workload.of(model, optimizer, jobs.squared_error, jobs.vectors(2), device=jobs.CPU), **defaults
    )


@pytest.mark.parametrize(
    ("make_optimizer", "state_ratio"),
    [
        (torch.optim.SGD, 0),
        (partial(torch.optim.SGD, momentum=0.9), 1),
        (torch.optim.AdamW, 2),
        (partial(torch.optim.Adam, amsgrad=True), 3),
        (torch.optim.Adagrad, 1),
        (torch.optim.Adafactor, 0),
        (torch.optim.Muon, 1),
    ],
)
def test_state_follows_the_users_class_and_settings(make_optimizer, state_ratio):
    update = update_of(make_optimizer)
    assert update.note is None
    assert update.cost().state_ratio == pytest.approx(state_ratio, abs=0.05)
    assert min(update.seconds(2**20)) > 0


def test_temporaries_follow_the_implementation():
    plain, listed, fused = (
        update_of(partial(torch.optim.AdamW, **choice)).cost()
        for choice in ({"foreach": False}, {"foreach": True}, {})
    )
    assert (plain.updates_all_at_once, plain.scratch_ratio) == (False, 3)
    assert (listed.updates_all_at_once, listed.scratch_ratio) == (True, 1)
    assert fused.scratch_ratio == 0


def test_a_default_gives_way_to_the_users_choice():
    assert update_of(torch.optim.RMSprop, foreach=True).cost().updates_all_at_once
    assert not update_of(partial(torch.optim.AdamW, foreach=False), foreach=True).cost().updates_all_at_once
    assert update_of(partial(torch.optim.AdamW, fused=True), foreach=True).cost().scratch_ratio == 0


def test_a_wrapper_is_priced_with_the_state_of_the_optimizer_inside_it():
    inner = []
    update = update_of(lambda weights: inner.append(torch.optim.AdamW(weights)) or Lookahead(inner[0]))
    assert update.cost().state_ratio == pytest.approx(3, abs=0.05)
    assert not inner[0].state


def test_an_optimizer_that_cannot_be_tried_is_priced_as_adamw_and_says_so():
    update = update_of(torch.optim.SparseAdam)
    assert "AdamW" in update.note
    assert (update.cost().name, update.cost().state_ratio) == ("SparseAdam", 2)
