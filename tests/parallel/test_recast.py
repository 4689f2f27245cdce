import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

from shardwise.parallel.recompute import casts_dropped
from shardwise.profiling.memory_tracker import OperatorObserver
from tests.architectures import ARCHITECTURES
from tests.parity import check_parity

USES = {
    "linear": lambda x, weight: functional.linear(x, weight),
    "addmm": lambda x, weight: torch.addmm(x[0, :1], x, weight),
    "transposed": lambda x, weight: functional.linear(x, weight.T),
    "rows of a cast": lambda x, weight: functional.linear(x, weight.bfloat16()[8:]),
}


def run(use, context):
    """The gradients, and how many casts of the weight were alive between forward and backward."""
    torch.manual_seed(0)
    x, weight = torch.randn(3, 16, requires_grad=True), nn.Parameter(torch.randn(16, 16))
    casts = []

    def watch(operator, args, kwargs, result):
        if "_to_copy" in str(operator) and result.numel() == weight.numel():
            casts.append(weakref.ref(result.untyped_storage()))

    with torch.autocast("cpu", cache_enabled=False), context, OperatorObserver(watch):
        loss = use(x, weight).float().square().sum()
    alive = sum(cast() is not None for cast in casts)
    return torch.autograd.grad(loss, (x, weight)), alive


@pytest.mark.parametrize("use", USES)
def test_no_copy_is_kept_and_the_gradients_keep_their_bits(use):
    expected, kept = run(USES[use], torch.enable_grad())
    found, alive = run(USES[use], casts_dropped())
    assert (kept, alive) == (1, 0)
    assert all(map(torch.equal, found, expected))


def test_a_copy_that_was_changed_is_kept():
    def use(x, weight):
        copy = weight.bfloat16()
        with torch.no_grad():
            copy.round_()
        return functional.linear(x, copy)

    assert all(map(torch.equal, run(use, casts_dropped())[0], run(use, torch.enable_grad())[0]))


def test_overwriting_a_saved_tensor_still_raises():
    with casts_dropped():
        result = torch.ones(2, requires_grad=True).exp()
    with pytest.raises(RuntimeError, match="inplace"):
        result.mul_(2).sum().backward()


def _train(layout):
    check_parity(ARCHITECTURES["GPT-2"], layout, rows=(4, 3), precision="bf16", tolerance=2e-2)


@pytest.mark.parametrize("layout", ["fsdp=2", "pp=2,microbatches=2"])
def test_layouts_that_cast_again_match_one_process(ranks, layout):
    ranks(2, _train, layout)
