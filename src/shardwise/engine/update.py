"""From summed gradients to new weights."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise._torch_compat import blend_all, scale_all
from shardwise.model.local_shard import LocalShard
from shardwise.parallel.parameters import Parameters

FIRST_LOSS_SCALE = 65536.0
_GROWTH_INTERVAL = 2000
"""Both are those of torch's GradScaler, so that fp16 skips the steps that it would skip on one device."""


@dataclass
class Progress:
    seed: int
    loss_scale: float | None
    """None unless the precision is fp16."""
    steps: int = 0
    attempts: int = 0
    """Skipped steps count here, so that the next one draws anew."""
    steps_at_scale: int = 0

    def resume(self, saved: dict[str, Any]) -> None:
        self.seed, self.steps, self.attempts = saved["seed"], saved["steps"], saved["attempts"]
        if self.loss_scale is not None:
            self.loss_scale = saved["loss_scale"] or FIRST_LOSS_SCALE
            self.steps_at_scale = saved["steps_at_scale"]

    def adjust_scale(self, *, overflowed: bool) -> None:
        if self.loss_scale is None:
            return
        self.steps_at_scale += 1
        if overflowed or self.steps_at_scale == _GROWTH_INTERVAL:
            self.loss_scale *= 0.5 if overflowed else 2
            self.steps_at_scale = 0


@dataclass(frozen=True)
class UpdateRule:
    clip_norm: float | None
    scheduler: Any
    """None if there is none, or if the user steps it."""
    ema: float | None


class Updater:
    def __init__(self, optimizer: Optimizer, parameters: Parameters, rule: UpdateRule) -> None:
        self._optimizer = optimizer
        self._parameters = parameters
        self._parts = parameters.optimized()
        self._rule = rule
        self.average: list[LocalShard] | None = None
        if rule.ema is not None:
            self.average = [replace(shard, tensor=_exact_copy(shard)) for shard in self._parts]

    def apply(self, scale: float, norm: float) -> None:
        """The gradients times `scale` are the batch's, and have this norm."""
        rule = self._rule
        if rule.clip_norm is not None:
            scale *= min(1.0, rule.clip_norm / (norm + 1e-6))  # As clip_grad_norm_ does.
        if scale != 1:
            scale_all([shard.tensor.grad for shard in self._parts if shard.tensor.grad is not None], scale)
        self._optimizer.step()
        publishing = self._parameters.publish()
        if self.average is not None and rule.ema is not None:
            parameters = [shard.tensor.detach() for shard in self._parts]
            blend_all([shard.tensor for shard in self.average], parameters, 1 - rule.ema)
        publishing.wait()
        if rule.scheduler is not None:
            rule.scheduler.step()


def _exact_copy(shard: LocalShard) -> torch.Tensor:
    """In 16 bits, an average's small steps would round to nothing."""
    return shard.tensor.detach().to(torch.promote_types(shard.tensor.dtype, torch.float32), copy=True)
