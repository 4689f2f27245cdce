"""Set-up under every way of turning TF32 on."""

import itertools

import pytest
import torch
from torch import nn

import shardwise
from shardwise.analysis.full_precision import exact_matmuls, fp32_precisions

SWITCHES = {
    "generic": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "matmul": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "cudnn": lambda: setattr(torch.backends.cudnn, "fp32_precision", "tf32"),
    "conv": lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    "old medium": lambda: torch.set_float32_matmul_precision("medium"),
    "old matmul": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "old cudnn": lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
}


def readings():
    """Also what each switch would read if the script later changed the generic one."""
    old = (
        torch.get_float32_matmul_precision,
        lambda: torch.backends.cuda.matmul.allow_tf32,
        lambda: torch.backends.cudnn.allow_tf32,
    )
    found, generic = [], torch.backends.fp32_precision
    for precision in ("ieee", "tf32", "none", generic):
        torch.backends.fp32_precision = precision
        found.append(fp32_precisions())
        for read in old:
            try:
                found.append(read())
            except RuntimeError:
                found.append("mixed")
    return generic, found


def check_switches(order):
    for name in (None, *order):
        SWITCHES.get(name, lambda: None)()
        before = readings()
        with exact_matmuls():
            with torch.backends.cudnn.flags(enabled=False):  # As transformers' CTC losses do.
                pass
            assert set(fp32_precisions()) == {"ieee"}, name
            assert not torch.backends.cuda.matmul.allow_tf32
        model, x = nn.Linear(4, 4), torch.randn(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with shardwise.Trainer(model, optimizer, lambda m, x: m(x).square().mean(), x) as trainer:
            assert not trainer.step(x).skipped
        assert readings() == before, name


@pytest.mark.parametrize("first", [0, 1, 4])
def test_the_checks_are_exact_and_leave_any_mix_of_switches_as_it_was(ranks, first):
    order = list(itertools.islice(itertools.cycle(SWITCHES), first, first + len(SWITCHES)))
    ranks.discard(1)
    try:
        ranks(1, check_switches, order)
    finally:
        ranks.discard(1)
