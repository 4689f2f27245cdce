"""How long a device takes over each segment and over the update: from timings, or else from counts."""

from bisect import bisect_left
from dataclasses import astuple
from functools import cache

import numpy as np

from shardwise.planning.cost import constants
from shardwise.planning.cost.ranges import Array
from shardwise.spec.cluster import Device
from shardwise.spec.precision import POLICIES, Precision
from shardwise.spec.profile import Profile


class Compute:
    def __init__(self, profile: Profile, rates_are_sustained: bool) -> None:
        self._profile = profile
        self._sustained = rates_are_sustained
        works = (work for segment in profile.segments for work in (segment.unit, segment.glue))
        parts = [operators for work in works for operators in (work.forward, work.backward)]
        # Repeated blocks share their tuples of operators, so each is priced once.
        distinct = {id(operators): operators for operators in parts}
        numbers = {key: number for number, key in enumerate(distinct)}
        self._parts = np.array([numbers[id(operators)] for operators in parts]).reshape(-1, 4).T
        table = [
            (
                *(
                    number,
                    each.calls,
                    each.half,
                    each.divided,
                    each.kind == "matmul",
                    each.kind == "attention",
                ),
                *(each.flops.fixed, each.flops.per_row, each.moved_bytes.fixed, each.moved_bytes.per_row),
            )
            for number, operators in enumerate(distinct.values())
            for each in operators
        ]
        self._operators = np.array(table, dtype=float).reshape(-1, 10).T
        timed = profile.timings.segments if profile.timings else ()
        self._timed = [np.array([astuple(times) for times in segments]).T for segments in timed]
        self._kernels = self._by_part(self._operators[1])
        self._working = cache(self._working_seconds)
        self.seconds = cache(self._seconds)

    def moving_seconds(self, device: Device) -> float:
        """For each byte that is read or written."""
        if timings := self._profile.timings:
            return 1 / (2 * timings.copy_bytes_per_second * device.speed)
        return 1 / (self._memory_rate(device) * device.speed)

    def update_seconds(self, device: Device, weight_bytes: Array, tensors: Array) -> Array:
        """The norm reads the gradients. A fused update reads them again, and reads and writes the weights
        and the state; one that needs temporaries makes about twice those passes."""
        passes = 4.0 if self._profile.keeps_average else 1.0
        if timings := self._profile.timings:
            timed = (
                timings.update_seconds_per_byte * weight_bytes + timings.update_seconds_per_tensor * tensors
            )
            return timed / device.speed + passes * weight_bytes * self.moving_seconds(device)
        optimizer = self._profile.optimizer
        passes += (3 + 2 * optimizer.state_ratio) * (2 if optimizer.scratch_ratio else 1)
        return passes * weight_bytes * self.moving_seconds(device) + tensors * host_seconds(device)

    def launch_seconds(self, device: Device) -> float:
        """What the host needs to issue one forward and backward of the whole model."""
        return float(self._kernels.sum()) * host_seconds(device)

    def added_seconds(self, device: Device, rows: float, tp: int, working: Array, issuing: Array) -> Array:
        """What more work for the device and for the host adds to each unit's forward, and to its backward.
        On a GPU, whichever of the two was waiting for the other does its part for free."""
        if device.kind == "cpu":
            return working + issuing
        counted = self._counted(device, rows, tp)
        scale = self.seconds(device, rows, tp) / np.maximum(counted, 1e-12)
        device_waits = (counted - self._working(device, rows, tp)) * scale
        host_waits = (counted - self._kernels * host_seconds(device)) * scale
        added: Array = np.maximum(working - device_waits[:2], issuing - host_waits[:2])
        return np.maximum(added, 0)

    def _seconds(self, device: Device, rows: float, tp: int) -> Array:
        """Four rows of a value for each segment: the unit's forward and backward, then the glue's."""
        if not self._timed:
            return self._counted(device, rows, tp) / device.speed
        if tp == 1:
            return self._interpolated(rows) / device.speed
        whole, part = self._counted(device, rows, 1), self._counted(device, rows, tp)
        kept: Array = np.divide(part, whole, out=np.ones_like(whole), where=whole > 0)
        return self.seconds(device, rows, 1) * kept

    def _interpolated(self, rows: float) -> Array:
        assert self._profile.timings
        timed_rows = self._profile.timings.rows
        if len(timed_rows) == 1:
            return np.asarray(self._timed[0] * (rows / timed_rows[0]))
        upper = min(max(bisect_left(timed_rows, rows), 1), len(timed_rows) - 1)
        slope = (self._timed[upper] - self._timed[upper - 1]) / (timed_rows[upper] - timed_rows[upper - 1])
        nearest = 0 if rows < timed_rows[0] else upper
        if not timed_rows[0] <= rows <= timed_rows[-1]:
            # Two noisy points can give any slope, and outside them nothing corrects it.
            mean = self._timed[nearest] / timed_rows[nearest]
            slope = np.clip(slope, mean / 2, mean)
        seconds: Array = self._timed[nearest] + slope * (rows - timed_rows[nearest])
        return seconds

    def _counted(self, device: Device, rows: float, tp: int) -> Array:
        """A GPU works while the host issues the next operators, so a part takes the longer of the two. A
        CPU does both itself."""
        working, issuing = self._working(device, rows, tp), self._kernels * host_seconds(device)
        seconds: Array = working + issuing if device.kind == "cpu" else np.maximum(working, issuing)
        return seconds

    def _working_seconds(self, device: Device, rows: float, tp: int) -> Array:
        """An operator takes the longer of its arithmetic and its memory traffic."""
        _, calls, half, divided, matmul, attention, flops, row_flops, moved, row_moved = self._operators
        half_flops = peak_flops(device, self._profile.precision) or device.fp32_flops
        peak = np.where(half * (matmul + attention), half_flops, device.fp32_flops)
        efficiency = np.where(attention, constants.ATTENTION_EFFICIENCY, constants.MATMUL_EFFICIENCY)
        best_share = 1.0 if self._sustained else device.best_matmul_share
        arithmetic = (flops + row_flops * rows) / (peak * best_share * efficiency)
        traffic = (moved + row_moved * rows) / self._memory_rate(device)
        working = self._by_part(calls * np.maximum(arithmetic, traffic) / np.where(divided, tp, 1))
        return working + self._kernels * constants.KERNEL_SECONDS * (device.kind == "cuda")

    def _by_part(self, values: Array) -> Array:
        numbers = self._operators[0].astype(int)
        return np.asarray(np.bincount(numbers, values, minlength=self._parts.max() + 1)[self._parts], float)

    def _memory_rate(self, device: Device) -> float:
        return device.memory_bytes_per_second * (1 if self._sustained else constants.MEMORY_EFFICIENCY)


def peak_flops(device: Device, precision: Precision) -> float | None:
    """None if the device lacks the precision. Weights that are 16-bit by themselves take any 16-bit rate."""
    half = POLICIES[precision].half
    if half is None:
        return device.bf16_flops or device.fp16_flops or device.fp32_flops
    return device.bf16_flops if half == "bf16" else device.fp16_flops


def host_seconds(device: Device) -> float:
    """For each operator."""
    return constants.CPU_OPERATOR_SECONDS if device.kind == "cpu" else constants.LAUNCH_SECONDS
