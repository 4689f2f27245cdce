import pytest
import torch
from torch import nn

import shardwise
from shardwise.distributed.world import world
from shardwise.spec.rounds import rounds_of, rounds_per_step
from tests.parity import sgd

METRICS = 300


def loss(model, batch):
    value = model(batch).square().mean()
    return value, {f"metric {number}": value + number for number in range(METRICS)}


def sources_in_a_step(layout, local):
    """The ranks that this one hears from, in order."""
    model, batch = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.randn(6, 4)
    expected, collectives, sources = loss(model, batch)[0].item(), world()._collectives, []
    receive = collectives._recv
    with shardwise.Trainer(model, sgd(model), loss, batch, layout=layout) as trainer:
        share = batch.chunk(trainer.replicas)[trainer.replica] if local else batch
        collectives._recv = lambda source, timeout: sources.append(source) or receive(source, timeout)
        try:
            result = trainer.step(share, local=local)
        finally:
            del collectives._recv
    assert list(result.metrics.values()) == pytest.approx([expected + x for x in range(METRICS)])
    return sources, trainer.plan.layout.devices


@pytest.mark.parametrize(
    ("layout", "local", "reductions"),
    [("single", False, 1), ("dp=3", False, 2), ("dp=3", True, 2), ("pp=2,microbatches=2", False, 2)],
)
def test_a_step_takes_the_rounds_that_the_planner_counts(ranks, layout, local, reductions):
    by_rank, working = zip(*ranks(3, sources_in_a_step, layout, local), strict=True)
    assert max(map(len, by_rank)) == rounds_per_step(3, working[0])
    for rank, sources in enumerate(by_rank):
        assert sources == [each.source for each in rounds_of(rank, 3)] * reductions
