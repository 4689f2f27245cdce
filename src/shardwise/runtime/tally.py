"""Adding up the losses and metrics of slices, each by what it counts for."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isclose, isnan, nan
from typing import NamedTuple, Self

from shardwise.errors import InputError
from shardwise.model.terms import Site
from shardwise.model.weighting import Weighting, are_proportional
from shardwise.transforms.counting import SliceLoss

_Span = tuple[float, float]
"""The least and the greatest."""


class _NewTerm(NamedTuple):
    """A term that the example's loss did not have, over the slices that have it."""

    slices: int
    weights: _Span
    """Its count over the loss's."""
    values: _Span

    def merged(self, other: "_NewTerm") -> "_NewTerm":
        spans = _joined(self.weights, other.weights), _joined(self.values, other.values)
        return _NewTerm(self.slices + other.slices, *spans)


@dataclass
class Tally:
    loss: float = 0.0
    """Weighted by count, unless the loss is a sum."""
    count: float = 0.0
    metrics: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Each one's weighted sum, and its count."""
    term_counts: tuple[float, ...] = ()
    proportional: bool = True
    uncounted: bool = False
    """Some slice had a loss, but did not reach the mean that gives its count."""
    slices: int = 0
    new_terms: dict[Site, _NewTerm] = field(default_factory=dict)

    @classmethod
    def of(cls, piece: SliceLoss, weighting: Weighting) -> Self:
        """Waits for the device once for each scalar that is still there."""
        loss = float(piece.loss.detach())
        count = 0.0 if piece.count is None else float(piece.count)
        tally = cls(term_counts=tuple(map(float, piece.term_counts)))
        tally.uncounted = piece.count is None and loss != 0
        if count:
            tally.loss, tally.count = loss if weighting.by == "sum" else loss * count, count
            tally.slices = 1
            for site, value, items in piece.new_terms:
                weight = nan if weighting.by == "sum" else float(items) / count
                tally.new_terms[site] = _NewTerm(1, (weight, weight), (float(value), float(value)))
        for name, value in piece.metrics.items():
            if items := float(piece.metric_counts.get(name, count)):
                tally.metrics[name] = float(value) * items, items
        return tally

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> Self:
        total = cls()
        for tally in tallies:
            total.loss += tally.loss
            total.count += tally.count
            total.slices += tally.slices
            for site, seen in tally.new_terms.items():
                total.new_terms[site] = (
                    total.new_terms[site].merged(seen) if site in total.new_terms else seen
                )
            for name, (weighted, count) in tally.metrics.items():
                before = total.metrics.get(name, (0.0, 0.0))
                total.metrics[name] = before[0] + weighted, before[1] + count
            total.proportional &= tally.proportional
            total.uncounted |= tally.uncounted
            if not any(total.term_counts):
                total.term_counts = tally.term_counts
            elif tally.term_counts:
                total.proportional &= are_proportional(total.term_counts, tally.term_counts)
        return total

    def check(self, weighting: Weighting) -> None:
        """Raises if the slices could not be weighted so that they add up to the whole."""
        places = " and ".join(dict.fromkeys(map(str, weighting.sites)))
        if self.uncounted:
            raise InputError(
                f"The loss took another path than at set-up, and did not reach the mean ({places}) that "
                "tells how much a slice of the batch counts for. Pass count= to the Trainer."
            )
        if not self.proportional:
            raise InputError(
                f"In this batch the loss's terms ({places}) are means over counts that are not proportional, "
                "so its slices do not add up to one device's result. Use such a batch as the example to "
                'keep batches whole, or pass count="rows" to give each slice a loss of its own.'
            )
        for site, seen in self.new_terms.items():
            # A term may weigh as the loss does, or not depend on the rows at all.
            is_alike = any(isclose(*span, rel_tol=1e-4) for span in (seen.weights, seen.values))
            if seen.slices < self.slices or not is_alike:
                raise InputError(
                    f"In this batch the loss has a term ({site}) that it did not have on the example, and "
                    "its slices do not add up to one device's result. Use such a batch as the example to "
                    'keep batches whole, or pass count="rows" to give each slice a loss of its own.'
                )

    def mean_loss(self, weighting: Weighting) -> float:
        if weighting.by == "sum":
            return self.loss
        return self.loss / self.count if self.count else nan

    def mean_metrics(self) -> dict[str, float]:
        return {name: weighted / count for name, (weighted, count) in self.metrics.items()}


def _joined(first: _Span, second: _Span) -> _Span:
    ends = first + second
    return (nan, nan) if any(map(isnan, ends)) else (min(ends), max(ends))
