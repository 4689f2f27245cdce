"""Running a model in true fp32, so that rounding cannot hide a difference between two runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardwise._torch_compat import fp32_precision, old_cudnn_switch_ignored, set_fp32_precision
from shardwise.model.precision import HALF_DTYPES

_BACKENDS = ("cuda", "mkldnn")
_PARENTS = [(backend, "all") for backend in ("generic", *_BACKENDS)]
_MATMULS = [(backend, "matmul") for backend in _BACKENDS]
_OTHERS = [(backend, operator) for backend in _BACKENDS for operator in ("conv", "rnn")]


def fp32_precisions() -> tuple[str, ...]:
    """How each backend rounds fp32 products. torch's older getters raise if the script mixed its switches."""
    return tuple(fp32_precision(*switch) for switch in (*_MATMULS, *_OTHERS))


@contextmanager
def exact_matmuls() -> Iterator[None]:
    """Keeps fp32 products from being rounded to TF32, which varies with a slice's shape.

    A switch that the script never set follows its parent, and must go on doing so afterwards.
    """
    with ExitStack() as undo:

        def change(switch: tuple[str, str], precision: str) -> None:
            undo.callback(set_fp32_precision, *switch, fp32_precision(*switch))
            set_fp32_precision(*switch, precision)

        for switch in _PARENTS:  # From the top down, so that each reads as its own value.
            change(switch, "none")
        for switch in _MATMULS:
            change(switch, "ieee")
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        change(_PARENTS[0], "ieee")
        for switch in _OTHERS:
            if fp32_precision(*switch) != "ieee":
                change(switch, "ieee")
        undo.enter_context(old_cudnn_switch_ignored())
        yield


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES.values() else tensor


@contextmanager
def fp32_operators(device: torch.device) -> Iterator[None]:
    """Autocast towards fp32, for a model that counts on autocast to match its 16-bit tensors to fp32 ones.

    `torch.autocast` refuses that dtype on the CPU, though its kernels take it.
    """
    kind = device.type
    was_enabled, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    torch.set_autocast_enabled(kind, True)
    torch.set_autocast_dtype(kind, torch.float32)
    try:
        yield
    finally:
        torch.set_autocast_enabled(kind, was_enabled)
        torch.set_autocast_dtype(kind, dtype)


class FusedAttention(TorchFunctionMode):
    """Repeats grouped key/value heads, which CUDA's only fused fp32 attention does not take.

    The unfused one holds a matrix of every position against every other, for each head.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and kwargs.get("enable_gqa"):
            given = dict(zip(("query", "key", "value"), args, strict=False)) | kwargs
            query, key, value = given.pop("query"), given.pop("key"), given.pop("value")
            key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
            return func(query, key, value, *args[3:], **given | {"enable_gqa": False})
        return func(*args, **kwargs)
