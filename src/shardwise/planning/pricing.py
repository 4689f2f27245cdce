"""A candidate and its cuts, made into a Plan."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from shardwise.planning.cost import constants
from shardwise.planning.cost.parameters import ParameterBytes
from shardwise.planning.cost.pipeline import Pipeline, finish_seconds, timeline
from shardwise.planning.cost.ranges import Array
from shardwise.planning.problem import Candidate, Problem
from shardwise.planning.stages import Stages
from shardwise.spec.communicators import count_communicators
from shardwise.spec.plan import MemorySplit, Plan, Stage, TimeSplit

_MOST_SPANS = 4096
_MOST_NUDGED_STAGES = 4


class Priced:
    def __init__(self, stages: Stages, bounds: tuple[int, ...]) -> None:
        self._stages = stages
        self.candidate = stages.candidate
        self.layout = stages.layout
        self.bounds = bounds
        starts, stops = np.array(bounds[:-1]), np.array(bounds[1:])
        self.held = stages.holdings.held(starts, stops, self.layout.pp)
        self._pipeline, self.time, self.seconds = _simulate(stages, starts, stops, self.held)
        self.memory = _fullest_devices(stages, starts, stops, self.held)
        self.fullness = max(device.peak_bytes / device.limit_bytes for device in self.memory)
        self.fits = all(device.peak_bytes <= device.limit_bytes for device in self.memory)

    @classmethod
    def of(cls, problem: Problem, candidate: Candidate, bounds: tuple[int, ...] | None = None) -> "Priced":
        stages = Stages(problem, candidate)
        return cls(stages, bounds or stages.best_bounds())

    def nudged(self) -> "Priced":
        """Moves one cut at a time while the simulation improves. In a short pipeline it matters which
        stage is the slowest, which the formula behind the cuts cannot see."""
        if not 1 < self.candidate.stages <= _MOST_NUDGED_STAGES:
            return self
        places = [
            0,
            *self._stages.problem.cuts_for(self.candidate.placement.degrees).tolist(),
            self.bounds[-1],
        ]
        best, tried = self, {self.bounds}
        while True:
            moves = {
                (*best.bounds[:cut], places[places.index(best.bounds[cut]) + step], *best.bounds[cut + 1 :])
                for cut in range(1, len(self.bounds) - 1)
                for step in (-1, 1)
            }
            fresh = sorted(bounds for bounds in moves - tried if len(set(bounds)) == len(bounds))
            tried |= moves
            found = min([best, *(Priced(self._stages, bounds) for bounds in fresh)], key=_standing)
            if found is best or (best.fits and self._stages.microbatches == 1):
                return best
            best = found

    def plan(self) -> Plan:
        problem, candidate = self._stages.problem, self.candidate
        calls, measured = problem.profile.structure.calls, problem.profile.timings is not None
        entries = problem.sizes.entry.at(-(-candidate.placement.most_rows // self._stages.microbatches))
        return Plan(
            layout=self.layout,
            stages=tuple(
                Stage(start, stop, calls[start].unit, calls[stop - 1].unit, int(size), int(entries[start]))
                for (start, stop), size in zip(pairwise(self.bounds), self.held.bytes, strict=True)
            ),
            recomputed=candidate.recomputed,
            shares=candidate.placement.shares,
            axes=candidate.placement.axes,
            bucket_bytes=candidate.bucket_bytes,
            model=problem.profile.model,
            model_digest=problem.digest,
            weight_items=problem.weight_items,
            cluster=problem.cluster.name,
            devices=len(problem.cluster.devices),
            batch_size=problem.batch_size,
            precision=problem.profile.precision,
            weight_types=problem.profile.structure.weight_types,
            step_seconds=self.seconds,
            time=self.time,
            memory=self.memory,
            measured=measured,
            expected_error=constants.MEASURED_ERROR if measured else constants.COUNTED_ERROR,
        )

    def plan_with_timeline(self) -> Plan:
        spans = 2 * self.candidate.stages * self._stages.microbatches
        return replace(self.plan(), timeline=timeline(self._pipeline) if spans <= _MOST_SPANS else ())


def _standing(priced: Priced) -> tuple[float, float]:
    return max(priced.fullness, 1.0), priced.seconds


def _simulate(
    stages: Stages, starts: Array, stops: Array, held: ParameterBytes
) -> tuple[Pipeline, TimeSplit, float]:
    """All positions end their passes and reductions, sum tied gradients, agree on the norm, and update."""
    layout, count = stages.layout, stages.microbatches
    seconds = stages.seconds(starts, stops, held)
    delays = np.stack(stages.delays(starts, stops), axis=1).ravel()
    size, larger = divmod(stages.placement.most_rows, count)
    mean = stages.placement.most_rows / count
    scales = [(size + 1) / mean] * larger + [size / mean] * (count - larger)
    actions = np.stack((seconds.forward, seconds.backward), axis=1).ravel().tolist()
    pipeline = Pipeline(layout.schedule, layout.pp, actions, delays.tolist(), scales)

    by_position = np.array([*seconds, held.tied_bytes]).reshape(-1, stages.rounds, layout.pp).sum(axis=1)
    forward, backward, compute, reduce, update, gather, tied_bytes = by_position
    tied = 0.0
    if tied_bytes.any():
        holders = np.count_nonzero(tied_bytes)
        pair_bytes = tied_bytes.max() / layout.fsdp * 2 * (holders - 1) / holders
        tied = float(stages.placement.ends.seconds("all_reduce", pair_bytes))
    shared = tied + stages.problem.control_seconds(layout.devices)
    step = float((finish_seconds(pipeline) + reduce).max() + shared + (update + gather).max())

    busiest = (count * (forward + backward) + update).argmax()
    working = count * compute[busiest], update[busiest] + constants.STEP_SECONDS
    talking = count * (forward + backward - compute)[busiest] + reduce[busiest] + gather[busiest]
    idle = max(step - sum(working) - (talking + shared - constants.STEP_SECONDS), 0.0)
    # Of the time that it waits, one trip of the messages is the link's doing, or all of a full channel's.
    backlog = count * (delays.max() - (forward + backward)[busiest])
    bubble = max(idle - delays.sum() - max(backlog, 0.0), 0.0) if layout.pp > 1 else 0.0
    parts = (*working, max(step - sum(working) - bubble, 0.0), bubble)
    return pipeline, TimeSplit(*map(float, parts)), step


def _fullest_devices(
    stages: Stages, starts: Array, stops: Array, held: ParameterBytes
) -> tuple[MemorySplit, ...]:
    fullest: dict[int, MemorySplit] = {}
    layout, count = stages.layout, stages.candidate.stages
    tied = np.flatnonzero(held.tied_bytes.reshape(-1, layout.pp).any(axis=0)).tolist()
    communicators = [count_communicators(layout, position, count, [tied]) for position in range(layout.pp)]
    for seat, needed in stages.memory(starts, stops, held).items():
        contexts = [stages.problem.context_bytes(seat, each) for each in communicators]
        reserve = needed.total * constants.MEMORY_MARGIN + contexts
        rows = np.array([*needed, reserve]).T.astype(int).tolist()
        for position in np.flatnonzero(stages.placement.seats[seat]).tolist():
            split = MemorySplit(*rows[position], limit_bytes=seat.limit_bytes)  # type: ignore[misc]
            other = fullest.get(position, split)
            fullest[position] = max(split, other, key=lambda each: each.peak_bytes / each.limit_bytes)
    return tuple(fullest[position] for position in range(stages.layout.pp))
