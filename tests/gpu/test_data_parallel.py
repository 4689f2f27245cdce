"""The `nn.DataParallel` baseline of `shardwise compare`."""

import pytest
import torch
from torch import nn

from shardwise.model.workload import Workload
from shardwise.tools.data_parallel import DataParallelLoop

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two real or simulated GPUs")


def loop_for(model, loss, batch, precision, lr):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    workload = Workload.of(model, optimizer, loss, batch, device=torch.device("cuda", 0), precision=precision)
    return DataParallelLoop(workload, devices=2)


@pytest.mark.parametrize(
    ("precision", "weight_dtype", "output_dtype", "updated_dtype"),
    [
        ("fp32", torch.float32, torch.float32, torch.float32),
        ("bf16", torch.float32, torch.bfloat16, torch.float32),
        ("fp16", torch.float32, torch.float16, torch.float32),
        ("bf16-master", torch.bfloat16, torch.bfloat16, torch.float32),
        ("bf16-true", torch.bfloat16, torch.bfloat16, torch.bfloat16),
    ],
)
def test_every_replica_runs_in_the_precision_asked_for(precision, weight_dtype, output_dtype, updated_dtype):
    seen = set()

    def loss(model, batch):
        output = model(batch)
        seen.add((output.device.index, model.weight.dtype, output.dtype))
        return output.float().square().mean() / 100

    torch.manual_seed(0)
    model, batch = nn.Linear(4, 4), torch.randn(6, 4)
    start = model.weight.detach().clone()
    loop_for(model, loss, batch, precision, lr=10).step(batch)
    assert seen == {(index, weight_dtype, output_dtype) for index in range(2)}
    assert model.weight.dtype == updated_dtype
    assert (model.weight.detach().cpu() - start).abs().max() > 0.01


def test_fp32_masters_keep_updates_too_small_for_bf16():
    model, batch = nn.Linear(1, 1, bias=False), torch.ones(4, 1)
    nn.init.ones_(model.weight)
    loop = loop_for(model, lambda model, batch: model(batch).mean(), batch, "bf16-master", lr=1e-4)
    for _ in range(3):
        loop.step(batch)
    assert model.weight.item() == pytest.approx(1 - 3e-4, abs=1e-6)


@pytest.mark.parametrize("precision", ["bf16", "bf16-master"])
def test_experts_multiply_in_bf16_on_every_replica(precision):
    seen = set()

    class Experts(nn.Module):
        """Has the attributes by which transformers' experts are known."""

        def __init__(self):
            super().__init__()
            self.has_gate, self.is_transposed, self.matrices = False, False, nn.Parameter(torch.ones(2, 4, 4))

        def forward(self, rows):
            seen.add((self.matrices.device.index, self.matrices.dtype))
            return rows @ self.matrices

    model, batch = Experts(), torch.ones(4, 4)
    loop_for(model, lambda model, batch: model(batch).mean(), batch, precision, lr=1).step(batch)
    assert seen == {(0, torch.bfloat16), (1, torch.bfloat16)}
    assert model.matrices.max() < 1
