import contextlib
import io
import os
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from shardwise.loop.module import runtime_of
from tests.launch.jobs import finish, started

FIRST = Path(__file__).parents[2] / "examples" / "first.py"


def plain_losses():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 100), nn.ReLU(), nn.Linear(100, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    inputs, targets = torch.randn(100, 10), torch.randn(100, 1)
    for _ in range(10):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(inputs), targets)).backward()
        optimizer.step()
        yield f"{loss.item():.4f}"


def printed_losses(text):
    return re.findall(r"loss (\S+)", text)


@pytest.mark.sweep
@pytest.mark.parametrize("data_parallel", [False, True])
@pytest.mark.parametrize("layout", ["single", "dp=2", "pp=2"])
def test_every_layout_prints_the_ten_losses_of_plain_torch(ranks, layout, data_parallel):
    def output():
        with contextlib.redirect_stdout(io.StringIO()) as out:
            runpy.run_path(str(FIRST))["train"](layout, data_parallel)
        return out.getvalue()

    assert list(map(printed_losses, ranks(2, output))) == [list(plain_losses()), []]


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("layout", ["pp=2", "auto", "single", "dp=2", "fsdp=2", "tp=2"])
def test_so_does_the_loop_of_nn_data_parallel(ranks, layout):
    def output():
        os.environ["SHARDWISE_LAYOUT"] = layout
        with contextlib.redirect_stdout(io.StringIO()) as out:
            runtime_of(runpy.run_path(str(FIRST.with_name("own_loop.py")))["model"]).close()
        return out.getvalue()

    assert list(map(printed_losses, ranks(2, output))) == [list(plain_losses())] * 2


def test_so_does_spawn():
    with started(FIRST, "--spawn", 2, "--layout", "pp=2") as process:
        status, out, err = finish(process)
    assert (status, printed_losses(out)) == (0, list(plain_losses())), err
