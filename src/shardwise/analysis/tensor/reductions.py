"""Recording how many elements each operator combines, to tell whether it runs across a split dimension.

Comparing values misses a term whose weight is still zero, or a clamp that does not bind yet. Sizes do not.
"""

from math import prod
from typing import Any

from torch import Tensor

from shardwise._torch_compat import DispatchMode, argument_defaults, argument_names

_PRODUCTS = {"mm": "self", "bmm": "self", "mv": "self", "addmm": "mat1", "baddbmm": "batch1", "addmv": "mat"}
"""The argument whose last dimension each matrix product sums over."""
_REARRANGEMENTS = {"cat", "stack", "glu", "index_select", "squeeze", "unsqueeze", "repeat_interleave"}
"""Operators that take a `dim`, but only to lay out or pair up elements."""


class Reductions(DispatchMode):
    """Records reductions, norms, matrix products, and whatever else works along a `dim`, such as a sort."""

    def __init__(self) -> None:
        super().__init__()
        self.extents: set[tuple[str, int]] = set()
        """Each operator's name, with the number of elements that it combined."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if hasattr(func, "overloadpacket") and not func.is_view and args and isinstance(args[0], Tensor):
            name = func.overloadpacket.__name__.removesuffix("_")
            given = (
                argument_defaults(func) | dict(zip(argument_names(func), args, strict=False)) | (kwargs or {})
            )
            if name in _PRODUCTS:  # Which of them `matmul` picks depends on the other dimensions.
                self.extents.add(("matmul", given[_PRODUCTS[name]].shape[-1]))
            elif (extent := _extent(name, args[0], given, result)) is not None:
                self.extents.add((name, extent))
        return result


def _extent(name: str, x: Tensor, given: dict[str, Any], result: Any) -> int | None:
    if name in _REARRANGEMENTS or name.startswith(("unsafe_split", "new_")) or x.dim() == 0:
        return None
    if "normalized_shape" in given:
        return int(prod(given["normalized_shape"]))
    if name == "native_group_norm":
        return int(given["C"] // given["group"] * given["HxW"])
    if "dim" in given or "dims" in given:
        dims = given.get("dim", given.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims or range(x.dim())
        return prod(x.shape[dim] for dim in dims)
    return x.numel() if isinstance(result, Tensor) and result.dim() == 0 else None
