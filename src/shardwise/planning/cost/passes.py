"""How long one microbatch's forward and backward take over any range of segments, on one seat."""

from functools import cache

import numpy as np

from shardwise.planning.cost import constants
from shardwise.planning.cost.activations import Sizes
from shardwise.planning.cost.communication import Route
from shardwise.planning.cost.compute import Compute, host_seconds
from shardwise.planning.cost.parameters import Gathering, ParameterTables
from shardwise.planning.cost.ranges import Array, Series
from shardwise.spec.cluster import Device

_FSDP_PASSES = 5
"""Over a unit's whole gradient: filling the buffer that is scattered, and first touching fresh memory."""


class PassCosts:
    def __init__(
        self,
        compute: Compute,
        sizes: Sizes,
        holdings: ParameterTables,
        device: Device,
        rows: float,
        routes: tuple[Route, Route],
        recomputed: Array,
        gathering: Gathering,
    ) -> None:
        """`routes` are those of `tp` and `fsdp`. `recomputed` is a mask of the segments."""
        tp, fsdp = routes
        unit_forward, unit_backward, glue_forward, glue_backward = compute.seconds(device, rows, tp.devices)
        call_seconds = host_call_seconds(device)

        def passes(working: Array, issuing: Array) -> tuple[Array, Array]:
            """With some more work in each unit's forward and backward."""
            forward, backward = compute.added_seconds(device, rows, tp.devices, working, issuing)
            again = (unit_forward + forward) * recomputed
            return unit_forward + forward + glue_forward, unit_backward + backward + again + glue_backward

        # A cast reads four bytes and writes two. A recomputed unit's second forward has made its own.
        casting = 3 * gathering.recast_bytes(holdings) * compute.moving_seconds(device) * ~recomputed
        working = np.array([np.zeros(len(casting)), casting])
        issuing = np.array([recomputed, 0 * recomputed]) * (constants.RECOMPUTE_SECONDS / 2)
        forward, backward = passes(working, issuing)
        self.compute = Series(forward + backward)
        self._replay = Series(glue_forward + constants.REPLAY_SECONDS)
        if tp.devices > 1:
            working += sizes.exchange_seconds(tp, rows, call_seconds)
            issuing += sizes.exchange_counts * host_seconds(device)
            forward, backward = passes(working, issuing)
        self._opening = self._closing = self._reopening = np.zeros(len(forward) + 1)
        self._first_wait, self._first_opening = Series(np.zeros(len(forward))), self._opening
        if fsdp.devices > 1 and holdings.unit_bytes.any():
            backward = backward + holdings.unit_trainable_bytes * _FSDP_PASSES * compute.moving_seconds(
                device
            )
            regathered = (holdings.backward_gathers | recomputed) & ~holdings.kept & gathering.reshards
            waits = self._add_gathers(holdings, fsdp, call_seconds, (forward, backward), regathered)
            if gathering.reshards:
                forward, self._opening = forward + waits[0], waits[1]
            else:
                self._first_wait, self._first_opening = Series(waits[0]), waits[1]
        self._forward = Series(forward)
        self.backward = Series(backward)
        ends = self._opening[0] + self._closing[0] + self._reopening[-1]
        self.whole_seconds = self._forward.total + self.backward.total + float(ends)
        self.bottleneck_seconds = cache(self._bottleneck_seconds)

    def seconds(self, starts: Array, stops: Array) -> tuple[Array, Array, Array]:
        """The forward, the backward, and how much of the two is compute. A stage replays earlier glue."""
        replay = self._replay.before[starts] + constants.ACTION_SECONDS
        forward = self._forward.sum(starts, stops) + replay + self._opening[starts]
        ends = self._reopening[stops] + self._closing[starts] + constants.ACTION_SECONDS
        compute = self.compute.sum(starts, stops) + replay + constants.ACTION_SECONDS
        return forward, self.backward.sum(starts, stops) + ends, compute

    def first_gather_seconds(self, starts: Array, stops: Array) -> Array:
        """What the first forward of a step waits for weights that then stay gathered."""
        seconds: Array = self._first_wait.sum(starts, stops) + self._first_opening[starts]
        return seconds

    def _bottleneck_seconds(self, pp: int) -> float:
        """The least for the busiest of `pp` positions: of the `n` longest segments, one gets `n / pp`."""
        longest_first = np.sort(self._forward.values + self.backward.values)[::-1]
        return float((longest_first * (np.arange(len(longest_first)) // pp + 1)).max())

    def _add_gathers(
        self,
        holdings: ParameterTables,
        route: Route,
        call_seconds: float,
        passes: tuple[Array, Array],
        regathered: Array,
    ) -> tuple[Array, Array]:
        """While a unit computes, the next is gathered and the last one's gradient is scattered. Nothing
        hides a stage's first gather in each direction, or its last scatter.

        Adds backward's waits to it. Returns forward's: in each segment, and at a stage's start there.
        """
        (forward, backward), units = passes, np.flatnonzero(holdings.unit_bytes)
        parameters, gradients = holdings.unit_bytes[units], holdings.unit_trainable_bytes[units]
        gather, scatter = route.seconds("all_gather", parameters), route.seconds("reduce_scatter", gradients)
        gather_busy = route.busy_seconds("all_gather", parameters) + call_seconds
        scatter_busy = route.busy_seconds("reduce_scatter", gradients) + call_seconds * (gradients > 0)

        forward_wait = np.maximum(gather - _previous(np.add.reduceat(forward, units)), gather_busy)
        again, again_busy = gather * regathered[units], gather_busy * regathered[units]
        beside = _previous(again) + _next(scatter) - np.add.reduceat(backward, units)
        backward[units] += np.maximum(beside, _previous(again_busy) + _next(scatter_busy))
        waits = np.zeros(len(forward))
        waits[units] = forward_wait

        following = np.searchsorted(units, np.arange(len(forward) + 1))
        self._closing = np.append(scatter, 0)[following]
        self._reopening = np.append(0, again)[following]
        return waits, np.append(np.maximum(gather - forward_wait, 0), 0)[following]


def host_call_seconds(device: Device) -> float:
    """What starting a collective takes from compute. A GPU goes on with the work that is queued."""
    return constants.COLLECTIVE_SECONDS if device.kind == "cpu" else constants.KERNEL_SECONDS


def _previous(values: Array) -> Array:
    return np.concatenate(([0.0], values[:-1]))


def _next(values: Array) -> Array:
    return np.concatenate((values[1:], [0.0]))
