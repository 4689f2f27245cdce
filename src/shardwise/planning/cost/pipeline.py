"""Playing a pipeline schedule through, with a duration for each action and a delay for each message."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from shardwise.spec.plan import Span
from shardwise.spec.schedule import actions

_PLAYED_FORWARDS = 1024
"""A longer schedule is played in part, and extended at the pace that it has settled to."""


class Pipeline(NamedTuple):
    """Stage `s` has its forward at `2s` and its backward at `2s + 1`."""

    schedule: str
    pp: int
    seconds: Sequence[float]
    delays: Sequence[float]
    """How long the message that an action waits for is on its way. A channel carries one at a time."""
    scales: Sequence[float]
    """Each microbatch's size, relative to the mean."""


def finish_seconds(pipeline: Pipeline) -> list[float]:
    """When each position ends its last action."""
    pp, microbatches = pipeline.pp, len(pipeline.scales)
    if pp == 1:
        return [sum(pipeline.seconds) * microbatches]
    played = max(2, _PLAYED_FORWARDS // (len(pipeline.seconds) // 2) // pp) * pp
    if microbatches <= played:
        return _play(pipeline)[0]
    shorter, longer = (_play(pipeline._replace(scales=[1.0] * count))[0] for count in (played - pp, played))
    loads = [0.0] * pp
    for kind, seconds in enumerate(pipeline.seconds):
        loads[kind // 2 % pp] += seconds
    pace = max((longer[0] - shorter[0]) / pp, *loads)
    return [seconds + pace * (microbatches - played) for seconds in longer]


def timeline(pipeline: Pipeline) -> tuple[Span, ...]:
    order = _order(pipeline.schedule, pipeline.pp, len(pipeline.seconds) // 2, len(pipeline.scales))
    return tuple(
        Span(
            position,
            kind // 2,
            part,
            kind % 2 == 1,
            stop - pipeline.seconds[kind] * pipeline.scales[part],
            stop,
        )
        for (position, kind, part, _), stop in zip(order, _play(pipeline)[1], strict=True)
    )


def _play(pipeline: Pipeline) -> tuple[list[float], list[float]]:
    """When each position ends, and when each action of `_order` does."""
    schedule, pp, seconds, delays, scales = pipeline
    free = [0.0] * pp
    arrived = [0.0] * len(seconds)
    stops: list[float] = []
    for position, kind, microbatch, source in _order(schedule, pp, len(seconds) // 2, len(scales)):
        start, scale = free[position], scales[microbatch]
        if source >= 0:
            sent, channel_free = stops[source], arrived[kind]
            arrival = arrived[kind] = (sent if sent > channel_free else channel_free) + delays[kind] * scale
            if arrival > start:
                start = arrival
        free[position] = stop = start + seconds[kind] * scale
        stops.append(stop)
    return free, stops


@lru_cache(maxsize=64)
def _order(schedule: str, pp: int, stages: int, microbatches: int) -> list[tuple[int, int, int, int]]:
    """All actions, each after the one whose message it needs: position, kind, microbatch, and that
    one's place in this list, or -1."""
    waiting = [actions(schedule, pp, stages, microbatches, position)[::-1] for position in range(pp)]
    places = [[-1] * microbatches for _ in range(2 * stages)]
    order: list[tuple[int, int, int, int]] = []
    woken = [0]
    while woken:
        position = woken.pop()
        queue = waiting[position]
        while queue:
            stage, microbatch, backward = queue[-1]
            kind, source = 2 * stage + backward, -1
            needed = kind + 2 if backward else kind - 2
            if 0 <= needed < 2 * stages and (source := places[needed][microbatch]) < 0:
                break
            queue.pop()
            places[kind][microbatch] = len(order)
            order.append((position, kind, microbatch, source))
            woken.append((position - 1 if backward else position + 1) % pp)
    return order
