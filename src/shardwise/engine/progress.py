"""How far training has come: the counts of steps, the seed, and fp16's loss scale."""

from dataclasses import dataclass
from typing import Any

FIRST_LOSS_SCALE = 65536.0
_GROWTH_INTERVAL = 2000
"""Both are those of torch's GradScaler, so that fp16 skips the steps that it would skip on one device."""


@dataclass
class Progress:
    """Its field names are keys in checkpoints."""

    seed: int
    loss_scale: float | None
    """None unless the precision is fp16."""
    steps: int = 0
    attempts: int = 0
    """The batches trained on, also those whose update was skipped. Each gets random numbers of its own."""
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
