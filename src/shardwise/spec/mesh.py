"""Where each rank sits along a layout's axes."""

from math import prod
from typing import NamedTuple

from shardwise.spec.layout import Layout


class MeshCoordinate(NamedTuple):
    pp: int
    dp: int
    fsdp: int
    tp: int


class Mesh:
    """The first `layout.devices` ranks, arranged by `axes`, outermost first."""

    def __init__(self, layout: Layout, axes: tuple[str, ...]) -> None:
        self.layout = layout
        self.axes = axes
        self._sizes = {axis: getattr(layout, axis) for axis in MeshCoordinate._fields}
        self._strides = {
            axis: prod(self._sizes[inner] for inner in axes[axes.index(axis) + 1 :])
            for axis in MeshCoordinate._fields
        }

    def coordinate(self, rank: int) -> MeshCoordinate | None:
        """None for a rank that idles."""
        if rank >= self.layout.devices:
            return None
        return MeshCoordinate(
            *(rank // self._strides[axis] % self._sizes[axis] for axis in MeshCoordinate._fields)
        )

    def rank(self, place: MeshCoordinate) -> int:
        return sum(
            index * self._strides[axis] for axis, index in zip(MeshCoordinate._fields, place, strict=True)
        )

    def groups(self, *axes: str) -> list[tuple[int, ...]]:
        """Every group of ranks that differ only along `axes`, in ascending order."""
        members = self._offsets(set(axes))
        firsts = self._offsets(set(self.axes) - set(axes))
        return [tuple(first + member for member in members) for first in firsts]

    def _offsets(self, axes: set[str]) -> list[int]:
        offsets = [0]
        for axis in axes:
            steps = range(0, self._sizes[axis] * self._strides[axis], self._strides[axis])
            offsets = [offset + step for offset in offsets for step in steps]
        return sorted(offsets)
