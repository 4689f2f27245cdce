"""What a step reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepResult:
    """Equal on every rank."""

    loss: float
    """Of the whole batch."""
    metrics: dict[str, float]
    """The weighted means of what the loss returned beside itself."""
    grad_norm: float
    """Over the whole model, before clipping."""
    skipped: bool
    """No update was made, because the loss or a gradient was not finite, or the batch counted nothing."""
