"""Finding the layout that needs least memory, whatever its speed."""

import heapq
from collections.abc import Iterator, Mapping
from typing import Any

from shardwise.planning import candidates
from shardwise.planning.cost.memory import stored_bytes
from shardwise.planning.placement import Degrees, DeviceRole
from shardwise.planning.pricing import Priced
from shardwise.planning.problem import Candidate, Problem
from shardwise.spec.layout import Layout

_PRICED_DEGREES = 8


def leanest(problem: Problem, pinned: Mapping[str, Any]) -> Priced:
    """A layout that fits, or else the one that comes nearest."""
    every = candidates.all_degrees(problem, pinned)
    # The rough figure misjudges how evenly stages can be cut, so each depth gets its turn.
    by_depth: dict[int, list[Degrees]] = {}
    for degrees in sorted(every, key=lambda degrees: _rough_bytes(problem, degrees, pinned)):
        by_depth.setdefault(degrees.pp, []).append(degrees)
    ranked = [
        (place, order, each)
        for order, like in enumerate(by_depth.values())
        for place, each in enumerate(like)
    ]
    tried = []
    for _, _, degrees in heapq.nsmallest(
        _PRICED_DEGREES, ranked, key=lambda each: (each[0] + each[1], each[0])
    ):
        tried.append(leanest_of(problem, degrees, pinned))
        if tried[-1].fits:
            break
    return min(tried, key=lambda priced: priced.fullness)


def leanest_of(problem: Problem, degrees: Degrees, pinned: Mapping[str, Any]) -> Priced:
    tried = (Priced.of(problem, candidate) for candidate in _lean_candidates(problem, degrees, pinned))
    return min(tried, key=lambda priced: (priced.fullness, priced.seconds)).nudged()


def _lean_candidates(problem: Problem, degrees: Degrees, pinned: Mapping[str, Any]) -> Iterator[Candidate]:
    """One microbatch can beat the smallest ones: its gradients take the place of its activations."""
    zero = candidates.zero_choices(problem, degrees, pinned)[-1]
    share = candidates.recompute_choices(problem, pinned)[-1]
    for placement in candidates.placements(problem, degrees):
        counts = candidates.microbatch_choices(problem, placement.most_rows, pinned)
        for count in {counts[0] if degrees.dp * degrees.fsdp * degrees.pp == 1 else counts[-1], counts[-1]}:
            for schedule, stages in candidates.schedule_choices(problem, degrees, count, pinned):
                layout = Layout(*degrees, zero, count, schedule, share, pinned.get("reshard", 1))
                yield problem.candidate(layout, placement, stages)
                break


def _rough_bytes(problem: Problem, degrees: Degrees, pinned: Mapping[str, Any]) -> float:
    """On the first position, with everything that saves memory turned on."""
    dp, fsdp, tp, pp = degrees
    holdings, profile = problem.holdings(tp), problem.profile
    owners = dp if candidates.zero_choices(problem, degrees, pinned)[-1] else 1
    ratio = 1 + (profile.optimizer.state_ratio + profile.keeps_average) / owners
    stored = sum(each[0] for each in stored_bytes(holdings.whole, fsdp, owners))
    state = (stored + holdings.whole.trainable_bytes[0] * ratio / fsdp) / pp
    gathered = 2 * (holdings.whole.loose_bytes[0] + holdings.largest_unit_bytes) * (fsdp > 1)
    rows = max(problem.min_rows, -(-problem.batch_size // (dp * fsdp)))
    whole_batch = "microbatches" in profile.refusals
    count = problem.microbatches(rows, pinned.get("microbatches", 1 if whole_batch else rows))
    share = pinned.get("recompute", 0 if "recompute" in profile.refusals else 1)
    seat = DeviceRole(problem.fleet.kinds[0], 0, rows)
    activations = problem.activations(degrees, seat, count, problem.recomputed(share, pp > 1), reshard=1)
    live = activations.saved.total * min(pp, count) / pp
    return float(state + gathered + live + activations.whole_rise_bytes + profile.batch_bytes.at(rows))
