"""`Outline`: a unit's result without its data, from which any process can build a stand-in."""

import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from shardwise.data.tree import tensors_in


class TensorSpec(NamedTuple):
    """What it takes to allocate a tensor like another."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Those of a dense copy, which keeps the order of the dimensions in memory."""
    dtype: torch.dtype
    on_host: bool
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        strides, size = [0] * tensor.ndim, 1
        order = range(tensor.ndim)
        if not tensor.is_contiguous() and 0 not in tensor.stride():
            order = sorted(order, key=lambda dim: -tensor.stride()[dim])  # type: ignore[assignment]
        for dim in reversed(order):
            strides[dim] = size
            size *= max(tensor.shape[dim], 1)
        return cls(
            shape=tuple(tensor.shape),
            strides=tuple(strides),
            dtype=tensor.dtype,
            on_host=tensor.is_cpu,
            requires_grad=tensor.requires_grad,
        )

    def device(self, accelerator: torch.device) -> torch.device:
        return torch.device("cpu") if self.on_host else accelerator

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class Leaf(NamedTuple):
    """One tensor of a result."""

    spec: TensorSpec
    position: int | None
    """Its index in `tensors_in(result)`. None if it is hidden inside some other object."""
    argument: int | None
    """Its index in `tensors_in(inputs)`, if the unit handed back one of its arguments."""


class Outline(NamedTuple):
    skeleton: bytes
    """The result, pickled with an index into `leaves` for each tensor."""
    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, result: Any, inputs: Any) -> "Outline":
        skeleton, tensors = taken_apart(result)
        positions, arguments = first_places(tensors_in(result)), first_places(tensors_in(inputs))
        leaves = (Leaf(TensorSpec.of(each), positions.get(each), arguments.get(each)) for each in tensors)
        return cls(skeleton, tuple(leaves))

    def build(self, make: Callable[[Leaf], Tensor]) -> Any:
        return put_together(self.skeleton, [make(leaf) for leaf in self.leaves])


def taken_apart(result: Any) -> tuple[bytes, list[Tensor]]:
    """Any object, pickled with an index in place of each of its tensors, and those tensors."""
    try:
        return _dump(_Dumper, result)
    except (pickle.PicklingError, AttributeError):  # A class that was defined inside a function.
        return _dump(_ClassDumper, result)


def put_together(skeleton: bytes, tensors: list[Tensor]) -> Any:
    return _Loader(skeleton, tensors).load()


def first_places(tensors: list[Tensor]) -> dict[Tensor, int]:
    """The index at which each tensor first appears."""
    return {tensor: index for index, tensor in reversed(list(enumerate(tensors)))}


class _Loader(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]


class _Dumper(pickle.Pickler):
    indices: dict[Tensor, int]

    def persistent_id(self, value: Any) -> int | None:
        return self.indices.setdefault(value, len(self.indices)) if isinstance(value, Tensor) else None


class _ClassDumper(_Dumper, cloudpickle.Pickler):  # type: ignore[misc]
    """Also writes out the classes that cannot be imported by name."""


def _dump(dumper_class: type[_Dumper], result: Any) -> tuple[bytes, list[Tensor]]:
    stream = io.BytesIO()
    dumper = dumper_class(stream)
    dumper.indices = {}
    dumper.dump(result)
    return stream.getvalue(), list(dumper.indices)
