"""The bytes that a kernel reads and writes in device memory, if it touches each element once."""

from functools import cache

import torch

_TOUCHES_NO_DATA = {"resize_", "is_set_to", "record_stream"}
_OVERWRITES = {"copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "random_", "exponential_"}
# These read, of their first argument, only as much as they write.
_GATHERS = {"index", "index_select", "gather", "take", "nll_loss_forward"}
# These touch, of their first argument, only as much as the argument named here holds.
_SCATTERS = {"_index_put_impl_": "values", "index_add_": "source", "index_copy_": "source"}
_SCATTERS |= {"scatter_": "src", "scatter_add_": "src"}


@cache
def schema_of(name, overload):
    return getattr(getattr(torch.ops.aten, name), overload or "default")._schema


def distinct_bytes(value):
    """As in device/kernels.h, for a tensor or a list of them."""
    if isinstance(value, list | tuple):
        return sum(map(distinct_bytes, value))
    if not isinstance(value, torch.Tensor) or not value.is_cuda or not value.numel():
        return 0
    size_bytes = value.itemsize
    for size, stride in zip(value.shape, value.stride(), strict=True):
        size_bytes *= size if stride else 1
    return size_bytes


def moved_bytes(name, overload, argument_bytes, result_bytes):
    """`argument_bytes` is by position, and `result_bytes` counts only new tensors."""
    if name in _TOUCHES_NO_DATA:
        return 0
    arguments = schema_of(name, overload).arguments
    sizes = {argument.name: argument_bytes[index] for index, argument in enumerate(arguments)}
    first = arguments[0].name
    if name in _GATHERS:
        sizes[first] = min(sizes[first], result_bytes + sizes.get("out", 0))
    if _SCATTERS.get(name) in sizes:
        sizes[first] = min(sizes[first], sizes[_SCATTERS[name]])
    if name == "nll_loss_backward":  # It reads only the shape of the log-probabilities.
        sizes["self"] = 0
    return result_bytes + sum(sizes[each.name] * _passes(name, each, sizes) for each in arguments)


def _passes(name, argument, sizes):
    """2 for an argument that is both read and written, and otherwise 1."""
    if not argument.is_write or argument.is_out or name in _OVERWRITES:
        return 1
    if name.startswith("_fused_") and argument.name == "grads":  # An optimizer writes them only to unscale.
        return 2 if sizes.get("grad_scale") else 1
    return 2
