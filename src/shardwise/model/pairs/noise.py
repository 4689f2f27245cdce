"""Numbers to check a split with, and how closely its results must agree.

Noise needs none of the model's weights, and is not blinded by weights that start at zero.
"""

from math import prod

import torch
from torch import Tensor

from shardwise.spec.precision import POLICIES, Precision

_POOL_ITEMS = 16381  # A prime, so that the noise repeats in step with no tensor's shape.


class Noise:
    """Fixed, irregular numbers. Reading them is no random operator, so they outlast `steady_draws`."""

    def __init__(self, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        self._pool = torch.randn(_POOL_ITEMS, generator=generator, device="cpu").to(device)

    def make(self, shape: tuple[int, ...], key: int) -> Tensor:
        items = prod(shape)
        noise = self._pool.roll(997 * key).repeat(-(-items // _POOL_ITEMS))[:items].view(shape)
        # Shares of even noise have the statistics of the whole, which would hide a norm across them.
        return noise * torch.linspace(0.5, 1.5, shape[-1], device=noise.device) if shape else noise


def tolerance_for(tensors: list[Tensor], precision: Precision) -> float:
    """Both sides run the same operators on the same numbers, so only the order of sums may differ."""
    coarsest = max(torch.finfo(tensor.dtype).eps for tensor in tensors)
    return max(2 * coarsest, {None: 1e-4, "fp16": 2e-3, "bf16": 1.6e-2}[POLICIES[precision].half])


def agree(found: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    for one, other in zip(found, expected, strict=True):
        if one.shape != other.shape:
            return False
        # Masks hold infinities, and a row that is all masked may give NaN.
        one, other = (x.detach().float().nan_to_num(0, 0, 0).clamp(-1e9, 1e9) for x in (one, other))
        if (one - other).norm() > tolerance * other.norm():
            return False
    return True
