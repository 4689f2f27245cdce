"""Finding the best layout: the most promising first, until no estimate can beat what was simulated."""

import heapq
from collections.abc import Mapping
from itertools import combinations, count
from math import comb, inf
from typing import Any, NamedTuple

from shardwise.planning.candidates import all_degrees
from shardwise.planning.estimates import (
    RecomputeSweep,
    least_fullness,
    least_seconds,
    penalty,
    recompute_sweeps,
)
from shardwise.planning.least_memory import least_memory, least_memory_of
from shardwise.planning.placement import Degrees, degree_keys
from shardwise.planning.pricing import Priced, price
from shardwise.planning.problem import Problem
from shardwise.planning.stages import StagePricer

_ESTIMATE_SLACK = 1.1
"""An estimate is followed up unless it is this many times the best score so far."""
_MOST_FITTING_CANDIDATES = 8
_MOST_CANDIDATES = 24
_LEAST_DEGREES = 6
_MOST_DEGREES = 40
_TIGHT_FULLNESS = 0.85
"""Above this, memory may have pushed the cuts aside, so that recomputing more could pay."""
_HOPELESS_FULLNESS = 1.5
"""Above this, no placing of the cuts will fit."""
_MOST_BRUTE_FORCE_CANDIDATES = 1000


class _Queued(NamedTuple):
    """Degrees that wait to be tuned, in the order of their fields."""

    estimate: float
    is_refined: bool
    """The estimate is that of their best sweep, and no longer a lower bound."""
    tie_break: tuple[int, ...]
    degrees: Degrees


class Search:
    """A best-first search over degrees. To *tune* degrees is to choose the keys that are not in `fixed`."""

    def __init__(self, problem: Problem, fixed: Mapping[str, Any]) -> None:
        self._problem = problem
        self._fixed = fixed
        self._sweeps: dict[Degrees, list[RecomputeSweep]] = {}
        self._tuned: dict[Degrees, list[Priced]] = {}

    def found(self) -> list[Priced]:
        """For all degrees that were tuned, the best with and without `zero`. Best first."""
        return sorted((priced for best in self._tuned.values() for priced in best), key=self._standing)

    def explore(self) -> None:
        """Tunes the degrees that could win. If none of them fits, those that need least memory."""
        problem = self._problem
        queue = sorted(
            _Queued(least_seconds(problem, degrees), False, tuple(degree_keys(degrees).values()), degrees)
            for degrees in all_degrees(problem, self._fixed)
            if least_fullness(problem, degrees) <= 1
        )
        smallest = least_memory(problem, self._fixed) if len(queue) > _MOST_DEGREES else None
        if smallest and not smallest.fits:
            queue = queue[:_LEAST_DEGREES]
        best = inf
        while queue and len(self._tuned) < _MOST_DEGREES * (1 if best < inf else 2):
            head = heapq.heappop(queue)
            is_beaten = head.estimate > best * _ESTIMATE_SLACK and len(self._tuned) >= _LEAST_DEGREES
            if head.estimate == inf or is_beaten:
                break
            if not head.is_refined:
                heapq.heappush(queue, head._replace(estimate=self.estimate(head.degrees), is_refined=True))
            elif (priced := self.tune(head.degrees)).fits:
                best = min(best, self._score(priced))
        if best == inf:
            self.tune((smallest or least_memory(problem, self._fixed)).degrees)

    def estimate(self, degrees: Degrees) -> float:
        """The score of their best sweep, without simulating it."""
        return min(sweep.best.score for sweep in self._sweeps_of(degrees))

    def tune(self, degrees: Degrees) -> Priced:
        """The best way to run these degrees."""
        if degrees not in self._tuned:
            tried = self._try_fastest(degrees)
            if not any(priced.fits for priced in tried):
                tried.append(least_memory_of(self._problem, degrees, self._fixed))
            elif degrees.pp == 1:
                tried += self._try_other_zero(degrees, tried)
            fullness = min(tried, key=self._standing).fullness
            if degrees.pp > 1 and _TIGHT_FULLNESS < fullness < _HOPELESS_FULLNESS:
                tried += self._try_every_cut(degrees)
            by_zero = {each.layout.zero: each for each in sorted(tried, key=self._standing, reverse=True)}
            refined = (priced.with_refined_cuts() for priced in by_zero.values())
            self._tuned[degrees] = sorted(refined, key=self._standing)
        return self._tuned[degrees][0]

    def _score(self, priced: Priced) -> float:
        return priced.seconds * penalty(self._problem.profile, priced.layout)

    def _standing(self, priced: Priced) -> tuple[float, float]:
        """Lower is better. Of layouts that do not fit, the best is the one that comes nearest."""
        return 0.0 if priced.fits else priced.fullness, self._score(priced)

    def _try_fastest(self, degrees: Degrees) -> list[Priced]:
        """Simulates the most promising sweeps. One that is tight on memory is retried with more recompute."""
        arrival = count()
        queue = sorted(
            (sweep.best.score, next(arrival), sweep.best, sweep) for sweep in self._sweeps_of(degrees)
        )
        tried: list[Priced] = []
        best, fitting = inf, 0
        while queue and fitting < _MOST_FITTING_CANDIDATES and len(tried) < _MOST_CANDIDATES:
            score, _, estimate, sweep = heapq.heappop(queue)
            if score == inf or score > best * (_ESTIMATE_SLACK if degrees.pp > 1 else 1):
                break
            tried.append(priced := price(self._problem, sweep.candidate(estimate.recompute)))
            if priced.fits:
                best, fitting = min(best, self._score(priced)), fitting + 1
            is_tight = priced.fullness > (_TIGHT_FULLNESS if degrees.pp > 1 else 1)
            if is_tight and (following := sweep.after(estimate)):
                heapq.heappush(queue, (following.score, next(arrival), following, sweep))
        return tried

    def _try_other_zero(self, degrees: Degrees, tried: list[Priced]) -> list[Priced]:
        """The best with the other `zero`. Users would write plain `dp`, so it is listed even when behind."""
        seen = {priced.layout.zero for priced in tried}
        others = (sweep for sweep in self._sweeps_of(degrees) if sweep.layout.zero not in seen)
        sweep = min(others, key=lambda each: each.best.standing, default=None)
        return [price(self._problem, sweep.candidate(sweep.best.recompute))] if sweep else []

    def _try_every_cut(self, degrees: Degrees) -> list[Priced]:
        """Brute force, if it is small. Estimates misjudge a few uneven layers in tight memory."""
        problem, cuts = self._problem, self._problem.open_cuts(degrees).tolist()
        sweeps = self._sweeps_of(degrees)
        size = sum(len(sweep.shares) * comb(len(cuts), sweep.stages - 1) for sweep in sweeps)
        if size > _MOST_BRUTE_FORCE_CANDIDATES:
            return []
        pricers = (StagePricer(problem, sweep.candidate(share)) for sweep in sweeps for share in sweep.shares)
        return [
            Priced(pricer, bounds=(0, *chosen, problem.segments))
            for pricer in pricers
            for chosen in combinations(cuts, pricer.candidate.stages - 1)
        ]

    def _sweeps_of(self, degrees: Degrees) -> list[RecomputeSweep]:
        if degrees not in self._sweeps:
            self._sweeps[degrees] = list(recompute_sweeps(self._problem, degrees, self._fixed))
        return self._sweeps[degrees]
