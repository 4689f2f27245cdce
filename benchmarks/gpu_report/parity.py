"""Whether a layout makes the updates of one plain PyTorch process that has the same precision."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cache
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import shardwise
from gpu_report.models import Batch, loss, tiny_llama
from shardwise.distributed.world import world

Weights = Mapping[str, Tensor]


class Policy(NamedTuple):
    autocast: torch.dtype | None
    forward_weights: torch.dtype
    updated_weights: torch.dtype
    tolerance: float
    """The relative error of a parameter's update that is only rounding: 8 units of a 16-bit type."""
    loss_scale: float = 1.0


POLICIES = {
    "fp32": Policy(None, torch.float32, torch.float32, 1e-4),
    "bf16": Policy(torch.bfloat16, torch.float32, torch.float32, 2**-4),
    "fp16": Policy(torch.float16, torch.float32, torch.float32, 2**-7, loss_scale=1024.0),
    "bf16-master": Policy(None, torch.bfloat16, torch.float32, 2**-4),
    "bf16-true": Policy(None, torch.bfloat16, torch.bfloat16, 2**-4),
}
_ROWS = (7, 5)
"""Of each step. Odd, so that the ranks' shares differ."""
_MOST_SKIPS = 16
"""fp16 skips steps while its loss scale comes down."""


def check_parity(layout: str, precision: str, small: bool, memory_limit: int | None) -> dict[str, Any]:
    """The worst parameter and its error, over all ranks."""
    start, batches = starting_point(small)
    model = deepcopy(start)
    options = {"layout": layout, "precision": precision, "memory_limit": memory_limit, "timeout": 60}
    with shardwise.Trainer(model, _sgd(model), loss, batches[0], **options) as trainer:
        for batch in batches:
            if all(trainer.step(batch).skipped for _ in range(_MOST_SKIPS if precision == "fp16" else 1)):
                raise RuntimeError("The step was skipped: its loss or a gradient was not finite.")
        found = trainer.state_dict()
    expected = plain_weights(start, batches, POLICIES[precision], shardwise.device())
    errors = update_errors(found, expected, start.state_dict())
    error, name = max(
        world().all_gather_object("parity", max((error, name) for name, error in errors.items()))
    )
    return {"error": error, "parameter": name, "tolerance": POLICIES[precision].tolerance}


@cache
def starting_point(small: bool) -> tuple[nn.Module, list[Batch]]:
    """A model whose weights every precision holds exactly, and batches whose rows count unequal tokens."""
    job = tiny_llama(32 if small else 256)
    model = job.model(torch.device("cpu"))
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    batches = [job.batch(rows, seed=rows) for rows in _ROWS]
    for batch in batches:
        batch["labels"][:2, 4:] = -100
    return model, batches


def plain_weights(
    start: nn.Module, batches: Sequence[Batch], policy: Policy, device: torch.device
) -> Weights:
    """The oracle. A copy of the model runs forward, and its gradients go to the weights that are updated."""
    running, updated = deepcopy(start).to(device), deepcopy(start).to(device, policy.updated_weights)
    pairs = list(zip(running.parameters(), updated.parameters(), strict=True))
    optimizer = _sgd(updated)
    for batch in batches:
        for copy, master in pairs:
            copy.data, copy.grad = master.data.to(policy.forward_weights, copy=True), None
        with torch.autocast(device.type, policy.autocast, enabled=policy.autocast is not None):
            value = loss(running, {name: tensor.to(device) for name, tensor in batch.items()})
        (value * policy.loss_scale).backward()
        for copy, master in pairs:
            master.grad = copy.grad.to(master.dtype) / policy.loss_scale
        optimizer.step()
    return {name: weight.detach().cpu() for name, weight in updated.named_parameters()}


def update_errors(found: Weights, expected: Weights, start: Weights) -> dict[str, float]:
    """For each parameter, how far `found` is from `expected`, over how far that is from `start`.

    Two right sums can round to neighbouring values of the stored type, so that much of each gap is let off.
    """
    errors = {}
    for name, wanted in expected.items():
        rounding = torch.finfo(wanted.dtype).eps * wanted.double().abs()
        gap = ((found[name].double() - wanted.double()).abs() - rounding).clamp(min=0).norm()
        update = (wanted.double() - start[name].double()).norm()
        errors[name] = 0.0 if gap == 0 else float((gap / update).nan_to_num(inf, inf))
    return errors


def _sgd(model: nn.Module) -> torch.optim.Optimizer:
    """Adam would hide a gradient of the wrong scale. The rate is high enough to move bf16 weights."""
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
