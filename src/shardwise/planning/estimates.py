"""Quick, optimistic estimates, as if stages could be balanced perfectly. They decide what gets simulated."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from shardwise.planning import candidates
from shardwise.planning.cost import constants
from shardwise.planning.cost.memory import stored_bytes
from shardwise.planning.cost.parameters import ParameterBytes
from shardwise.planning.placement import Degrees, Placement
from shardwise.planning.problem import Candidate, Problem
from shardwise.planning.stages import SyncCosts
from shardwise.spec.layout import Layout
from shardwise.spec.profile import Profile

TIE_MARGIN = 0.03
_SPLIT_STATISTICS_MARGIN = 0.05
_KEPT_WEIGHTS_MARGIN = 0.005
_LAST_RESORT = 1e6
_SCHEDULE_MARGINS = {"1f1b": 0.0, "gpipe": 0.005, "interleaved": 0.01}


def handicap(
    profile: Profile, degrees: Degrees, zero: int, microbatches: int, schedule: str, reshard: int
) -> float:
    """The factor on a layout's seconds when layouts are compared.

    BatchNorm sees fewer rows in a replica's share, and fewer still in a microbatch. The first is worth
    a clear gain in speed; the second only makes a model fit.
    """
    dp, fsdp, tp, pp = degrees
    margin = 0.005 * ((dp > 1) + zero + (microbatches > 1)) + 0.015 * ((tp > 1) + (pp > 1))
    margin += 0.025 * (fsdp > 1)
    factor = 1 + min(margin + _SCHEDULE_MARGINS[schedule], TIE_MARGIN)
    factor *= 1 + _KEPT_WEIGHTS_MARGIN * (1 - reshard)
    if profile.structure.batch_norm:
        factor *= (1 + _SPLIT_STATISTICS_MARGIN * (dp * fsdp > 1)) * (_LAST_RESORT if microbatches > 1 else 1)
    return factor


class Option(NamedTuple):
    """One way of running some degrees."""

    score: float
    """Seconds with their handicap. Infinite if it cannot fit."""
    fullness: float
    placement: Placement
    zero: int
    microbatches: int
    schedule: str
    reshard: int
    stages: int
    recompute: float

    def candidate(self, problem: Problem) -> Candidate:
        degrees = self.placement.degrees
        layout = Layout(*degrees, self.zero, self.microbatches, self.schedule, self.recompute, self.reshard)
        return problem.candidate(layout, self.placement, self.stages)


def least_seconds(problem: Problem, degrees: Degrees) -> float:
    """Compute in one piece on the fastest devices, what `tp` sends, and the smallest bubble."""
    rows = -(-problem.batch_size // (degrees.dp * degrees.fsdp))
    device = problem.fleet.kinds[-1]
    if len(problem.fleet.kinds) > 1:
        rows = max(1, problem.batch_size // (degrees.dp * degrees.fsdp))
    seconds = float(problem.compute.seconds(device, rows, degrees.tp).sum())
    route = problem.fleet.routes.among(np.arange(degrees.tp)[None])
    hidden = problem.compute.launch_seconds(device)  # A GPU that waits for its host exchanges for free.
    seconds += max(float(problem.sizes.exchange_seconds(route, rows, 0).sum()) - hidden, 0)
    return seconds / degrees.pp * (1 + (degrees.pp - 1) / (rows * candidates.ROUNDS[-1]))


def least_fullness(problem: Problem, degrees: Degrees) -> float:
    """Weights and their optimizer's state alone, on the roomiest devices."""
    whole = problem.holdings(degrees.tp).whole
    stored = sum(each[0] for each in stored_bytes(whole, degrees.fsdp, degrees.dp))
    state = whole.trainable_bytes[0] * (1 + problem.profile.optimizer.state_ratio / degrees.dp) / degrees.fsdp
    return float((stored + state) / degrees.pp / problem.fleet.limits.max())


def ladders(problem: Problem, degrees: Degrees, pinned: Mapping[str, Any]) -> Iterator["Ladder"]:
    shares = candidates.recompute_choices(problem, pinned)
    for placement in candidates.placements(problem, degrees):
        counts = candidates.microbatch_choices(problem, placement.most_rows, pinned)
        for zero in candidates.zero_choices(problem, degrees, pinned):
            fixed = _Fixed(problem, placement, zero)
            for count in counts:
                for reshard in candidates.reshard_choices(degrees, count, pinned):
                    varying = _Varying(problem, placement, count, reshard, may_recompute=shares[-1] > 0)
                    for schedule, stages in candidates.schedule_choices(problem, degrees, count, pinned):
                        yield Ladder(problem, fixed, varying, schedule, stages, shares)


class _Fixed:
    """What does not depend on the microbatches, for a position with an equal part of the weights."""

    def __init__(self, problem: Problem, placement: Placement, zero: int) -> None:
        self.placement, self.zero = placement, zero
        dp, fsdp, tp, pp = placement.degrees
        held = ParameterBytes(*(column / pp for column in problem.holdings(tp).whole))
        syncing = SyncCosts(problem, placement, zero, placement.dp.bucket_bytes, problem.fleet.kinds[-1])
        self.reduce_seconds = float(syncing.reduce_seconds(held, np.zeros(1))[0])
        self.least_reduce_seconds = float(syncing.reduce_seconds(held, np.full(1, np.inf))[0])
        tail = syncing.update_seconds(held) + syncing.gather_seconds(held)
        self.tail_seconds = float(tail[0]) + problem.control_seconds(placement.degrees.devices)
        self.first_adding_seconds = float(syncing.adding_seconds(held, 1)[0])
        self.adding_seconds = 2 * float(syncing.adding_seconds(held, 2)[0]) - self.first_adding_seconds

        profile = problem.profile
        self.gradient_bytes = float(held.trainable_bytes[0]) / fsdp
        ratio = profile.optimizer.state_ratio + profile.keeps_average
        owners = dp if zero else 1
        stored = sum(float(each[0]) for each in stored_bytes(held, fsdp, owners))
        self.state_bytes = stored + self.gradient_bytes * ratio / owners + profile.constant_bytes
        self.gathered_bytes = float(held.gathered_bytes[0]) * (fsdp > 1)
        self.room_bytes = max(problem.room_bytes(seat, placement.degrees) for seat in placement.seats)


class _Varying:
    """One microbatch on an average position. Pairs are without recompute, and with all of it."""

    def __init__(
        self, problem: Problem, placement: Placement, count: int, reshard: int, *, may_recompute: bool
    ) -> None:
        self.asked, self.reshard = count, reshard
        self.count = problem.microbatches(placement.most_rows, count)
        degrees = placement.degrees
        ends = ((), tuple(problem.blocks) if may_recompute else ())
        # Most options are ruled out by memory, or never recompute, so times are worked out on demand.
        self.seconds = cache(lambda end: self._position_seconds(problem, placement, ends[end]))
        seat = min(placement.seats, key=lambda each: each.rows)
        activations = [problem.activations(degrees, seat, count, recomputed, reshard) for recomputed in ends]
        self.saved_bytes = [each.saved.total / degrees.pp for each in activations]
        self.rise_bytes = activations[0].whole_rise_bytes
        self.message_seconds = 0.0
        if degrees.pp > 1:
            entries = problem.sizes.entry.at(placement.most_rows / self.count)[problem.cuts_for(degrees)]
            typical = np.partition(entries, degrees.pp - 2)[degrees.pp - 2]
            self.message_seconds = float(placement.hops[1].seconds("send", typical))

    def _position_seconds(self, problem: Problem, placement: Placement, recomputed: tuple[int, ...]) -> float:
        pp = placement.degrees.pp
        passes = [
            problem.passes(placement, seat, self.count, recomputed, self.reshard) for seat in placement.seats
        ]
        if len(passes) == 1:
            return max(passes[0].whole_seconds / pp, passes[0].bottleneck_seconds(pp))
        masks = placement.seats.values()
        slowest = np.max(
            [each.whole_seconds * mask for each, mask in zip(passes, masks, strict=True)], axis=0
        )
        return 1 / float((1 / np.maximum(slowest, 1e-12)).sum())


class Ladder:
    """Options that differ only in how much they recompute."""

    def __init__(
        self,
        problem: Problem,
        fixed: _Fixed,
        varying: _Varying,
        schedule: str,
        stages: int,
        shares: list[float],
    ) -> None:
        self._fixed, self._varying = fixed, varying
        self._schedule, self._stages, self._shares = schedule, stages, shares
        self._problem = problem
        self._waits_for_messages = problem.cluster.devices[0].kind == "cuda"
        self.best = self._best()

    def _best(self) -> Option:
        """The least recompute that fits, or less than that where uneven stages may make up for it."""
        shares, plain = self._shares, self.option(self._shares[0])
        if plain.fullness <= 1:
            return plain
        fitting = min(bisect_left(shares, True, key=lambda x: self._fullness(x)[0] <= 1), len(shares) - 1)
        others = map(self.option, shares[max(fitting - 1, 1) : fitting + 1])
        return min([plain, *others], key=lambda each: each[:2])

    def after(self, option: Option) -> Option | None:
        return next((self.option(share) for share in self._shares if share > option.recompute), None)

    def option(self, share: float) -> Option:
        fixed, (fullness, is_hopeless) = self._fixed, self._fullness(share)
        settings = fixed.zero, self._varying.asked, self._schedule, self._varying.reshard
        score = np.inf
        if not is_hopeless:
            factor = handicap(self._problem.profile, fixed.placement.degrees, *settings)
            score = self._seconds(share) * max(fullness, 1) * factor
        return Option(score, fullness, fixed.placement, *settings, self._stages, share)

    def _seconds(self, share: float) -> float:
        fixed, varying = self._fixed, self._varying
        pp, count = fixed.placement.degrees.pp, varying.count
        rounds = self._stages // pp
        each = _between([varying.seconds(0), varying.seconds(1)], share) if share else varying.seconds(0)
        each += 2 * rounds * (constants.ACTION_SECONDS + constants.MESSAGE_SECONDS * (pp > 1))
        if self._waits_for_messages:
            each += varying.message_seconds * rounds * (2 if pp > 2 else 1)
        seconds = max(count + (pp - 1) / rounds, pp + (count - 1) / rounds) * each
        seconds += fixed.first_adding_seconds + (count - 1) * fixed.adding_seconds + fixed.tail_seconds
        return seconds + max(fixed.reduce_seconds - each, fixed.least_reduce_seconds)

    def _fullness(self, share: float) -> tuple[float, bool]:
        """Also whether no placing of the cuts could make it fit."""
        fixed, varying = self._fixed, self._varying
        (dp, fsdp, _, pp), count = fixed.placement.degrees, varying.count
        saved = _between(varying.saved_bytes, share)
        live = min(pp, count) if self._schedule == "1f1b" or pp == 1 else count
        gradients = fixed.gradient_bytes if count > 1 or dp * fsdp > 1 else 0.0
        passing = max(gradients + max(live * saved, saved + varying.rise_bytes), fixed.gradient_bytes)
        state_bytes = fixed.state_bytes + fixed.gathered_bytes * (1 - varying.reshard)
        fullness = (state_bytes + passing) / fixed.room_bytes
        # Uneven stages can make room, at a cost in time, down to about the mean of all positions.
        mean_live = (live + 1) / 2 if self._schedule == "1f1b" else live
        least = state_bytes + max(mean_live * saved / 2, fixed.gradient_bytes)
        return fullness, fullness > 1 if pp == 1 else least > fixed.room_bytes


def _between(ends: list[float], share: float) -> float:
    return ends[0] + share * (ends[1] - ends[0])
