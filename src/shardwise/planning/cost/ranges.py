"""Arrays of costs: sizes at any number of rows, and sums and maxima over many ranges of segments at once."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardwise.spec.profile import ByRows

Array: TypeAlias = NDArray[Any]


class ByRowsArray:
    """Many `ByRows` at once."""

    def __init__(self, quantities: Iterable[ByRows]) -> None:
        pairs = [(each.fixed, each.per_row) for each in quantities]
        self._fixed, self._per_row = np.array(pairs, dtype=float).reshape(-1, 2).T

    def at(self, rows: float) -> Array:
        sizes: Array = np.maximum(self._fixed + self._per_row * rows, 0.0)
        return sizes


class Series:
    """One value for each segment. A range is `[start, stop)`, and is never empty."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self.before = np.concatenate(([0.0], values.cumsum()))
        """`before[i]` is the sum of the values before segment `i`."""
        self.total = float(self.before[-1])

    def sum(self, starts: Array, stops: Array) -> Array:
        sums: Array = self.before[stops] - self.before[starts]
        return sums

    def max(self, starts: Array, stops: Array) -> Array:
        """Each range's largest value, from a sparse table: two power-of-two windows cover any range."""
        level = np.frexp(stops - starts)[1] - 1
        maxima: Array = np.maximum(self._windows[level, starts], self._windows[level, stops - (1 << level)])
        return maxima

    @cached_property
    def _windows(self) -> Array:
        """`[level, start]` is the largest of the `2**level` values from `start` on."""
        windows = np.empty((len(self.values).bit_length(), len(self.values)))
        windows[:] = self.values
        for level in range(1, len(windows)):
            half = 1 << (level - 1)
            np.maximum(windows[level - 1, :-half], windows[level - 1, half:], out=windows[level, :-half])
        return windows


def preceding(values: Array) -> Array:
    """Each value's predecessor, and 0 for the first."""
    return np.concatenate(([0.0], values[:-1]))


def following(values: Array) -> Array:
    """Each value's successor, and 0 for the last."""
    return np.concatenate((values[1:], [0.0]))
