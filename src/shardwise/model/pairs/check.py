"""Checking numerically which local form of a region computes its share of the whole."""

from contextlib import suppress
from dataclasses import dataclass

import torch

from shardwise.model.pairs.hosts import HostCall
from shardwise.model.pairs.noise import Noise, agree, tolerance_for
from shardwise.model.pairs.regions import Region
from shardwise.model.pairs.rehearsal import Rehearsal, Seen
from shardwise.model.splits import Pair
from shardwise.spec.precision import Precision


@dataclass(eq=False)
class PairTrial:
    region: Region
    forms: list[Pair]
    inner_weights: set[str]
    passed: Pair | None = None
    """The first of `forms` that is right."""

    @property
    def host(self) -> str:
        return self.region.host

    def assume(self) -> None:
        self.passed = self.forms[0]

    def attempt(self, call: HostCall, noise: Noise, degree: int) -> None:
        rehearsal = Rehearsal(self.region, self.inner_weights, call, noise)
        self.passed = _first_right_form(rehearsal, self.forms, degree, call.workload.precision)


def _first_right_form(
    rehearsal: Rehearsal, forms: list[Pair], degree: int, precision: Precision
) -> Pair | None:
    division = forms[0].rows[0].division
    assert division is not None
    finest = division.grains
    if finest % degree:
        degree = min(degree, finest) if finest == sum(division.sections) else _smallest_factor(finest)

    def run_share(form: Pair, parts: int, index: int) -> Seen | None:
        seen = rehearsal.run(form, parts, index)
        shares = [division.share(x, parts, index) for x in whole.row_inputs]
        is_share = agree(seen.row_inputs, shares, tolerance) and _is_undisturbed(seen, whole, tolerance)
        return seen if is_share else None

    def is_right(form: Pair) -> bool:
        totals = [torch.zeros_like(gradient) for gradient in whole_gradients]
        for index in range(degree):
            if (seen := run_share(form, degree, index)) is None:
                return False
            for total, gradient in zip(
                totals, rehearsal.gradients(seen, division, degree, index), strict=True
            ):
                total += gradient
        # The finest share vouches for the degrees in between, which the planner may also choose.
        is_fine = degree == finest or run_share(form, finest, finest - 1) is not None
        return is_fine and agree(totals, whole_gradients, tolerance)

    try:
        whole = rehearsal.run(forms[0], 1, 0)
        whole_gradients = rehearsal.gradients(whole, division, 1, 0)
    except Exception:  # The model's code does not accept noise.
        return None
    if not whole.row_inputs or not all(x.nan_to_num(0, 0, 0).any() for x in whole.row_inputs):
        return None
    tolerance = tolerance_for(whole.row_inputs, precision)
    for form in forms:
        with suppress(Exception):  # A wrong form usually fails on a shape, in the model's own code.
            if is_right(form):
                return form
    return None


def _is_undisturbed(seen: Seen, whole: Seen, tolerance: float) -> bool:
    """Whether the divided counts left the rest of the host alone.

    A result of another shape is an inner one, such as attention weights. The trace shows that those
    are not used.
    """
    alike = [pair for pair in zip(seen.results, whole.results, strict=True) if pair[0].shape == pair[1].shape]
    found, expected = [pair[0] for pair in alike], [pair[1] for pair in alike]
    return agree(seen.surroundings + found, whole.surroundings + expected, tolerance)


def _smallest_factor(number: int) -> int:
    return next(factor for factor in range(2, number + 1) if number % factor == 0)
