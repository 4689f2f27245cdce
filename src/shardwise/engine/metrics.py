"""Adding up the losses and metrics of a batch's slices, each weighted by its count."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isclose, isnan, nan
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from shardwise.analysis.loss_normalization import LossNormalization, are_proportional
from shardwise.analysis.loss_terms import Site
from shardwise.data.tree import map_tensors, tensors_in
from shardwise.errors import InputError
from shardwise.parallel.slice_loss import SliceLoss

T = TypeVar("T")
_Range = tuple[float, float]
"""The least and the greatest."""


def scalars_on_host(tree: T, device: torch.device) -> T:
    """`tree`, with each of its one-element tensors on `device` replaced by a float64 one on the host."""
    if device.type == "cpu":
        return tree
    by_type: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for tensor in tensors_in(tree):
        if tensor.device.type == device.type:
            by_type[tensor.dtype].append(tensor)
    if not by_type:
        return tree
    with torch.no_grad():
        stacks = [torch.stack([each.reshape(()) for each in like]).double() for like in by_type.values()]
        values = torch.cat(stacks).cpu().unbind()
    read = dict(zip((each for like in by_type.values() for each in like), values, strict=True))
    result: T = map_tensors(lambda tensor: read.get(tensor, tensor), tree)
    return result


class _NewTerm(NamedTuple):
    """A term that the example's loss did not have, over the slices that have it."""

    slices: int
    weights: _Range
    """Its count over the loss's."""
    values: _Range

    def merged(self, other: "_NewTerm") -> "_NewTerm":
        spans = _joined(self.weights, other.weights), _joined(self.values, other.values)
        return _NewTerm(self.slices + other.slices, *spans)


@dataclass
class LossTotals:
    """The sums over some slices, from which the loss and metrics of all their rows follow."""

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
    def of(cls, slice_loss: SliceLoss, normalization: LossNormalization) -> Self:
        """Waits for the device once for each scalar that is still there."""
        loss = float(slice_loss.loss.detach())
        count = 0.0 if slice_loss.count is None else float(slice_loss.count)
        totals = cls(term_counts=tuple(map(float, slice_loss.term_counts)))
        totals.uncounted = slice_loss.count is None and loss != 0
        if count:
            totals.loss, totals.count = loss if normalization.by == "sum" else loss * count, count
            totals.slices = 1
            for site, value, items in slice_loss.new_terms:
                weight = nan if normalization.by == "sum" else float(items) / count
                totals.new_terms[site] = _NewTerm(1, (weight, weight), (float(value), float(value)))
        for name, value in slice_loss.metrics.items():
            if items := float(slice_loss.metric_counts.get(name, count)):
                totals.metrics[name] = float(value) * items, items
        return totals

    @classmethod
    def total(cls, parts: Iterable["LossTotals"]) -> Self:
        total = cls()
        for totals in parts:
            total.loss += totals.loss
            total.count += totals.count
            total.slices += totals.slices
            for site, seen in totals.new_terms.items():
                total.new_terms[site] = (
                    total.new_terms[site].merged(seen) if site in total.new_terms else seen
                )
            for name, (weighted, count) in totals.metrics.items():
                before = total.metrics.get(name, (0.0, 0.0))
                total.metrics[name] = before[0] + weighted, before[1] + count
            total.proportional &= totals.proportional
            total.uncounted |= totals.uncounted
            if not any(total.term_counts):
                total.term_counts = totals.term_counts
            elif totals.term_counts:
                total.proportional &= are_proportional(total.term_counts, totals.term_counts)
        return total

    def check(self, normalization: LossNormalization) -> None:
        """Raises if the slices could not be weighted so that they add up to the whole."""
        places = " and ".join(dict.fromkeys(map(str, normalization.sites)))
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

    def mean_loss(self, normalization: LossNormalization) -> float:
        if normalization.by == "sum":
            return self.loss
        return self.loss / self.count if self.count else nan

    def mean_metrics(self) -> dict[str, float]:
        return {name: weighted / count for name, (weighted, count) in self.metrics.items()}


def _joined(first: _Range, second: _Range) -> _Range:
    ends = first + second
    return (nan, nan) if any(map(isnan, ends)) else (min(ends), max(ends))
