"""Making on the host the checks that CUDA makes inside its kernels.

A kernel that finds a bad index or probability ends the process's use of the GPU, even if the error is
caught. Set-up tries things that may well be wrong, so it looks before each such kernel starts.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

import torch
from torch import Tensor

from shardwise._torch_compat import DispatchMode, arguments_by_name

Arguments = dict[str, Any]


def asserts_on_host(device: torch.device) -> AbstractContextManager[Any]:
    """Inside, such a fault is a plain exception, as on the CPU. Each check waits for the device."""
    return _Checking() if device.type == "cuda" else nullcontext()


class _Checking(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "aten" and (check := _CHECKS.get(func.overloadpacket.__name__.strip("_"))):
            check(arguments_by_name(func, args, kwargs) | {"operator": func})
        return func(*args, **kwargs)


def _check_indices(indices: Tensor, size: int, lowest: int = 0) -> None:
    if indices.numel():
        for index in torch.stack([indices.min(), indices.max()]).tolist():
            if not lowest <= index < size:
                raise IndexError(f"index {index} is out of bounds for a dimension of size {size}")


def _require(holds: Tensor | bool, given: Arguments, what: str) -> None:
    if not (holds.all() if isinstance(holds, Tensor) else holds):
        raise RuntimeError(f"{given['operator']} needs {what}")


def _size_along(given: Arguments) -> int:
    return int(given["self"].size(given["dim"])) if given["self"].ndim else 1


def _along_dimension(given: Arguments) -> None:
    _check_indices(given["index"], _size_along(given))


def _index_fill(given: Arguments) -> None:
    _check_indices(given["index"], _size_along(given), -_size_along(given))


def _indexing(given: Arguments) -> None:
    sizes = list(given["self"].shape)
    for index in given["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if sizes and index is not None and not is_mask:
            _check_indices(index, sizes[0], -sizes[0])
        del sizes[: index.ndim if is_mask else 1]


def _flat_indexing(given: Arguments) -> None:
    _check_indices(given["index"], given["self"].numel(), -given["self"].numel())


def _lookup(given: Arguments) -> None:
    _check_indices(given["indices"], len(given["weight"] if "weight" in given else given["self"]))


def _classes(given: Arguments) -> None:
    scores, target = given["self"], given["target"]
    if "ignore_index" in given:
        target = target[target != given["ignore_index"]]
    _check_indices(target, scores.size(min(1, scores.ndim - 1)) if scores.ndim else 1)


def _unpooling(given: Arguments) -> None:
    _check_indices(given["indices"], prod(given["output_size"]))


def _probabilities(given: Arguments, *names: str) -> None:
    for values in (given[name] for name in names if isinstance(given[name], Tensor)):
        _require((values >= 0) & (values <= 1), given, "probabilities between 0 and 1")


def _bernoulli(given: Arguments) -> None:
    if "p" in given or given["operator"] is torch.ops.aten.bernoulli.default:
        _probabilities(given, "p" if "p" in given else "self")


def _multinomial(given: Arguments) -> None:
    odds = given["self"]
    holds = (odds.isfinite() & (odds >= 0)).all(-1) & (odds.sum(-1) > 0)
    _require(holds, given, "finite probabilities that are not negative, and not all zero")


def _masked_scatter(given: Arguments) -> None:
    mask, _ = torch.broadcast_tensors(given["mask"], given["self"])
    _require(
        mask.sum() <= given["source"].numel(), given, "an element of the source for each one in the mask"
    )


def _repeats(given: Arguments) -> None:
    if isinstance(repeats := given["repeats"], Tensor):
        _require(repeats >= 0, given, "repeats that are not negative")
        if "self" not in given and given.get("output_size") is not None:
            _require(repeats.sum() == given["output_size"], given, "repeats that add up to output_size")


_CHECKS: dict[str, Callable[[Arguments], None]] = {
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _along_dimension),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), _along_dimension),
    **dict.fromkeys(("index", "index_put", "index_put_impl", "unsafe_index", "unsafe_index_put"), _indexing),
    **dict.fromkeys(("take", "put"), _flat_indexing),
    **dict.fromkeys(
        ("embedding", "embedding_renorm", "embedding_bag", "embedding_bag_forward_only"), _lookup
    ),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"), _classes),
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), _unpooling),
    "index_fill": _index_fill,
    "binary_cross_entropy": lambda given: _probabilities(given, "self", "target"),
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "poisson": lambda given: _require(given["self"] >= 0, given, "rates that are not negative"),
    "masked_scatter": _masked_scatter,
    "repeat_interleave": _repeats,
    "assert_async": lambda given: _require(given["self"], given, given.get("assert_msg", "a true value")),
}
"""By operator, without its leading and trailing underscores."""
