"""What a collective or a message costs among some ranks, given the hosts that they are on."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np

from shardwise.planning.cost import constants
from shardwise.planning.cost.ranges import Array
from shardwise.spec.cluster import Cluster, Curve, Link

Operation = Literal["all_reduce", "all_gather", "reduce_scatter", "send"]

_BUCKET_BYTES = 2.0 ** np.arange(18, 28)
_BUCKET_LATENCIES = 20


@dataclass(frozen=True, eq=False)
class Route:
    """The links that some like groups of ranks use, all at the same time."""

    devices: int
    legs: tuple[tuple[Link, int], ...]
    """Each link, with the number of groups that share it."""

    def wire_bytes(self, operation: Operation, whole_bytes: Array) -> Array:
        if operation == "send":
            return whole_bytes
        return whole_bytes * ((2 if operation == "all_reduce" else 1) * (self.devices - 1) / self.devices)

    def seconds(self, operation: Operation, whole_bytes: Array) -> Array:
        """Data flows through all legs at once, so the slowest sets the time. No bytes take none."""
        wire_bytes = self.wire_bytes(operation, whole_bytes)
        seconds = np.zeros(np.shape(whole_bytes))
        for link, sharers in self.legs:
            curve: Curve = getattr(link, operation)
            hops = _hops(operation, self.devices) / _hops(operation, link.measured_devices)
            seconds = np.maximum(seconds, _read(curve, wire_bytes * sharers) + curve.seconds[0] * (hops - 1))
        return np.where(whole_bytes > 0, seconds, 0.0)

    def busy_seconds(self, operation: Operation, whole_bytes: Array) -> Array:
        """The part of `seconds` that compute cannot hide, because the same cores move the bytes."""
        per_byte = max((link.busy_seconds_per_byte for link, _ in self.legs), default=0.0)
        return self.wire_bytes(operation, whole_bytes) * per_byte

    @cached_property
    def bucket_bytes(self) -> int:
        """The smallest bucket in which latency is a small part. Larger ones start later."""
        latency = self.seconds("all_reduce", np.ones(1))[0] + constants.COLLECTIVE_SECONDS
        long_enough = self.seconds("all_reduce", _BUCKET_BYTES) >= _BUCKET_LATENCIES * latency
        return int(_BUCKET_BYTES[long_enough.argmax() if long_enough.any() else -1])


class Routes:
    """Gives one object for equal routes, so that what is priced on it can be kept."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._hosts = np.array(cluster.hosts)
        self._route = cache(self._build)

    def among(self, groups: Array) -> Route:
        """Each row of `groups` holds the ranks of one group. A ring leaves each of its hosts once."""
        hosts = np.sort(self._hosts[groups], axis=1)
        first_on_host = np.ones(hosts.shape, dtype=bool)
        first_on_host[:, 1:] = hosts[:, 1:] != hosts[:, :-1]
        leaving = hosts[first_on_host & (hosts[:, :1] != hosts[:, -1:])]
        return self._route(
            groups.shape[1], not first_on_host.all(), int(np.bincount(leaving, minlength=1).max())
        )

    def _build(self, devices: int, within_host: bool, sharers: int) -> Route:
        legs = ((self._cluster.within_host, int(within_host)), (self._cluster.between_hosts, sharers))
        return Route(devices, tuple((link, count) for link, count in legs if link and count))


def _read(curve: Curve, wire_bytes: Array) -> Array:
    """Past its last point, a curve keeps that point's rate."""
    inside: Array = np.interp(wire_bytes, curve.wire_bytes, curve.seconds)
    return inside * np.maximum(wire_bytes / curve.wire_bytes[-1], 1.0)


def _hops(operation: Operation, devices: int) -> float:
    """A small all-reduce goes over a tree; a gather or a scatter, round a ring."""
    if operation == "send":
        return 1.0
    return math.log2(devices) if operation == "all_reduce" else devices - 1
