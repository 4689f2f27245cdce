"""Which devices a layout puts where: each replica's rows, and the route of each axis."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardwise.planning.cost.communication import Route, Routes
from shardwise.planning.cost.ranges import Array
from shardwise.spec.cluster import Cluster, Device
from shardwise.spec.mesh import MeshCoordinate
from shardwise.spec.rows import split_rows


class Degrees(NamedTuple):
    dp: int = 1
    fsdp: int = 1
    tp: int = 1
    pp: int = 1

    @property
    def devices(self) -> int:
        return self.dp * self.fsdp * self.tp * self.pp


class DeviceRole(NamedTuple):
    """The `tp` ranks of one replica at one position. They wait for their slowest."""

    device: Device
    limit_bytes: int
    rows: int


class Fleet:
    """A cluster's devices, sorted into kinds. `speed` rates a device on the model at hand."""

    def __init__(self, cluster: Cluster, speed: Callable[[Device], float], limit_bytes: int | None) -> None:
        distinct = {id(device): device for device in cluster.devices}
        self.kinds = sorted(dict.fromkeys(distinct.values()), key=speed)
        numbers = {key: self.kinds.index(device) for key, device in distinct.items()}
        self.kind_of_rank = np.array([numbers[id(device)] for device in cluster.devices])
        self.speeds = np.array([speed(device) for device in self.kinds])
        self.limits = np.array([limit_bytes or device.memory_bytes for device in self.kinds])
        self.routes = Routes(cluster)


class Placement:
    def __init__(
        self,
        fleet: Fleet,
        degrees: Degrees,
        axes: tuple[str, ...],
        rows: tuple[int, int],
        shares: tuple[float, ...] | None = None,
    ) -> None:
        """`rows` are the batch's, and the fewest that a replica can take."""
        self.degrees = degrees
        self.axes = axes
        self._routes = fleet.routes
        ranks = np.arange(degrees.devices).reshape([getattr(degrees, axis) for axis in axes])
        self._ranks = ranks.transpose([axes.index(axis) for axis in MeshCoordinate._fields])
        kinds = fleet.kind_of_rank[self._ranks].reshape(degrees.pp, -1, degrees.tp)
        slowest = kinds.min(axis=2)
        self.shares = shares or _shares(fleet.speeds[slowest])
        self.seats: dict[DeviceRole, Array] = {}
        """Each distinct seat, with a mask of the positions that have it."""
        if len(fleet.kinds) == 1 and shares is None:
            working = min(len(self.shares), max(1, rows[0] // rows[1]))
            seat = DeviceRole(fleet.kinds[0], int(fleet.limits[0]), -(-rows[0] // working))
            self.seats[seat] = np.ones(degrees.pp, dtype=bool)
            return
        by_replica = np.maximum(split_rows(rows[0], self.shares, rows[1]), min(rows))
        limits = fleet.limits[kinds].min(axis=2)
        for kind, limit in sorted(set(zip(slowest.ravel().tolist(), limits.ravel().tolist(), strict=True))):
            alike = (slowest == kind) & (limits == limit)
            most_rows = int(by_replica[alike.any(axis=0)].max())
            self.seats[DeviceRole(fleet.kinds[kind], limit, most_rows)] = alike.any(axis=1)

    @property
    def most_rows(self) -> int:
        return max(seat.rows for seat in self.seats)

    @cached_property
    def dp(self) -> Route:
        return self._along("dp")

    @cached_property
    def fsdp(self) -> Route:
        return self._along("fsdp")

    @cached_property
    def tp(self) -> Route:
        return self._along("tp")

    @cached_property
    def ends(self) -> Route:
        """Between the first position and the last, which is where weights are usually tied."""
        return self._between(0, -1)

    @cached_property
    def hops(self) -> list[Route]:
        """Into each position from the one before it, and into the first from the last."""
        return [self._between(position - 1, position) for position in range(self.degrees.pp)]

    def _along(self, axis: str) -> Route:
        groups = np.moveaxis(self._ranks, MeshCoordinate._fields.index(axis), -1)
        return self._routes.among(groups.reshape(-1, groups.shape[-1]))

    def _between(self, sender: int, receiver: int) -> Route:
        return self._routes.among(self._ranks[[sender, receiver]].reshape(2, -1).T)


def _shares(speeds: Array) -> tuple[float, ...]:
    """`speeds` is by position and replica. All replicas have the same cuts, which suit each position's
    mean speed, so a replica is as fast as the seat that falls furthest below that mean."""
    pace = (speeds / speeds.mean(axis=1, keepdims=True)).min(axis=0)
    return tuple((pace / pace.sum()).tolist())
