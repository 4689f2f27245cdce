"""`Labels`: which rows each element of each tensor depends on.

A label has one bit for each row. Labels belong to storages, so views and writes in place need no rule. They
are read as an array that broadcasts to the tensor: of shape (4, 1, 1), say, for 4 rows of any length.
"""

import weakref
from dataclasses import dataclass
from functools import lru_cache, partial
from math import gcd
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardwise._torch_compat import storage_key

Array = NDArray[np.int64]

MOST_ROWS = 60
MOST_DOUBLED_ROWS = MOST_ROWS // 2
ROWS = (1 << MOST_ROWS) - 1
POSITION = 1 << MOST_ROWS
"""Marks a number that tells where its row lies in the batch, which a slice would tell otherwise."""
SELECTED = POSITION << 1
"""Marks what a mask has picked. How many entries each row has then depends on its values."""


@dataclass(slots=True)
class Entry:
    """What is known of one storage. The byte at `offset` has the label `table[offset // block % len]`."""

    storage: Any
    """A weak reference."""
    block: int
    table: Array
    is_mixed: bool = False
    """Some element depends on several rows."""
    cause: str | None = None
    """Why slices cannot give its values, and those of all that is computed from it."""
    total: Any = None
    """If it is mixed but has no `cause`: how it adds up."""
    written_at: int = 0


class Labels:
    """The entries of the storages that depend on rows. An entry goes when its storage does."""

    def __init__(self) -> None:
        self.entries: dict[int | None, Entry] = {}

    def entry(self, tensor: Tensor) -> Entry | None:
        return self.entries.get(storage_key(tensor))

    def read(self, tensor: Tensor) -> Array:
        entry = self.entry(tensor)
        if entry is None or not tensor.numel():
            return uniform(0, tensor.ndim)
        if len(entry.table) == 1:
            return entry.table.reshape((1,) * tensor.ndim)
        _, offsets = _offsets(*_geometry(tensor), entry.block, entry.block * len(entry.table))
        return compact(entry.table[offsets // entry.block % len(entry.table)])

    def write(self, tensor: Tensor, labels: Array) -> Entry:
        """Where `tensor` is only a part of its storage, the labels add to those that are there."""
        storage, key = tensor.untyped_storage(), storage_key(tensor)
        if (entry := self.entries.get(key)) is None:
            reference = weakref.ref(storage, partial(_forget, self.entries, key))
            entry = self.entries[key] = Entry(reference, max(storage.nbytes(), 1), uniform(0, 1))
        shape, strides, offset = _geometry(tensor)
        varying = sorted(varying_dims(labels), key=lambda dim: -strides[dim])
        if tensor.nbytes == storage.nbytes() and len(varying) < 2 and 0 not in strides:
            entry.block, entry.table = strides[varying[0]] if varying else tensor.nbytes, labels.ravel()
            entry.block = entry.block or 1
        elif tensor.numel():
            block = gcd(entry.block, *(strides[dim] for dim in varying))
            block, offsets = _offsets(shape, strides, offset, block, 0)
            starts = np.arange(0, storage.nbytes(), block)
            table = entry.table[starts // entry.block % len(entry.table)]
            np.bitwise_or.at(table, *np.broadcast_arrays(offsets // block, labels))
            entry.block, entry.table = block, table
        entry.is_mixed = is_mixed(entry.table)
        return entry


def uniform(label: int, ndim: int) -> Array:
    return np.full((1,) * ndim, label, dtype=np.int64)


def in_order(rows: int, shape: tuple[int, ...], dim: int = 0) -> Array:
    """The labels of a tensor whose `dim` holds as many entries of each row, one row after another."""
    labels = np.repeat(1 << np.arange(rows, dtype=np.int64), shape[dim] // rows)
    return along(labels, dim, len(shape))


def along(labels: Array, dim: int, ndim: int) -> Array:
    return labels.reshape([-1 if each == dim else 1 for each in range(ndim)])


def is_mixed(labels: Array) -> bool:
    rows = labels & ROWS
    return bool((rows & (rows - 1)).any())


def across(labels: Array, dims: Any = None) -> Array:
    """The union along these dimensions, or all, which are kept with size 1."""
    if labels.size == 1:
        return labels
    axis = tuple({dim % labels.ndim for dim in np.ravel(dims)}) if dims is not None else None
    return np.asarray(np.bitwise_or.reduce(labels, axis=axis, keepdims=True))


def union(labels: Array) -> int:
    return int(np.bitwise_or.reduce(labels, axis=None))


def varying_dims(labels: Array) -> list[int]:
    """Of compact labels."""
    return [dim for dim, size in enumerate(labels.shape) if size > 1]


def compact(labels: Array) -> Array:
    """The same labels, with size 1 along each dimension where they do not vary."""
    labels = np.asarray(labels)
    if not labels.size:
        return uniform(0, labels.ndim)
    for dim in varying_dims(labels):
        first = labels[(slice(None),) * dim + (slice(1),)]
        if (labels == first).all():
            labels = first
    return labels


def _geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The shape, and the strides and offset in bytes."""
    size = tensor.element_size()
    return (
        tuple(tensor.shape),
        tuple([x * size for x in tensor.stride()]),
        int(tensor.storage_offset() * size),
    )


@lru_cache(256)
def _offsets(
    shape: tuple[int, ...], strides: tuple[int, ...], offset: int, block: int, period: int
) -> tuple[int, Array]:
    """A divisor of `block`, and the view's offsets but for the dimensions that stay within such a block.

    Dimensions whose stride is a multiple of `period` are left out too.
    """
    dims = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    dims = sorted((dim for dim in dims if not period or strides[dim] % period), key=strides.__getitem__)
    for inner in range(len(dims), -1, -1):
        grain = gcd(block, *(strides[dim] for dim in dims[inner:]))
        if offset % grain + sum(strides[dim] * (shape[dim] - 1) for dim in dims[:inner]) < grain:
            break
    offsets = uniform(offset, len(shape))
    for dim in dims[inner:]:
        offsets = offsets + along(np.arange(shape[dim]) * strides[dim], dim, len(shape))
    return grain, offsets


def _forget(entries: dict[int | None, Entry], key: int | None, _reference: Any) -> None:
    entries.pop(key, None)
