"""Each segment's activations and messages, in bytes, for any microbatch size."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from shardwise.planning.cost.communication import Operation, Route
from shardwise.planning.cost.ranges import Array
from shardwise.spec.profile import ByRows, Profile, Work


class Growth:
    """Many `ByRows` at once."""

    def __init__(self, quantities: Iterable[ByRows]) -> None:
        pairs = [(each.fixed, each.per_row) for each in quantities]
        self._fixed, self._per_row = np.array(pairs, dtype=float).reshape(-1, 2).T

    def at(self, rows: float) -> Array:
        sizes: Array = np.maximum(self._fixed + self._per_row * rows, 0.0)
        return sizes


class WorkBytes(NamedTuple):
    saved: Array
    recomputed_saved: Array
    forward_peak: Array
    backward_peak: Array


class Sizes:
    def __init__(self, profile: Profile) -> None:
        segments = profile.segments
        self._count = len(segments)
        self.unit = _work_bytes([segment.unit for segment in segments])
        self.glue = _work_bytes([segment.glue for segment in segments])
        # One value for each cut. Nothing crosses the model's two ends.
        self.entry, self.entry_gradient, self.entry_saved = (
            Growth([ByRows(), *(getattr(segment, name) for segment in segments[1:]), ByRows()])
            for name in ("entry_bytes", "entry_gradient_bytes", "entry_saved_bytes")
        )
        self._exchanges: dict[Operation, tuple[Array, Growth]] = {}
        for collective in ("all_reduce", "all_gather"):
            found = [
                (2 * index + exchange.backward, exchange.full_bytes)
                for index, segment in enumerate(segments)
                for exchange in segment.tp_collectives
                if exchange.operation == collective
            ]
            self._exchanges[collective] = np.array([at for at, _ in found], int), Growth(b for _, b in found)
        self.exchange_counts = self._by_segment(1, lambda _, sizes: np.ones_like(sizes))
        """In each segment's forward, and in its backward."""

    def exchange_seconds(self, route: Route, rows: float, call_seconds: float) -> Array:
        """What `tp` adds to each segment's forward, and to its backward."""
        return self._by_segment(
            rows, lambda collective, sizes: route.seconds(collective, sizes) + call_seconds
        )

    def exchange_wire_bytes(self, route: Route, rows: float) -> float:
        return float(self._by_segment(rows, route.wire_bytes).sum())

    def gathered_bytes(self, rows: float) -> Array:
        """What each segment's forward puts together from the `tp` ranks' parts."""
        gathered: Array = self._by_segment(
            rows, lambda collective, sizes: sizes * (collective == "all_gather")
        )[0]
        return gathered

    def _by_segment(self, rows: float, price: Callable[[Operation, Array], Array]) -> Array:
        totals = np.zeros(2 * self._count)
        for collective, (places, sizes) in self._exchanges.items():
            totals += np.bincount(places, price(collective, sizes.at(rows)), minlength=len(totals))
        return totals.reshape(-1, 2).T


def _work_bytes(works: list[Work]) -> Callable[[float, int], WorkBytes]:
    growth = Growth(
        quantity
        for work in works
        for quantity in (
            *(work.saved_bytes, work.divided_saved_bytes, work.recomputed_saved_bytes),
            *(work.forward_scratch_bytes, work.backward_scratch_bytes),
        )
    )

    def at(rows: float, tp: int) -> WorkBytes:
        """Temporaries are taken to be divided by `tp` in the same proportion as what is saved."""
        saved, divided, recomputed, forward, backward = growth.at(rows).reshape(-1, 5).T
        kept = 1 - np.minimum(divided / np.maximum(saved, 1), 1) * (1 - 1 / tp)
        return WorkBytes(saved * kept, recomputed, np.maximum(forward, saved) * kept, backward * kept)

    return at
