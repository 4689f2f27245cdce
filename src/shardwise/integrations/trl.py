"""What is particular to TRL's models. They are recognised without importing TRL."""

from typing import Any

from torch import Tensor

_WEIGHT, _BIAS = 1, 2


def fused_head_tokens(function: type, args: Any) -> list[Tensor] | None:
    """If this `autograd.Function` is TRL's fused head and loss: its arguments with one entry a token.

    It treats each token alone, in buffers and Triton kernels through which rows cannot be followed.
    """
    if not function.__module__.startswith("trl.") or function.__name__ != "ChunkedLogProbFunction":
        return None
    return [x for at, x in enumerate(args) if isinstance(x, Tensor) and at not in (_WEIGHT, _BIAS)]
