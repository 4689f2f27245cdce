"""Each segment's activations, pipeline messages and `tp` collectives, in bytes, for any microbatch size."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from shardwise.planning.cost.communication import Route
from shardwise.planning.cost.ranges import Array, ByRowsArray
from shardwise.spec.cluster import Operation
from shardwise.spec.profile import ByRows, PartCost, Profile


class WorkBytes(NamedTuple):
    """The memory of each segment's unit, or of each one's glue. `spec.profile.PartCost` has the meanings."""

    saved: Array
    recomputed_saved: Array
    forward_peak: Array
    backward_peak: Array


class WorkSizes:
    """Many `PartCost`s' memory at once."""

    def __init__(self, works: list[PartCost]) -> None:
        self._sizes = ByRowsArray(
            quantity
            for work in works
            for quantity in (
                work.saved_bytes,
                work.divided_saved_bytes,
                work.recomputed_saved_bytes,
                work.forward_scratch_bytes,
                work.backward_scratch_bytes,
            )
        )

    def at(self, rows: float, tp: int) -> WorkBytes:
        """On one `tp` rank: `saved - divided * (1 - 1 / tp)`. Temporaries shrink in proportion."""
        saved, divided, recomputed, forward, backward = self._sizes.at(rows).reshape(-1, 5).T
        fraction = 1 - np.minimum(divided / np.maximum(saved, 1), 1) * (1 - 1 / tp)
        return WorkBytes(
            saved=saved * fraction,
            recomputed_saved=recomputed,
            forward_peak=np.maximum(forward, saved) * fraction,
            backward_peak=backward * fraction,
        )


class SegmentSizes:
    """A profile's sizes as arrays. The `entry` ones have a value for each cut, and zeros at the two ends."""

    def __init__(self, profile: Profile) -> None:
        segments = profile.segments
        self._count = len(segments)
        self.unit = WorkSizes([segment.unit for segment in segments])
        self.glue = WorkSizes([segment.glue for segment in segments])
        self.entry, self.entry_gradient, self.entry_saved = (
            ByRowsArray([ByRows(), *(getattr(segment, name) for segment in segments[1:]), ByRows()])
            for name in ("entry_bytes", "entry_gradient_bytes", "entry_saved_bytes")
        )
        self._collectives: dict[Operation, tuple[Array, ByRowsArray]] = {}
        for operation in ("all_reduce", "all_gather"):
            found = [
                (2 * index + collective.backward, collective.full_bytes)
                for index, segment in enumerate(segments)
                for collective in segment.tp_collectives
                if collective.operation == operation
            ]
            passes = np.array([index for index, _ in found], int)
            self._collectives[operation] = passes, ByRowsArray(size for _, size in found)
        self.tp_collective_counts = self._sum_by_pass(1, lambda _, sizes: np.ones_like(sizes))
        """In each segment's forward, and in its backward."""
        self.tp_seconds = cache(self._tp_seconds)

    def _tp_seconds(self, route: Route, rows: float, call_seconds: float) -> Array:
        """What `tp`'s collectives add to each segment's forward, and to its backward."""
        return self._sum_by_pass(
            rows, lambda operation, sizes: route.seconds(operation, sizes) + call_seconds
        )

    def tp_wire_bytes(self, route: Route, rows: float) -> float:
        """What a `tp` rank sends for one microbatch, in the whole model."""
        return float(self._sum_by_pass(rows, route.wire_bytes).sum())

    def tp_gathered_bytes(self, rows: float) -> Array:
        """What each segment's forward all-gathers from the `tp` ranks."""
        gathered: Array = self._sum_by_pass(
            rows, lambda operation, sizes: sizes * (operation == "all_gather")
        )[0]
        return gathered

    def _sum_by_pass(self, rows: float, cost: Callable[[Operation, Array], Array]) -> Array:
        """The sum of `cost` over the collectives in each segment's forward, and in its backward."""
        totals = np.zeros(2 * self._count)
        for operation, (passes, sizes) in self._collectives.items():
            totals += np.bincount(passes, cost(operation, sizes.at(rows)), minlength=len(totals))
        return totals.reshape(-1, 2).T
