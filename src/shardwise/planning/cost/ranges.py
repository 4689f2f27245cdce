"""Sums and maxima over many ranges of segments at once."""

from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Series:
    """One value for each segment. A range is `[start, stop)`, and is never empty."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self.before = np.concatenate(([0.0], values.cumsum()))
        self.total = float(self.before[-1])

    def sum(self, starts: Array, stops: Array) -> Array:
        sums: Array = self.before[stops] - self.before[starts]
        return sums

    def max(self, starts: Array, stops: Array) -> Array:
        """Two windows whose length is a power of two cover any range."""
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
