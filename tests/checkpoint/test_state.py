"""Saving and loading states that are built by hand, so that any shard, optimizer and scheduler is cheap."""

from math import prod

import pytest
import torch
from torch import nn, optim
from torch.distributed import checkpoint as torch_checkpoint
from torch.optim import lr_scheduler

from shardwise.checkpoint.load import load_state
from shardwise.checkpoint.save import save_state
from shardwise.checkpoint.storage import CheckpointReader
from shardwise.distributed.world import world
from shardwise.engine.state import TrainingState
from shardwise.model.local_shard import LocalShard, take_shard
from shardwise.spec.shard import ShardSpec
from tests.checkpoint.whole import alone, assert_identical
from tests.report.plans import pipeline


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(4)))


def state_of(model, make_optimizer, make_scheduler=None, cut=ShardSpec, primary=True):
    specs = {name: cut(tuple(weight.shape)) for name, weight in model.named_parameters()}
    shards = [
        LocalShard(name, spec, nn.Parameter(take_shard(spec, model.get_parameter(name))), primary)
        for name, spec in specs.items()
    ]
    optimizer = make_optimizer([shard.tensor for shard in shards])
    scheduler = make_scheduler and make_scheduler(optimizer)
    groups = dict.fromkeys(specs, 0)
    return TrainingState(model, shards, [], None, optimizer, shards, groups, scheduler, pipeline(), {})


def advance(state, steps):
    """Each element's gradient depends on that element alone, so it does not matter who holds it."""
    for _ in range(steps):
        for shard in state.optimized:
            shard.tensor.grad = shard.tensor.detach() * 3 + 0.5
        state.optimizer.step()
        if isinstance(state.scheduler, lr_scheduler.ReduceLROnPlateau):
            state.scheduler.step(1.0)
        elif state.scheduler:
            state.scheduler.step()
    return [shard.tensor.detach().clone() for shard in state.parameters]


def assert_resumes(folder, *makers):
    first, second = state_of(network(0), *makers), state_of(network(1), *makers)
    advance(first, 3)
    save_state(folder, first, alone())
    load_state(folder, second, alone())
    assert_identical(advance(second, 5), advance(first, 5))


@pytest.mark.parametrize(
    "name",
    ["Adadelta", "Adafactor", "Adagrad", "Adamax", "AdamW", "ASGD", "Muon", "NAdam", "RAdam", "RMSprop"],
)
def test_every_kind_of_optimizer_goes_on_as_if_it_had_not_stopped(name, tmp_path):
    assert_resumes(tmp_path, getattr(optim, name))


class HandWrittenSchedule(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.curve = lambda step: 1 / (1 + step)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.curve(self.last_epoch) for rate in self.base_lrs]


SCHEDULERS = {
    "lambda": lambda each: lr_scheduler.LambdaLR(each, lambda step: 0.9**step),
    "milestones": lambda each: lr_scheduler.MultiStepLR(each, [2, 5]),
    "one cycle": lambda each: lr_scheduler.OneCycleLR(each, 0.1, total_steps=10),
    "cyclic": lambda each: lr_scheduler.CyclicLR(each, 0.01, 0.1, 2),
    "plateau": lambda each: lr_scheduler.ReduceLROnPlateau(each, patience=3),
    "warm-up, then cosine": lambda each: lr_scheduler.SequentialLR(
        each, [lr_scheduler.LinearLR(each), lr_scheduler.CosineAnnealingLR(each, 6)], [4]
    ),
    "hand-written": HandWrittenSchedule,
}


@pytest.mark.parametrize("make_scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_every_kind_of_scheduler_goes_on_as_if_it_had_not_stopped(make_scheduler, tmp_path):
    assert_resumes(tmp_path, lambda weights: optim.SGD(weights, 0.1, momentum=0.9), make_scheduler)


def runs(shape):
    return ShardSpec(shape, span=[(0, 13), (13, prod(shape))][world().rank])


def strided_columns(shape):
    return ShardSpec(shape, 1, [((0, 1), (3, 5)), ((1, 3), (5, 6))][world().rank])


@pytest.mark.parametrize(("saved", "loaded"), [(runs, strided_columns), (strided_columns, runs)])
def test_shards_load_into_shards_of_another_shape(saved, loaded, ranks, tmp_path):
    def reshard():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("shardwise.checkpoint.save.BLOCK_BYTES", 20)
            first = state_of(network(0), optim.AdamW, cut=saved)
            advance(first, 3)
            save_state(tmp_path, first, world())
        second = state_of(network(1), optim.AdamW, cut=loaded)
        load_state(tmp_path, second, world())
        torch.testing.assert_close(
            advance(second, 2), advance(state_of(network(0), optim.AdamW, cut=loaded), 5)
        )

    ranks(2, reshard)


def test_ranks_that_hold_the_same_weights_share_the_writing(ranks, tmp_path):
    def save():
        state = state_of(network(0), optim.AdamW, primary=world().rank == 0)
        advance(state, 1)
        save_state(tmp_path, state, world())

    ranks(2, save)
    weights_and_moments_bytes = 3 * 4 * 36 * 4
    assert [file.stat().st_size for file in tmp_path.rglob("*.bin")] == [weights_and_moments_bytes // 2] * 2


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_own_load_reads_a_checkpoint(tmp_path):
    model = network(0)
    save_state(tmp_path, state_of(model, optim.AdamW), alone())
    found = {"model": network(1).state_dict()}
    torch_checkpoint.load(found, storage_reader=CheckpointReader(tmp_path))
    assert_identical(found["model"], model.state_dict())
