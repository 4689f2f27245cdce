"""Simulating a pipeline schedule, with a duration for each action and a delay for each message."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from shardwise.spec.plan import Span
from shardwise.spec.schedule import actions

_SIMULATED_FORWARDS = 1024
"""A longer schedule is simulated in part, and extended at the pace that it has settled to."""


class Pipeline(NamedTuple):
    """A schedule with its costs by *kind* of action: `2s` is stage `s` forward, `2s + 1` backward."""

    schedule: str
    pp: int
    seconds: Sequence[float]
    delays: Sequence[float]
    """How long the message that an action waits for is on its way. A channel carries one at a time."""
    scales: Sequence[float]
    """Each microbatch's size, relative to the mean."""


def finish_seconds(pipeline: Pipeline) -> list[float]:
    """When each pp rank ends its last action."""
    pp, microbatches = pipeline.pp, len(pipeline.scales)
    if pp == 1:
        return [sum(pipeline.seconds) * microbatches]
    simulated = max(2, _SIMULATED_FORWARDS // (len(pipeline.seconds) // 2) // pp) * pp
    if microbatches <= simulated:
        return _simulate(pipeline)[0]
    shorter, longer = (
        _simulate(pipeline._replace(scales=[1.0] * count))[0] for count in (simulated - pp, simulated)
    )
    loads = [0.0] * pp
    for kind, seconds in enumerate(pipeline.seconds):
        loads[kind // 2 % pp] += seconds
    pace = max((longer[0] - shorter[0]) / pp, *loads)
    return [seconds + pace * (microbatches - simulated) for seconds in longer]


def timeline(pipeline: Pipeline) -> tuple[Span, ...]:
    """When every action starts and stops."""
    order = _order(pipeline.schedule, pipeline.pp, len(pipeline.seconds) // 2, len(pipeline.scales))
    return tuple(
        Span(
            position=pp_rank,
            stage=kind // 2,
            microbatch=microbatch,
            backward=kind % 2 == 1,
            start_seconds=stop - pipeline.seconds[kind] * pipeline.scales[microbatch],
            stop_seconds=stop,
        )
        for (pp_rank, kind, microbatch, _), stop in zip(order, _simulate(pipeline)[1], strict=True)
    )


def _simulate(pipeline: Pipeline) -> tuple[list[float], list[float]]:
    """When each pp rank ends, and when each action of `_order` does."""
    pp, seconds, delays, scales = pipeline.pp, pipeline.seconds, pipeline.delays, pipeline.scales
    free = [0.0] * pp
    arrived = [0.0] * len(seconds)
    stops: list[float] = []
    for pp_rank, kind, microbatch, source in _order(pipeline.schedule, pp, len(seconds) // 2, len(scales)):
        start, scale = free[pp_rank], scales[microbatch]
        if source >= 0:
            sent, channel_free = stops[source], arrived[kind]
            arrival = arrived[kind] = (sent if sent > channel_free else channel_free) + delays[kind] * scale
            if arrival > start:
                start = arrival
        free[pp_rank] = stop = start + seconds[kind] * scale
        stops.append(stop)
    return free, stops


@lru_cache(maxsize=64)
def _order(schedule: str, pp: int, stages: int, microbatches: int) -> list[tuple[int, int, int, int]]:
    """All actions, each after the one whose message it needs.

    Each is its pp rank, its kind, its microbatch, and the index in this list of the one that it needs, or -1.
    """
    waiting = [actions(schedule, pp, stages, microbatches, pp_rank)[::-1] for pp_rank in range(pp)]
    indices = [[-1] * microbatches for _ in range(2 * stages)]
    order: list[tuple[int, int, int, int]] = []
    woken = [0]
    while woken:
        pp_rank = woken.pop()
        queue = waiting[pp_rank]
        while queue:
            stage, microbatch, backward = queue[-1]
            kind, source = 2 * stage + backward, -1
            needed = kind + 2 if backward else kind - 2
            if 0 <= needed < 2 * stages and (source := indices[needed][microbatch]) < 0:
                break
            queue.pop()
            indices[kind][microbatch] = len(order)
            order.append((pp_rank, kind, microbatch, source))
            woken.append((pp_rank - 1 if backward else pp_rank + 1) % pp)
    return order
