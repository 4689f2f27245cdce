"""What a step costs around its passes: adding gradients up, reducing them, the update, and gathers."""

from functools import cached_property

import numpy as np

from shardwise.planning.holdings import Held
from shardwise.planning.passes import host_call_seconds
from shardwise.planning.placement import Placement
from shardwise.planning.problem import Problem
from shardwise.planning.ranges import Array
from shardwise.planning.routes import Operation
from shardwise.spec.cluster import Device

_ROUNDING_PASSES = 9
"""Over a 16-bit copy's bytes in an update: six to compare it with its master, and three to write it anew."""


class Syncing:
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

    def adding_seconds(self, held: Held, microbatches: int) -> Array:
        """For each microbatch. Adding a gradient to another reads two and writes one. Without replicas
        the first microbatch's are kept as they are; with them, they are copied into buckets."""
        added = (held.trainable_bytes - held.loose_trainable_bytes) / self._fsdp + held.loose_trainable_bytes
        first = 2 if self._dp * self._fsdp > 1 else 0
        passes = (first + 3 * (microbatches - 1)) / microbatches
        seconds: Array = added * (passes * self._compute.moving_seconds(self._device))
        return seconds

    def reduce_seconds(self, held: Held, hidden: Array) -> Array:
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

    def update_seconds(self, held: Held) -> Array:
        owners = self._dp if self._zero else 1
        update = self._compute.update_seconds(
            self._device, held.trainable_bytes / self._fsdp / owners, held.tensors
        )
        rounding = _ROUNDING_PASSES * self._rounded_bytes(held) / owners
        return update + rounding * self._compute.moving_seconds(self._device)

    def gather_seconds(self, held: Held) -> Array:
        seconds = np.zeros(held.bytes.shape)
        if self._fsdp > 1:
            seconds += self._placement.fsdp.seconds("all_gather", held.loose_bytes)
        if self._zero:
            updated = held.trainable_bytes / self._fsdp - self._rounded_bytes(held)
            buckets, each = self._buckets("all_gather", updated)
            seconds += buckets * (each + host_call_seconds(self._device))
        return seconds

    def _rounded_bytes(self, held: Held) -> Array:
        """The 16-bit copies that lie beside their masters. `fsdp` keeps none."""
        return held.rounded_bytes * (self._fsdp == 1)

    def _buckets(self, operation: Operation, total_bytes: Array) -> tuple[Array, Array]:
        """How many there are, and the seconds of each."""
        buckets = np.maximum(np.ceil(total_bytes / self._bucket_bytes), 1)
        return buckets, self._placement.dp.seconds(operation, total_bytes / buckets)
