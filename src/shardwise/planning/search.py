"""Finding the best layout: the most promising first, until no estimate can beat what was simulated."""

import heapq
from collections.abc import Mapping
from itertools import combinations, count
from math import comb, inf
from typing import Any

from shardwise.planning.candidates import all_degrees, recompute_choices
from shardwise.planning.estimates import Ladder, Option, handicap, ladders, least_fullness, least_seconds
from shardwise.planning.leanest import leanest, leanest_of
from shardwise.planning.placement import Degrees
from shardwise.planning.pricing import Priced
from shardwise.planning.problem import Problem
from shardwise.planning.stages import Stages

_HOPE = 1.1
"""An estimate is followed up unless it is this many times the best score so far."""
_MOST_FITTING_OPTIONS = 8
_MOST_OPTIONS = 24
_LEAST_DEGREES = 6
_MOST_DEGREES = 40
_CRAMPED = 0.85
"""Above this fullness, memory may have pushed the cuts aside, so that recomputing more could pay."""
_HOPELESS = 1.5
_MOST_EXHAUSTED = 1000


class Search:
    def __init__(self, problem: Problem, pinned: Mapping[str, Any]) -> None:
        self._problem = problem
        self._pinned = pinned
        self._ladders: dict[Degrees, list[Ladder]] = {}
        self._found: dict[Degrees, list[Priced]] = {}

    def score(self, priced: Priced) -> tuple[float, float]:
        """Lower is better. Of layouts that do not fit, the best is the one that comes nearest."""
        layout, degrees = priced.layout, priced.candidate.placement.degrees
        settings = layout.zero, layout.microbatches, layout.schedule, layout.reshard
        factor = handicap(self._problem.profile, degrees, *settings)
        return 0.0 if priced.fits else priced.fullness, priced.seconds * factor

    def found(self) -> list[Priced]:
        """For all degrees that were tuned, the best with and without `zero`. Best first."""
        return sorted((priced for best in self._found.values() for priced in best), key=self.score)

    def explore(self) -> None:
        """Tunes the degrees that could win. If none of them fits, those that need least memory."""
        problem = self._problem
        roomy = (each for each in all_degrees(problem, self._pinned) if least_fullness(problem, each) <= 1)
        queue = sorted((least_seconds(problem, degrees), False, degrees) for degrees in roomy)
        lean = leanest(problem, self._pinned) if len(queue) > _MOST_DEGREES else None
        if lean and not lean.fits:
            queue = queue[:_LEAST_DEGREES]
        best = inf
        while queue and len(self._found) < _MOST_DEGREES * (1 if best < inf else 2):
            estimate, refined, degrees = heapq.heappop(queue)
            if estimate == inf or (estimate > best * _HOPE and len(self._found) >= _LEAST_DEGREES):
                break
            if not refined:
                estimate = min(ladder.best.score for ladder in self._ladders_of(degrees))
                heapq.heappush(queue, (estimate, True, degrees))
            elif (priced := self.tune(degrees)).fits:
                best = min(best, self.score(priced)[1])
        if best == inf:
            self.tune((lean or leanest(problem, self._pinned)).candidate.placement.degrees)

    def tune(self, degrees: Degrees) -> Priced:
        """The best way to run these degrees."""
        if degrees not in self._found:
            tried = self._try_fastest(degrees)
            if not any(priced.fits for priced in tried):
                tried.append(leanest_of(self._problem, degrees, self._pinned))
            elif degrees.pp == 1:
                tried += self._with_other_zero(degrees, tried)
            if degrees.pp > 1 and _CRAMPED < min(tried, key=self.score).fullness < _HOPELESS:
                tried += self._every_cut(degrees)
            by_zero = {priced.layout.zero: priced for priced in sorted(tried, key=self.score, reverse=True)}
            self._found[degrees] = sorted((priced.nudged() for priced in by_zero.values()), key=self.score)
        return self._found[degrees][0]

    def _with_other_zero(self, degrees: Degrees, tried: list[Priced]) -> list[Priced]:
        """Plain data parallelism is what users would write, so it is listed even where `zero` is ahead."""
        seen = {priced.layout.zero for priced in tried}
        options = [each.best for each in self._ladders_of(degrees) if each.best.zero not in seen]
        return [self._price(min(options, key=lambda option: option[:2]))] if options else []

    def _try_fastest(self, degrees: Degrees) -> list[Priced]:
        arrival = count()
        queue = sorted(
            (each.best.score, next(arrival), each.best, each) for each in self._ladders_of(degrees)
        )
        tried: list[Priced] = []
        best, fitting = inf, 0
        while queue and fitting < _MOST_FITTING_OPTIONS and len(tried) < _MOST_OPTIONS:
            estimate, _, option, ladder = heapq.heappop(queue)
            if estimate == inf or estimate > best * (_HOPE if degrees.pp > 1 else 1):
                break
            tried.append(priced := self._price(option))
            if priced.fits:
                best, fitting = min(best, self.score(priced)[1]), fitting + 1
            if priced.fullness > (_CRAMPED if degrees.pp > 1 else 1) and (leaner := ladder.after(option)):
                heapq.heappush(queue, (leaner.score, next(arrival), leaner, ladder))
        return tried

    def _every_cut(self, degrees: Degrees) -> list[Priced]:
        """A few uneven layers in tight memory are a packing puzzle, which estimates misjudge."""
        problem, cuts = self._problem, self._problem.cuts_for(degrees).tolist()
        shares = recompute_choices(problem, self._pinned)
        ladders = self._ladders_of(degrees)
        if len(shares) * sum(comb(len(cuts), each.best.stages - 1) for each in ladders) > _MOST_EXHAUSTED:
            return []
        options = [ladder.option(share) for ladder in ladders for share in shares]
        return [
            Priced(stages, (0, *chosen, problem.segments))
            for stages in (Stages(problem, option.candidate(problem)) for option in options)
            for chosen in combinations(cuts, stages.candidate.stages - 1)
        ]

    def _price(self, option: Option) -> Priced:
        return Priced.of(self._problem, option.candidate(self._problem))

    def _ladders_of(self, degrees: Degrees) -> list[Ladder]:
        if degrees not in self._ladders:
            self._ladders[degrees] = list(ladders(self._problem, degrees, self._pinned))
        return self._ladders[degrees]
