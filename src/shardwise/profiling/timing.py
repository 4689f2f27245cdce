"""Timing a model at a few microbatch sizes, on all ranks at once, as they will train."""

import time
from collections.abc import Sequence
from functools import partial
from statistics import median, median_low

import torch

from shardwise.comm.world import World
from shardwise.data.batch import count_rows
from shardwise.model.out_of_memory import is_out_of_memory
from shardwise.profiling.capacity import usable_cores
from shardwise.profiling.piecewise import Piecewise
from shardwise.profiling.stopwatch import Laps, time_pass
from shardwise.spec.profile import Segment
from shardwise.spec.structure import Structure

_BUDGET_STEPS = 3
_LEAST_BUDGET_SECONDS = 0.05
_MOST_BUDGET_SECONDS = 30.0
_LONGEST_PASS_SECONDS = 5.0
_MOST_ROUNDS = 7


def microbatch_sizes(
    piecewise: Piecewise, structure: Structure, segments: Sequence[Segment], room_bytes: int
) -> list[int]:
    """The example's rows, half of them, and from there down by fours, as far as one part fits."""
    rows = max(count_rows(piecewise.workload.example), structure.min_rows)
    sizes = {rows, structure.min_rows}
    rows = -(-rows // 2)
    while rows > structure.min_rows:
        sizes.add(rows)
        rows = -(-rows // 4)
    weight_bytes = {weight.name: weight.bytes * (1 + weight.trainable) for weight in structure.weights}
    shared_bytes, *unit_bytes = (
        sum(weight_bytes[name] for name in names)
        for names in (piecewise.shared_weights, *piecewise.unit_weights.values())
    )
    room_bytes -= shared_bytes + max(unit_bytes)
    works = [work for segment in segments for work in (segment.unit, segment.glue)]
    peaks = {peak for work in works for peak in (work.forward_scratch_bytes, work.backward_scratch_bytes)}
    # A pass holds a few tensors more than a step would: results to hand out again, and the glue's.
    fitting = [rows for rows in sizes if 2 * max(peak.at(rows) for peak in peaks) <= room_bytes]
    return sorted({structure.min_rows, *fitting})


def time_sizes(piecewise: Piecewise, world: World, sizes: Sequence[int]) -> dict[int, Laps]:
    """This rank's median laps at each size that time and memory allow. All ranks agree on the sizes."""
    samples: dict[int, list[Laps]] = {}
    round_seconds = 0.0
    for rows, next_rows in zip(sizes, [*sizes[1:], 0], strict=True):
        outcomes = world.together("time the model", partial(_attempt, piecewise, rows, not samples))
        if not all(laps for laps, _ in outcomes):
            break
        samples[rows] = [outcomes[world.rank][0]]
        pass_seconds = max(seconds for _, seconds in outcomes)
        round_seconds += pass_seconds
        share = count_rows(piecewise.workload.example) / world.size / rows
        step_seconds = min(sum(laps) for laps, _ in outcomes) * share
        if len(samples) > 1 and pass_seconds * next_rows / rows > _LONGEST_PASS_SECONDS:
            break
    budget_seconds = min(max(_BUDGET_STEPS * step_seconds, _LEAST_BUDGET_SECONDS), _MOST_BUDGET_SECONDS)
    # The first pass at a size pays for choosing kernels, which on a GPU can outweigh the work.
    least_rounds = 2 if world.device.type == "cuda" or round_seconds < 1 else 1
    for _ in range(1, max(least_rounds, min(int(budget_seconds / round_seconds), _MOST_ROUNDS))):
        world.together("time the model", lambda: _add_round(piecewise, samples))
    return {rows: [median_low(lap) for lap in zip(*passes, strict=True)] for rows, passes in samples.items()}


def all_cores_speedup(piecewise: Piecewise, laps_by_rows: dict[int, Laps]) -> float:
    """Run it while the other ranks wait."""
    threads, cores = torch.get_num_threads(), usable_cores()
    rows = sorted(laps_by_rows)[-2:][0]
    seconds = sum(laps_by_rows[rows])
    if piecewise.workload.device.type != "cpu" or cores <= threads:
        return 1.0
    torch.set_num_threads(cores)
    try:
        first = sum(time_pass(piecewise, rows))
        best = first if first > 1 else min(first, sum(time_pass(piecewise, rows)))
    finally:
        torch.set_num_threads(threads)
    return max(1.0, seconds / best)


def typical(laps_by_rank: Sequence[Laps]) -> Laps:
    return [median(lap) for lap in zip(*laps_by_rank, strict=True)]


def _attempt(piecewise: Piecewise, rows: int, needed: bool) -> tuple[Laps, float]:
    """A pass's laps, or none if it ran out of memory, and how long it took."""
    start = time.perf_counter()
    try:
        laps = time_pass(piecewise, rows)
    except Exception as error:
        if needed or not is_out_of_memory(error):
            raise
        laps = []
    return laps, time.perf_counter() - start


def _add_round(piecewise: Piecewise, samples: dict[int, list[Laps]]) -> None:
    for rows, passes in samples.items():
        if laps := _attempt(piecewise, rows, needed=False)[0]:
            passes.append(laps)
