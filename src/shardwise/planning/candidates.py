"""The layouts that are worth a look. Every one for a few devices and rows; a spread of them for many."""

from collections.abc import Iterator, Mapping
from itertools import product
from math import ceil, isqrt
from typing import Any

from shardwise.planning.placement import Degrees, Placement
from shardwise.planning.problem import Problem
from shardwise.planning.rules import refusal
from shardwise.spec.layout import DEGREES, MAX_COUNT, SCHEDULES

AXES = (("pp", "dp", "fsdp", "tp"), ("dp", "pp", "fsdp", "tp"), ("dp", "fsdp", "pp", "tp"))
_EVERY_COUNT_UP_TO = 8
ROUNDS = (2, 3, 4)
_RECOMPUTE_STEPS = 8


def all_degrees(problem: Problem, pinned: Mapping[str, Any]) -> Iterator[Degrees]:
    """Those that can run, with and without idle devices."""
    devices = len(problem.cluster.devices)
    most_replicas = max(1, problem.batch_size // problem.min_rows)
    for tp in _counts(min(devices, max(problem.host_devices, _EVERY_COUNT_UP_TO))):
        if refusal(problem, {"tp": tp}):
            continue
        depths = {*_counts(devices // tp), *_divisors(len(problem.blocks) or 1)}
        for pp in sorted(depth for depth in depths if depth <= min(devices // tp, problem.segments)):
            room = devices // (tp * pp)
            # The fewest replicas that give each as few rows as all of them would.
            enough = ceil(problem.batch_size / ceil(problem.batch_size / room))
            for replicas in sorted({*_counts(room), enough}):
                for fsdp in _divisors(replicas):
                    degrees = Degrees(replicas // fsdp, fsdp, tp, pp)
                    # A replica without rows is of use only to hold a shard.
                    useful = replicas <= most_replicas or degrees.dp == 1
                    if useful and not refusal(problem, {**pinned, **degrees._asdict()}):
                        yield degrees


def pinned_degrees(pinned: Mapping[str, Any]) -> Degrees:
    return Degrees(*(pinned[key] for key in DEGREES))


def placements(problem: Problem, degrees: Degrees) -> list[Placement]:
    """The order of the axes matters only across hosts, or on devices that differ."""
    matters = problem.cluster.between_hosts is not None or len(problem.fleet.kinds) > 1
    orders: dict[tuple[str, ...], tuple[str, ...]] = {}
    for axes in AXES if matters else AXES[:1]:
        orders.setdefault(tuple(axis for axis in axes if getattr(degrees, axis) > 1), axes)
    return [problem.placement(degrees, axes) for axes in orders.values()]


def zero_choices(problem: Problem, degrees: Degrees, pinned: Mapping[str, Any]) -> list[int]:
    if "zero" in pinned:
        return [pinned["zero"]]
    return [0, 1] if degrees.dp > 1 and "zero" not in problem.profile.refusals else [0]


def reshard_choices(degrees: Degrees, microbatches: int, pinned: Mapping[str, Any]) -> list[int]:
    """The leanest first. Weights are kept only to spare later microbatches their gathers."""
    if "reshard" in pinned:
        return [pinned["reshard"]]
    return [1, 0] if degrees.fsdp > 1 and microbatches > 1 else [1]


def microbatch_choices(problem: Problem, rows: int, pinned: Mapping[str, Any]) -> list[int]:
    if "microbatches" in pinned:
        return [pinned["microbatches"]]
    if "microbatches" in problem.profile.refusals:
        return [1]
    most = min(max(1, rows // problem.min_rows), MAX_COUNT)
    by_size = (ceil(rows / size) for size in _counts(rows))
    by_count = (ceil(rows / ceil(rows / count)) for count in range(1, _EVERY_COUNT_UP_TO + 1))
    return sorted({min(count, most) for count in (*by_size, *by_count)})


def schedule_choices(
    problem: Problem, degrees: Degrees, microbatches: int, pinned: Mapping[str, Any]
) -> Iterator[tuple[str, int]]:
    """Each schedule with its number of stages."""
    pp = degrees.pp
    if pp == 1:
        yield pinned.get("schedule", "1f1b"), 1
        return
    unlike = SCHEDULES if microbatches > 1 else ("1f1b", "interleaved")
    names = [pinned["schedule"]] if "schedule" in pinned else unlike
    most_stages = len(problem.cuts_for(degrees)) + 1
    for name, rounds in product(names, (1, *ROUNDS)):
        if (rounds > 1) == (name == "interleaved") and pp * rounds <= most_stages:
            yield name, pp * rounds


def recompute_choices(problem: Problem, pinned: Mapping[str, Any]) -> list[float]:
    """Ascending. Of the shares that take equally many blocks, the largest."""
    if "recompute" in pinned:
        return [pinned["recompute"]]
    if "recompute" in problem.profile.refusals or not problem.blocks:
        return [0.0]
    shares = (step / _RECOMPUTE_STEPS for step in range(_RECOMPUTE_STEPS + 1))
    return list({ceil(share * len(problem.blocks)): share for share in shares}.values())


def _counts(most: int) -> list[int]:
    """The small ones, the powers of two, and the divisors of `most`."""
    small = range(1, min(most, _EVERY_COUNT_UP_TO) + 1)
    return sorted({*small, *(2**power for power in range(most.bit_length())), *_divisors(most)})


def _divisors(number: int) -> list[int]:
    low = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return sorted({*low, *(number // factor for factor in low)})
