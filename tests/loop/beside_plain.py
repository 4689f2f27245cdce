"""Runs a script twice, plainly and through `parallelize`, and compares all that it logs and trains."""

import contextlib
from unittest import mock

import pytest
import torch

import shardwise
from shardwise.loop import runner
from shardwise.loop.module import runtime_of
from tests.parity import assert_close, assert_same_update

DP, ZERO, FSDP = "dp=2,zero=0,microbatches=1", "dp=2,zero=1,microbatches=1", "fsdp=2,microbatches=1"
TP, PP, MICROBATCHES = "tp=2,microbatches=1", "pp=2,microbatches=1", "dp=2,microbatches=2"
KEPT, TWICE = "pp=2,microbatches=2,schedule=gpipe", "pp=2,microbatches=2,schedule=1f1b"
TOLERANCE = 2e-4


def _state(model):
    return {name: x.detach().to("cpu", copy=True) for name, x in model.state_dict().items()}


class Run:
    """What a script is given. `run(model)` stands where `nn.DataParallel(model)` did."""

    def __init__(self, layout=None, **options):
        self.device, self.layout, self._options = shardwise.device(), layout, options
        self.logged, self.models, self.starts = [], [], []

    def __call__(self, model, **options):
        self.starts.append(_state(model))
        if self.layout is not None:
            options = {"layout": self.layout, "timeout": 60} | self._options | options
            model = shardwise.parallelize(model, **options)
        self.models.append(model)
        return model.to(self.device)

    def log(self, *values):
        for value in values:
            self.logged += value.detach().flatten().tolist() if isinstance(value, torch.Tensor) else [value]

    def randn(self, *shape):
        return torch.randn(*shape).to(self.device)

    def randint(self, high, *shape):
        return torch.randint(high, shape).to(self.device)


@contextlib.contextmanager
def parallel_run(layout, *, lazily=False, **options):
    """With `lazily`, outputs of any size stay on the ranks that made them."""
    run = Run(layout, **options)
    torch.manual_seed(0)
    with mock.patch.object(runner, "GATHERED_BYTES", 8 if lazily else runner.GATHERED_BYTES):
        try:
            yield run
        except shardwise.ShardwiseError:
            for model in run.models:
                runtime_of(model).gates.remove()
            raise
    run.plans = [runtime_of(model).plan for model in run.models]
    run.ends = [_state(model) for model in run.models]
    for model in run.models:
        runtime_of(model).close()


def check_script(script, layout, *, tolerance=TOLERANCE, **options):
    """Returns the layout that each model was given."""
    torch.manual_seed(0)
    script(plain := Run())
    with parallel_run(layout, **options) as run:
        script(run)
    assert plain.logged
    assert run.logged == pytest.approx(plain.logged, rel=tolerance, abs=tolerance / 10), (
        run.logged,
        plain.logged,
    )
    for model, found, start, closed in zip(plain.models, run.ends, plain.starts, run.models, strict=True):
        expected, trained = _state(model), dict(model.named_parameters())
        start = {name: x for name, x in start.items() if name in trained}
        if all(torch.equal(x, expected[name]) for name, x in start.items()):
            assert all(torch.equal(x, found[name]) for name, x in start.items())
        else:
            assert_same_update(found, {name: expected[name] for name in start}, start, 5 * tolerance)
        for name in expected.keys() - dict(model.named_parameters(remove_duplicate=False)).keys():
            assert_close({name: found[name]}, {name: expected[name]}, tolerance, "the buffer")
        assert all(torch.equal(x, found[name]) for name, x in _state(closed).items())
    return [plan and plan.layout for plan in run.plans]
