"""A trial that goes wrong leaves the device alive."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from shardwise.analysis.device_asserts import asserts_on_host
from tests.architectures import Case
from tests.parity import check_parity

# Each takes a 4 x 4 tensor of probabilities, and indices that are right up to 3.
OPERATORS = {
    "index": lambda x, i: x[:, i],
    "index after a mask": lambda x, i: x.expand(8, 4, 4)[x.new_ones(8, 4).bool(), i[1:]],
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_select": lambda x, i: x.index_select(-1, i),
    "index_add": lambda x, i: x.index_add_(0, i, x[:2].clone()),
    "index_fill": lambda x, i: x.index_fill(0, -1 - i, 0),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter(1, i[None], 0),
    "take": lambda x, i: x[0].take(i),
    "embedding": lambda x, i: functional.embedding(i, x),
    "embedding_bag": lambda x, i: functional.embedding_bag(i[None], x),
    "cross_entropy": lambda x, i: functional.cross_entropy(x[:2], i.where(i > 0, -100)),
    "binary_cross_entropy": lambda x, i: functional.binary_cross_entropy(i / 3, x[0, :2]),
    "bernoulli": lambda x, i: torch.bernoulli(i / 3),
    "multinomial": lambda x, i: torch.multinomial(3.0 - i, 1),
    "masked_scatter": lambda x, i: x[0].masked_scatter(torch.arange(4, device=x.device) < i[1], x[1, :3]),
    "repeat_interleave": lambda x, i: x[:2].repeat_interleave(i, 0, output_size=3),
    "assert": lambda x, i: torch._assert_async(i[1] < 4),
}


def test_a_bad_index_or_probability_is_a_plain_error(ranks):
    def try_all():
        x = torch.rand(4, 4, device="cuda")
        for name, operator in OPERATORS.items():
            with asserts_on_host(x.device):
                operator(x.clone(), torch.tensor([0, 3], device="cuda"))
                with pytest.raises((IndexError, RuntimeError)) as caught:
                    operator(x.clone(), torch.tensor([0, 4], device="cuda"))
            assert caught.traceback[-1].path.name == "device_asserts.py", name
            assert x.sum().isfinite()

    ranks(1, try_all)


class Permuting(nn.Module):
    """A share of its inner features has too few for its table."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
        self.register_buffer("order", torch.arange(32).flip(0), persistent=False)

    def forward(self, x):
        return x + self.down(self.up(x).index_select(-1, self.order).relu())


def permuting():
    return Case(
        nn.Sequential(Permuting(), Permuting()),
        lambda model, x: model(x).square().mean(),
        lambda rows, step: torch.randn(rows, 16, generator=torch.Generator().manual_seed(step)),
    )


def test_a_tensor_split_whose_trial_indexes_too_far_trains(ranks):
    ranks(2, check_parity, permuting, "tp=2")
