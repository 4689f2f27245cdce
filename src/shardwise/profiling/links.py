"""Timing the collectives that training uses, within hosts and between them."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from statistics import median
from typing import NamedTuple

import torch

from shardwise.distributed.groups import Group, Groups
from shardwise.distributed.world import World
from shardwise.errors import InputError
from shardwise.hardware.catalogue import Catalogue
from shardwise.profiling.capacity import free_bytes, usable_cores
from shardwise.profiling.clock import seconds_of
from shardwise.spec.cluster import Curve, Device, Link

_TIMEOUT_SECONDS = 300
_SMALLEST_BYTES = 256
_FIRST_PROBE_BYTES = 2**18
_COMMUNICATOR_PROBE_BYTES = 2**26
_ASSUMED_GPU_LINK = "PCIe 4"
_ASSUMED_NETWORK = "10Gbit"
"""It also stands for gloo within a host, which goes through TCP."""


class Links(NamedTuple):
    """The fields of a `Cluster` that describe its links."""

    within_host: Link | None
    between_hosts: Link | None
    assumptions: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Effort:
    """How long the timing of a link may take."""

    long_seconds: float
    """Messages grow until an all-reduce takes this long."""
    largest_bytes: int
    size_step: int
    repeats: int


def measure_links(world: World, *, thorough: bool, room_bytes: int) -> Links:
    """Times the link within a host and the one between hosts. All ranks call it alike, and get the same."""
    largest_bytes = min(2**28 if world.device.type == "cuda" else 2**26 if thorough else 2**23, room_bytes)
    if thorough:
        effort = _Effort(long_seconds=0.1, largest_bytes=largest_bytes, size_step=4, repeats=7)
    else:
        effort = _Effort(long_seconds=0.008, largest_bytes=largest_bytes, size_step=16, repeats=3)
    within = between = None
    if sets := _ranks_within_hosts(world):
        within = _measure(world, "within a host", sets, senders=1, effort=effort)
    if rails := _ranks_between_hosts(world):
        between = _measure(world, "between hosts", rails, senders=len(rails), effort=effort)
    return Links(within, between)


def assume_links(world: World, device: Device, *, room_bytes: int) -> Links:
    """The links that such devices usually have, with nothing timed. All ranks call it alike.

    An NCCL communicator's memory is still measured, because it decides whether a plan fits.
    """
    catalogue, within_name, between_name = Catalogue(), _ASSUMED_NETWORK, _ASSUMED_NETWORK
    if device.kind == "cuda":
        within_name = _ASSUMED_GPU_LINK
        with suppress(InputError):  # The catalogue does not know this GPU.
            part = catalogue.part(device.name)
            within_name, between_name = part.link or within_name, part.network or between_name
    assumptions, message_bytes = [], min(_COMMUNICATOR_PROBE_BYTES, room_bytes)

    def assume(where: str, name: str, sets: Sequence[Sequence[int]]) -> Link | None:
        if not sets:
            return None
        link = catalogue.network(name)
        assumptions.append(f"The link {where} was not timed, and is taken to be {link.name}.")
        if device.kind != "cuda":
            return link
        with Groups(world, _TIMEOUT_SECONDS) as groups:
            free_before = free_bytes(world.device, 1)
            # NCCL connects more channels, each with its buffers, for a larger message.
            groups.new_group(sets).all_reduce(torch.zeros(message_bytes // 4, device=world.device)).wait()
            return replace(link, communicator_bytes=_most_bytes_taken(world, free_before))

    within = assume("within a host", within_name, _ranks_within_hosts(world))
    between = assume("between hosts", between_name, _ranks_between_hosts(world))
    return Links(within, between, tuple(assumptions))


def _ranks_by_host(world: World) -> list[list[int]]:
    return [
        [rank for rank, host in enumerate(world.hosts) if host == index] for index in sorted(set(world.hosts))
    ]


def _ranks_within_hosts(world: World) -> Sequence[Sequence[int]]:
    """Equally many ranks from each host that has several."""
    shared = [ranks for ranks in _ranks_by_host(world) if len(ranks) > 1]
    devices = min(map(len, shared), default=0)
    return [ranks[:devices] for ranks in shared]


def _ranks_between_hosts(world: World) -> Sequence[Sequence[int]]:
    """The ranks of each local rank. When all these sets talk at once, they fill every network card."""
    hosts = _ranks_by_host(world)
    return list(zip(*hosts, strict=False)) if len(hosts) > 1 else []


def _most_bytes_taken(world: World, free_before_bytes: int) -> int:
    """The GPU memory that went outside torch's allocator since `free_before_bytes`, on the worst rank."""
    return max(0, *world.all_gather_object("measure links", free_before_bytes - free_bytes(world.device, 1)))


def _measure(
    world: World, name: str, sets: Sequence[Sequence[int]], *, senders: int, effort: _Effort
) -> Link:
    """Times all `sets` at once. `senders` of them share each wire."""
    devices = len(sets[0])
    pairs = [ranks[start : start + 2] for ranks in sets for start in range(0, devices - 1, 2)]
    with Groups(world, _TIMEOUT_SECONDS) as groups:
        free_before = free_bytes(world.device, 1) if world.device.type == "cuda" else None
        group = groups.new_group(sets)
        message, busy_seconds = _long_message(world, group, devices, effort)
        communicator_bytes = None if free_before is None else _most_bytes_taken(world, free_before)
        pair = group if devices == 2 else groups.new_group(pairs)
        sizes = _sizes(message.numel(), devices, effort)
        part = (devices - 1) / devices

        def curve(operate: Callable[[torch.Tensor], object], wire_ratio: float, trips: int = 1) -> Curve:
            seconds = _time_sizes(world, operate, message, sizes, effort)
            wire_bytes = (numel * message.itemsize * wire_ratio * senders for numel in sizes)
            return Curve(tuple(wire_bytes), tuple(each / trips for each in seconds))

        return Link(
            name,
            all_reduce=curve(lambda flat: group.all_reduce(flat).wait(), 2 * part),
            all_gather=curve(lambda flat: group.all_gather(flat).wait(), part),
            reduce_scatter=curve(lambda flat: group.reduce_scatter(flat).wait(), part),
            send=curve(partial(_round_trip, pair), 1, trips=2),
            measured_devices=devices,
            busy_seconds_per_byte=busy_seconds / (2 * part * message.nbytes),
            communicator_bytes=communicator_bytes,
        )


def _long_message(world: World, group: Group, devices: int, effort: _Effort) -> tuple[torch.Tensor, float]:
    """A message that shows the link's lasting rate, and the compute time that its all-reduce costs."""
    numel = _FIRST_PROBE_BYTES // 4 // devices * devices
    while True:
        message = torch.zeros(numel, device=world.device)
        mine = [_wall_and_busy_seconds(world, group, message) for _ in range(3)]
        # The first pays for buffers, and spends any burst that a rate limiter had saved up.
        everyone = world.all_gather_object("measure links", min(mine[1:]))
        if (
            max(wall for wall, _ in everyone) >= effort.long_seconds
            or 2 * message.nbytes > effort.largest_bytes
        ):
            return message, max(busy for _, busy in everyone)
        numel *= 4 if 4 * message.nbytes <= effort.largest_bytes else 2


def _wall_and_busy_seconds(world: World, group: Group, message: torch.Tensor) -> tuple[float, float]:
    start_seconds = time.process_time()
    wall_seconds = seconds_of(lambda: group.all_reduce(message).wait(), world.device)
    threads = torch.get_num_threads()
    busy_seconds = min(wall_seconds, (time.process_time() - start_seconds) / threads)
    has_spare_core = usable_cores() >= world.hosts.count(world.hosts[world.rank]) * (threads + 1)
    return wall_seconds, 0.0 if world.device.type == "cuda" or has_spare_core else busy_seconds


def _sizes(largest_numel: int, devices: int, effort: _Effort) -> list[int]:
    """Ascending message sizes, in elements, that divide among the devices."""
    sizes = {max(1, _SMALLEST_BYTES // 4 // devices) * devices, largest_numel}
    numel = largest_numel // 4
    while numel * 4 >= 16 * _SMALLEST_BYTES:
        sizes.add(max(1, numel // devices) * devices)
        numel //= effort.size_step
    return sorted(sizes)


def _time_sizes(
    world: World,
    operate: Callable[[torch.Tensor], object],
    message: torch.Tensor,
    sizes: list[int],
    effort: _Effort,
) -> list[float]:
    """The slowest rank's seconds at each size.

    Largest first and with no pause, so that a token bucket stays empty: otherwise a message that is
    smaller than its burst would show a rate that the link cannot keep up.
    """
    operate(message)
    queued = 4 if world.device.type == "cuda" else 1  # Hides the wait for the device.
    mine = {}
    for numel in reversed(sizes):
        action = partial(operate, message[:numel])
        repeats = effort.repeats if numel >= sizes[-1] // 4 else 2 * effort.repeats + 1
        mine[numel] = median(seconds_of(action, world.device, queued) for _ in range(repeats))
    everyone = world.all_gather_object("measure links", mine)
    descending = (max(seconds[numel] for seconds in everyone) for numel in reversed(sizes))
    # Noise only ever adds time, so no message is charged more than a larger one.
    return list(accumulate(descending, min))[::-1]


def _round_trip(pair: Group, message: torch.Tensor) -> None:
    if pair.size == 2:
        first, second = (pair.send, pair.recv) if pair.rank == 0 else (pair.recv, pair.send)
        first(message, 1 - pair.rank).wait()
        second(message, 1 - pair.rank).wait()
