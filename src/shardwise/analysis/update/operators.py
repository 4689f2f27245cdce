"""Which of torch's operators treat each element of a parameter alone."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardwise.data.tree import tensors_in

_UNTAGGED = frozenset(
    {
        *("copy", "fill", "zero", "_to_copy", "floor_divide", "__and__", "__or__", "__xor__"),
        *("__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"),
        *("detach", "alias", "lift_fresh", "view_as_real", "view_as_complex", "_conj"),
        *("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"),
    }
)
"""Elementwise, though torch does not tag them as pointwise."""
_RESHAPES = frozenset({"view", "_unsafe_view", "_reshape_alias", "expand"})
_FILLS = frozenset({"zeros_like", "ones_like", "empty_like", "full_like"})


@cache
def base_name(operator: Any) -> str:
    """As "add" for `aten.add_.Tensor` and `aten._foreach_add.List`. Outside aten, with its namespace."""
    name: str = operator.overloadpacket.__name__.removeprefix("_foreach_")
    name = name if name.endswith("__") else name.removesuffix("_")
    return name if operator.namespace == "aten" else f"{operator.namespace}.{name}"


@cache
def works_on_lists(operator: Any) -> bool:
    """Whether it is one operation for each index of its lists of tensors."""
    return str(operator).startswith(("aten._foreach_", "aten._fused_"))


def takes_only_shape(operator: Any) -> bool:
    return base_name(operator) in _FILLS


def takes_only_dtype(operator: Any) -> bool:
    return base_name(operator).startswith("new_")


def is_elementwise(operator: Any, args: Sequence[Any], parameter: Tensor) -> bool:
    """For a call on tensors that each have one element for each of `parameter`'s, or one for all."""
    name = base_name(operator)
    if name in _RESHAPES:
        if isinstance(args[1], torch.dtype):
            return bool(args[1].itemsize == args[0].dtype.itemsize)
        return tuple(args[1]) in ((-1,), (parameter.numel(),), tuple(parameter.shape))
    if name == "index_put":  # tensor[mask] = number
        masks = tensors_in(args[1])
        return [(x.dtype, x.shape) for x in masks] == [(torch.bool, args[0].shape)] and not args[2].ndim
    return is_pointwise(operator)


@cache
def is_pointwise(operator: Any) -> bool:
    """torch's tags have gaps among the in-place and the foreach forms, so the plain form decides."""
    name = base_name(operator)
    if name in _UNTAGGED or torch.Tag.pointwise in operator.tags:
        return True
    if operator.namespace != "aten" or name in ("max", "min") or not hasattr(torch.ops.aten, name):
        return False  # Some forms of these two are reductions.
    plain = getattr(torch.ops.aten, name)
    return any(torch.Tag.pointwise in getattr(plain, overload).tags for overload in plain.overloads())
