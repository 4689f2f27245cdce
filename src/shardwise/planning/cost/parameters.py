"""The parameters that a range of segments needs on one rank, and how `fsdp` gathers them."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from shardwise.planning.cost.ranges import Array, Series
from shardwise.spec.fsdp import kept_for_backward
from shardwise.spec.precision import POLICIES
from shardwise.spec.profile import Profile
from shardwise.spec.structure import ParameterSpec


class ParameterBytes(NamedTuple):
    """Bytes before any sharding by `fsdp` or `zero`."""

    bytes: Array
    """In their master types."""
    trainable_bytes: Array
    tensors: Array
    """How many are trainable."""
    rounded_bytes: Array
    """Of the 16-bit copies that forward uses in place of fp32 masters."""
    gathered_bytes: Array
    """In the types that `fsdp` gathers."""
    loose_bytes: Array
    """Of those, the ones that belong to no one unit, which `fsdp` keeps whole through a step."""
    loose_trainable_bytes: Array
    tied_bytes: Array
    """Trainable, and needed outside the range too."""


_SUMS = len(ParameterBytes._fields) - 1
_TRAINABLE = ParameterBytes._fields.index("trainable_bytes")


class ParameterTables:
    """Attributes that are arrays have a value for each segment."""

    def __init__(self, profile: Profile, tp: int) -> None:
        count, divided = len(profile.segments), profile.tensor_split.divided_parameters
        shares = [(each, 1 / tp if each.name in divided else 1.0) for each in profile.structure.parameters]
        self._tabulate_ranges(shares, count)
        self._tabulate_calls(shares, count)
        self._tabulate_copies(shares, profile)
        self.backward_gathers = np.array([not call.lookup for call in profile.structure.calls])
        """Whether backward reads the call's weights, unless it is recomputed."""
        units = np.flatnonzero(self.unit_bytes)
        self.kept = np.zeros(count, dtype=bool)
        """Whether the call's weights are still gathered when backward comes to it."""
        self.kept[units[len(units) - kept_for_backward(self.unit_bytes[units].tolist()) :]] = True
        self.whole = self.held(np.array([0]), np.array([count]))

    def held(self, starts: Array, stops: Array, pp: int | None = None) -> ParameterBytes:
        """With `pp`, the ranges are a pipeline's stages, and a position holds a shared weight only once."""
        uses = self._uses_before[stops] - self._uses_before[starts]
        needed = uses > 0
        if pp is not None and len(starts) > pp:
            rounds = uses.reshape(len(starts) // pp, pp, len(self._shared))
            needed &= (rounds.cumsum(axis=0) == rounds).reshape(uses.shape)
            uses = np.tile(rounds.sum(axis=0), (len(rounds), 1))
        sums = self._own_before[stops] - self._own_before[starts] + needed @ self._shared
        tied = (needed & (uses < self._uses_before[-1])) @ self._shared[:, _TRAINABLE]
        return ParameterBytes._make([*(sums[..., column] for column in range(_SUMS)), tied])

    def _tabulate_ranges(self, shares: list[tuple[ParameterSpec, float]], count: int) -> None:
        sums: dict[tuple[int, ...], Array] = defaultdict(lambda: np.zeros(_SUMS))
        for parameter, share in shares:
            sums[parameter.segments] += _sums(parameter, share)
        own = np.array([sums.pop((segment,), np.zeros(_SUMS)) for segment in range(count)])
        self._own_before = np.concatenate((np.zeros((1, _SUMS)), own.cumsum(axis=0)))
        self._shared = np.array(list(sums.values())).reshape(-1, _SUMS)
        uses = np.zeros((count + 1, len(sums)))
        first, last = own[:, _TRAINABLE].copy(), own[:, _TRAINABLE].copy()
        for group, (segments, row) in enumerate(sums.items()):
            uses[[segment + 1 for segment in segments or range(count)], group] = 1
            if segments:
                first[segments[0]] += row[_TRAINABLE]
                last[segments[-1]] += row[_TRAINABLE]
        self._uses_before = uses.cumsum(axis=0)
        self.completed_bytes = Series(first)
        """The gradients that each segment's backward is the last to add to."""
        self.started_bytes = Series(last)
        """Those that it is the first to add to."""

    def _tabulate_calls(self, shares: list[tuple[ParameterSpec, float]], count: int) -> None:
        self.unit_bytes = np.zeros(count)
        """What `fsdp` gathers for each call."""
        self.unit_trainable_bytes = np.zeros(count)
        """What it scatters after each."""
        self.unit_gradient_bytes = np.zeros(count)
        """The same gradients as autograd makes them, in the gathered types."""
        self.waiting_bytes, self.loose_waiting_bytes = np.zeros(count), np.zeros(count)
        """Autograd holds a shared weight's gradient from its last use back to its first. Under `fsdp`, only
        that of a loose weight."""
        largest, newest, newest_loose = np.zeros((3, count))
        for parameter, share in shares:
            summed, fresh = (
                size * share * parameter.trainable for size in (parameter.bytes, parameter.compute_bytes)
            )
            for segment in parameter.segments:
                largest[segment], newest[segment] = max(largest[segment], summed), max(newest[segment], fresh)
                if parameter.unit is not None:
                    self.unit_bytes[segment] += parameter.gathered_bytes * share
                    self.unit_trainable_bytes[segment] += summed
                    self.unit_gradient_bytes[segment] += (
                        parameter.gathered_bytes * share * parameter.trainable
                    )
                else:
                    newest_loose[segment] = max(newest_loose[segment], fresh)
            if len(parameter.segments) > 1:
                between = slice(parameter.segments[0], parameter.segments[-1])
                self.waiting_bytes[between] += fresh
                self.loose_waiting_bytes[between] += fresh * (parameter.unit is None)
        self.largest_unit_bytes = float(self.unit_bytes.max())
        self.largest_gradient_bytes = Series(largest)
        self.newest_gradient_bytes, self.newest_loose_gradient_bytes = newest, newest_loose
        """The largest that autograd makes in each segment, before it is added to the sum."""

    def _tabulate_copies(self, shares: list[tuple[ParameterSpec, float]], profile: Profile) -> None:
        copies = np.zeros((3, len(profile.segments)))
        for parameter, share in shares if POLICIES[profile.precision].autocast else ():
            is_recast = parameter.trainable and len(parameter.shape) > 1
            kinds = np.array([is_recast, is_recast and not parameter.autocast_only, parameter.autocast_only])
            for segment in parameter.segments:
                copies[:, segment] += kinds * (2 * parameter.numel * share)
        # A lookup table is never cast, and a frozen layer at the model's start saves nothing.
        copies *= np.array([each.unit.saved_bytes.fixed for each in profile.segments]) >= copies / 2
        self.copy_bytes: Array = copies[0]
        """The 16-bit copies of trainable matrices that each call saves for its backward."""
        self.sharded_copy_bytes: Array = copies[1]
        """Those that are still made under `fsdp`."""
        self.spared_copy_bytes: Array = copies[2]
        """The copies that `fsdp` spares, frozen ones too, by gathering in 16 bits."""


def _sums(parameter: ParameterSpec, share: float) -> Array:
    """A weight's part in each field of `ParameterBytes` but the last."""
    size, gathered = parameter.bytes * share, parameter.gathered_bytes * share
    trainable, is_loose = size * parameter.trainable, parameter.unit is None
    rounded = parameter.numel * parameter.compute_element_bytes * share
    return np.array(
        [size, trainable, parameter.trainable, rounded, gathered, gathered * is_loose, trainable * is_loose]
    )


class Gathering(NamedTuple):
    sharded: bool
    reshards: bool
    """`fsdp` frees what it has gathered after each use."""
    recasts: bool
    """Backward casts a weight to 16 bits again, where autocast's copy would have been kept."""

    def recast_bytes(self, holdings: ParameterTables) -> Array:
        return (holdings.sharded_copy_bytes if self.sharded else holdings.copy_bytes) * self.recasts

    def unsaved_bytes(self, holdings: ParameterTables) -> Array:
        """Of the 16-bit copies that one device would save."""
        unsaved: Array = self.recast_bytes(holdings) + holdings.spared_copy_bytes * self.sharded
        return unsaved
