"""What a candidate's stages cost in time and memory: their passes, the gradient reduction and the update."""

from functools import cached_property
from math import ceil
from typing import NamedTuple

import numpy as np

from shardwise.planning.cost import constants
from shardwise.planning.cost.communication import Operation
from shardwise.planning.cost.memory import DeviceBytes, StageBytes, device_bytes
from shardwise.planning.cost.parameters import ParameterBytes
from shardwise.planning.cost.passes import PassCosts, host_call_seconds
from shardwise.planning.cost.ranges import Array, Series
from shardwise.planning.cuts import StageCosts, place_cuts
from shardwise.planning.placement import DeviceRole, Placement
from shardwise.planning.problem import Candidate, Problem
from shardwise.spec.cluster import Device
from shardwise.spec.schedule import live_microbatches

_ROUNDING_PASSES = 9
"""Over a 16-bit copy's bytes in an update: six to compare it with its master, and three to write it anew."""


class SyncCosts:
    def __init__(
        self, problem: Problem, placement: Placement, zero: int, bucket_bytes: int, device: Device
    ) -> None:
        self._compute = problem.compute
        self._placement = placement
        self._dp, self._fsdp, _, _ = placement.degrees
        self._zero = bool(zero) and self._dp > 1
        self._bucket_bytes = bucket_bytes
        self._device = device
        self._reduction: Operation = "reduce_scatter" if self._zero else "all_reduce"

    @cached_property
    def reduce_seconds_per_byte(self) -> float:
        bucket = np.array(float(self._bucket_bytes))
        return float(self._placement.dp.seconds(self._reduction, bucket)) / self._bucket_bytes

    def adding_seconds(self, held: ParameterBytes, microbatches: int) -> Array:
        """For each microbatch. Adding a gradient to another reads two and writes one. Without replicas
        the first microbatch's are kept as they are; with them, they are copied into buckets."""
        added = (held.trainable_bytes - held.loose_trainable_bytes) / self._fsdp + held.loose_trainable_bytes
        first = 2 if self._dp * self._fsdp > 1 else 0
        passes = (first + 3 * (microbatches - 1)) / microbatches
        seconds: Array = added * (passes * self._compute.moving_seconds(self._device))
        return seconds

    def reduce_seconds(self, held: ParameterBytes, hidden: Array) -> Array:
        """`hidden` is how much of the `dp` reduction the last backward has room for. It still pays for
        the cores that move those bytes, and for the wait until a bucket is full."""
        seconds = np.zeros(held.bytes.shape)
        if self._fsdp > 1:
            seconds += self._placement.fsdp.seconds("reduce_scatter", held.loose_trainable_bytes)
        if self._dp > 1:
            gradients = held.trainable_bytes / self._fsdp
            buckets, each = self._buckets(self._reduction, gradients)
            whole = buckets * each
            hidden = np.clip(hidden - each / 2, 0, whole - each)
            busy = self._placement.dp.busy_seconds(self._reduction, gradients)
            lost = hidden * np.minimum(busy / np.maximum(whole, 1e-12), 1)
            seconds += whole - hidden + lost + buckets * host_call_seconds(self._device)
        return seconds

    def update_seconds(self, held: ParameterBytes) -> Array:
        owners = self._dp if self._zero else 1
        update = self._compute.update_seconds(
            self._device, held.trainable_bytes / self._fsdp / owners, held.tensors
        )
        rounding = _ROUNDING_PASSES * self._rounded_bytes(held) / owners
        seconds: Array = update + rounding * self._compute.moving_seconds(self._device)
        return seconds

    def gather_seconds(self, held: ParameterBytes) -> Array:
        seconds = np.zeros(held.bytes.shape)
        if self._fsdp > 1:
            seconds += self._placement.fsdp.seconds("all_gather", held.loose_bytes)
        if self._zero:
            updated = held.trainable_bytes / self._fsdp - self._rounded_bytes(held)
            buckets, each = self._buckets("all_gather", updated)
            seconds += buckets * (each + host_call_seconds(self._device))
        return seconds

    def _rounded_bytes(self, held: ParameterBytes) -> Array:
        """The 16-bit copies that lie beside their masters. `fsdp` keeps none."""
        return held.rounded_bytes * (self._fsdp == 1)

    def _buckets(self, operation: Operation, total_bytes: Array) -> tuple[Array, Array]:
        """How many there are, and the seconds of each."""
        buckets = np.maximum(np.ceil(total_bytes / self._bucket_bytes), 1)
        return buckets, self._placement.dp.seconds(operation, total_bytes / buckets)


class StageSeconds(NamedTuple):
    forward: Array
    backward: Array
    compute: Array
    """The part of one forward and one backward that is not communication."""
    reduce: Array
    """From the last backward until the replicas agree on the gradients."""
    update: Array
    gather: Array
    """Of weights, once a step."""


class Stages:
    """In every method, the first axis of `starts` and `stops` is the stage."""

    def __init__(self, problem: Problem, candidate: Candidate) -> None:
        self.problem = problem
        self.candidate = candidate
        self.layout, self.placement = candidate.layout, candidate.placement
        self.microbatches = problem.microbatches(self.placement.most_rows, self.layout.microbatches)
        self.holdings = problem.holdings(self.layout.tp)
        self.positions = np.arange(candidate.stages) % self.layout.pp
        self.rounds = candidate.stages // self.layout.pp

    def best_bounds(self) -> tuple[int, ...]:
        segments = self.problem.segments
        if self.candidate.stages == 1:
            return 0, segments
        pace = np.full(self.layout.pp, np.inf)
        for seat, positions in self.placement.seats.items():
            passes = self._passes(seat)
            pace[positions] = np.minimum(pace[positions], 1 / max(passes.whole_seconds, 1e-12))
        done = pace[self.positions].cumsum()
        guess = np.searchsorted(passes.compute.before, passes.compute.total * done[:-1] / done[-1])
        return place_cuts(self.problem.cuts_for(self.placement.degrees), segments, guess, self.costs)

    def costs(self, starts: Array, stops: Array) -> StageCosts:
        """Every stage delays the first microbatch, and the slowest sets the pace of the others."""
        held = self.holdings.held(starts, stops)
        seconds = self.seconds(starts, stops, held)
        delay = sum(self.delays(starts, stops))
        each = seconds.forward + seconds.backward
        tied = self.placement.ends.seconds("all_reduce", held.tied_bytes / self.layout.fsdp)
        tail = seconds.reduce + seconds.update + seconds.gather + tied
        load = self.rounds * (max(self.microbatches - 1, 1) * np.maximum(each, delay / 2) + tail)
        overflow = np.zeros(starts.shape)
        for seat, positions in self.placement.seats.items():
            stage = self._stage_bytes(seat, starts, stops)
            # A position's other stages are taken to be like this one.
            stage = stage._replace(saved=stage.saved * self.rounds)
            alike = ParameterBytes(*(column * self.rounds for column in held))
            needed = self._device_bytes(seat, alike, stage, _by_stage(self.positions, starts)).total
            over = np.maximum(needed / self.problem.room_bytes(seat, self.placement.degrees) - 1, 0)
            overflow = np.maximum(overflow, over * _by_stage(positions[self.positions], starts))
        return StageCosts(each + delay, load, overflow)

    def seconds(self, starts: Array, stops: Array, held: ParameterBytes) -> StageSeconds:
        """Those of each position's slowest seat."""
        by_seat = [
            np.array(self._seat_seconds(seat, starts, stops, held))
            * _by_stage(positions[self.positions], starts)
            for seat, positions in self.placement.seats.items()
        ]
        return StageSeconds(*(np.max(by_seat, axis=0) if len(by_seat) > 1 else by_seat[0]))

    def delays(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """How long the message into each stage's forward, and into its backward, travels beside compute."""
        stages = _by_stage(np.arange(self.candidate.stages), starts)
        return self._messages[0, 0][stages, starts], self._messages[1, 0][stages + 1, stops]

    def memory(self, starts: Array, stops: Array, held: ParameterBytes) -> dict[DeviceRole, DeviceBytes]:
        """By position, for a whole pipeline's stages."""
        shape = (self.rounds, self.layout.pp)
        together = ParameterBytes(*(column.reshape(shape).sum(axis=0) for column in held))
        found = {}
        for seat in self.placement.seats:
            saved, *rises = (column.reshape(shape) for column in self._stage_bytes(seat, starts, stops))
            stage = StageBytes(saved.sum(axis=0), *(rise.max(axis=0) for rise in rises))
            found[seat] = self._device_bytes(seat, together, stage, np.arange(self.layout.pp))
        return found

    def _seat_seconds(
        self, seat: DeviceRole, starts: Array, stops: Array, held: ParameterBytes
    ) -> StageSeconds:
        passes = self._passes(seat)
        forward, backward, compute = passes.seconds(starts, stops)
        syncing = SyncCosts(
            self.problem, self.placement, self.layout.zero, self.candidate.bucket_bytes, seat.device
        )
        adding = syncing.adding_seconds(held, self.microbatches)
        stages = _by_stage(np.arange(self.candidate.stages), starts)
        # Rows 1 and 2 are what the receiver and the sender lose.
        forward = forward + self._messages[0, 1][stages, starts] + self._messages[0, 2][stages + 1, stops]
        backward = backward + self._messages[1, 1][stages + 1, stops] + self._messages[1, 2][stages, starts]
        hidden = np.zeros(starts.shape)
        if self.layout.dp > 1:
            # Gradients go out in the order of the backward, so the queue ends at the latest of: a
            # segment's end, plus the time to send all that is not complete before it.
            per_byte = syncing.reduce_seconds_per_byte / self.layout.fsdp
            completed = self.holdings.completed_bytes
            ends = Series(per_byte * completed.before[1:] - passes.backward.before[:-1]).max(starts, stops)
            queued = ends - per_byte * completed.before[starts] + passes.backward.before[starts]
            hidden = per_byte * completed.sum(starts, stops) - queued
        return StageSeconds(
            *(forward, backward + adding, compute + adding),
            *(
                syncing.reduce_seconds(held, hidden),
                syncing.update_seconds(held),
                syncing.gather_seconds(held) + passes.first_gather_seconds(starts, stops),
            ),
        )

    @cached_property
    def _messages(self) -> Array:
        """`[direction, cost, boundary, cut]`: a message's delay, its receiver's loss and its sender's.

        NCCL moves nothing until the receive is posted, which is just before the action that needs it,
        so a GPU waits out the transfer. A CPU receives ahead, but its cores move the bytes.
        """
        count = self.candidate.stages
        messages = np.zeros((2, 3, count + 1, self.problem.segments + 1))
        if count == 1:
            return messages
        rows = self.placement.most_rows / self.microbatches
        sizes = np.array([self.problem.sizes.entry.at(rows), self.problem.sizes.entry_gradient.at(rows)])
        device = self.problem.cluster.devices[0]
        hops = [self.placement.hops[position] for position in self.positions]
        for route in set(hops[1:]):
            transfer = route.seconds("send", sizes)
            busy = route.busy_seconds("send", sizes) + constants.MESSAGE_SECONDS * (sizes > 0)
            costs = (transfer, busy, busy) if device.kind == "cpu" else (0 * busy, transfer + busy, busy)
            boundaries = [boundary for boundary in range(1, count) if hops[boundary] is route]
            messages[:, :, boundaries] = np.stack(costs, axis=1)[:, :, None]
        return messages

    def _passes(self, seat: DeviceRole) -> PassCosts:
        recomputed, reshard = self.candidate.recomputed, self.layout.reshard
        return self.problem.passes(self.placement, seat, self.microbatches, recomputed, reshard)

    def _stage_bytes(self, seat: DeviceRole, starts: Array, stops: Array) -> StageBytes:
        degrees, recomputed = self.placement.degrees, self.candidate.recomputed
        activations = self.problem.activations(
            degrees, seat, self.microbatches, recomputed, self.layout.reshard
        )
        return activations.of(starts, stops)

    def _device_bytes(
        self, seat: DeviceRole, held: ParameterBytes, stage: StageBytes, positions: Array
    ) -> DeviceBytes:
        layout = self.layout
        count = self.problem.microbatches(seat.rows, self.microbatches)
        live = np.array([live_microbatches(layout.schedule, layout.pp, count, at) for at in range(layout.pp)])
        # Only the first few microbatches have the rows that do not divide.
        size = ceil(seat.rows / count)
        full = live - np.maximum(live - (seat.rows % count or count), 0) / size
        return device_bytes(self.problem.profile, layout, held, stage, full[positions], seat.rows, count)


def _by_stage(values: Array, like: Array) -> Array:
    return values.reshape(-1, *(1,) * (like.ndim - 1))
