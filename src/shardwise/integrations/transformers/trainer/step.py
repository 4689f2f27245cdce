"""`Step`: the engine's part in one optimizer step of the host's loop."""

from math import nan
from typing import Any

import torch
from torch import Tensor

from shardwise.distributed.world import world
from shardwise.engine.result import StepResult
from shardwise.integrations.transformers.trainer.batches import for_engine
from shardwise.integrations.transformers.trainer.lifecycle import Lifecycle
from shardwise.model.optimizer import set_mode


class Step:
    """The host calls `backward` for each batch, takes `grad_norm`, and then calls `update`."""

    def __init__(self, host: Any, lifecycle: Lifecycle) -> None:
        self._host, self._lifecycle = host, lifecycle
        self.grad_norm = torch.tensor(nan, dtype=torch.float64)
        """`update` fills it in, before the host logs it."""
        self.batches_seen = 0
        self._updated: StepResult | None = None

    def backward(self, batch: Any, num_items_in_batch: Any, *, may_update: bool) -> Tensor:
        host, lifecycle = self._host, self._lifecycle
        trainer, batches = lifecycle.running(batch), host.current_gradient_accumulation_steps
        host.model.train()
        set_mode(host.optimizer, training=True)
        batch = for_engine(batch, splits_first=lifecycle.splits_first)
        with lifecycle.loss.of_batch(num_items_in_batch, batches=batches):
            if batches == 1 and may_update:  # The gradients are then summed while backward still runs.
                result = self._updated = trainer.step(batch)
            else:
                result = trainer.backward(batch)
        self.batches_seen += 1
        lifecycle.loss.replay(result.metrics)
        return torch.tensor(result.loss, device=world().device)

    def update(self) -> bool:
        """Tells whether the scheduler must wait, as it does for a step that overflowed in fp16."""
        trainer = self._lifecycle.running()
        result, self._updated = self._updated or trainer.update(), None
        self.grad_norm.fill_(result.grad_norm)
        return result.skipped and trainer.plan.precision == "fp16"
