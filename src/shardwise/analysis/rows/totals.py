"""`Total`: a value in which rows have met, but which the slices of a batch can still add up to."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from shardwise.model.watch import DIVISIONS, Site

SUMS = frozenset({"sum", "nansum", "count_nonzero"})
MEANS = frozenset({"mean", "nanmean"})
CLAMPS = frozenset({"clamp", "clamp_min", "clip"})
LOSSES = frozenset(
    [
        "cross_entropy",
        "nll_loss",
        "mse_loss",
        "l1_loss",
        "smooth_l1_loss",
        "huber_loss",
        "binary_cross_entropy",
        "kl_div",
        "ctc_loss",
        "binary_cross_entropy_with_logits",
        "poisson_nll_loss",
        "gaussian_nll_loss",
        "cosine_embedding_loss",
        "hinge_embedding_loss",
        "margin_ranking_loss",
        "triplet_margin_loss",
        "triplet_margin_with_distance_loss",
        "soft_margin_loss",
        "multi_margin_loss",
        "multilabel_margin_loss",
        "multilabel_soft_margin_loss",
    ]
)
_EXTREMES = frozenset({"max", "min", "amax", "amin", "any", "all", "_is_all_true", "_is_any_true"})
_CASTS = frozenset(
    [
        "to",
        "type",
        "type_as",
        "float",
        "double",
        "half",
        "bfloat16",
        "long",
        "int",
        "cpu",
        "cuda",
        "clone",
        "contiguous",
        "reshape",
        "flatten",
    ]
)
_ADDITIONS = frozenset({"add", "radd", "iadd", "sub", "rsub", "isub", "stack", "cat"})
_SCALINGS = frozenset({"mul", "rmul", "imul", "neg", "sum", "mean"})
_TESTS = frozenset({"isnan", "isinf", "isfinite"})
_COMPARISONS = frozenset({"gt", "ge", "lt", "le", "eq", "ne"})
EPSILON = 1e-5
"""The most that may be added to a divisor, to keep it from zero, without changing the quotient."""


@dataclass(frozen=True)
class Total:
    """A linear combination of terms, each of which is a sum or a mean over items of single rows."""

    sums: frozenset[Site] = frozenset()
    means: frozenset[tuple[Site, float]] = frozenset()
    """Each with the floor of its divisor. A division of a sum by a count is a mean."""
    divided: frozenset[Site] = frozenset()
    """The sums that those divisions are made of."""
    offset: Literal["none", "constant", "clamped"] = "none"
    floor: float = 0.0
    """If it is a count that was kept from zero: the least that it can be."""

    @property
    def is_pure_sum(self) -> bool:
        return not self.means and self.offset == "none"


class Extreme:
    """A maximum over rows, or the like: if all slices agree on it, it is the whole batch's too."""


def compares(site: Site) -> bool:
    return site.function.strip("_") in _COMPARISONS


def reduction(site: Site, kwargs: dict[str, Any]) -> Total | Extreme | None:
    """What a function of single rows' values gives, if rows meet in it."""
    name = site.function
    if name in LOSSES and (kwargs.get("size_average"), kwargs.get("reduce")) == (None, None):
        name = "sum" if kwargs.get("reduction") == "sum" else "mean"
    if name == "mean" and getattr(kwargs.get("weight"), "requires_grad", False):
        return None  # The count would have a gradient.
    if name in SUMS:
        return Total(sums=frozenset({site}))
    if name in MEANS:
        return Total(means=frozenset({(site, 0.0)}))
    return Extreme() if name in _EXTREMES else None


def quotient(site: Site, numerator: Total, divisor: Any, count: Any, may_be_empty: bool) -> Total | None:
    """A sum over a count, which is the `divisor`'s total, or None for a number that grows with the rows."""
    if count is None:  # It may be `max(len(selection), 1)`.
        return Total(means=frozenset({(site, float(may_be_empty))}), divided=numerator.sums)
    is_count = isinstance(count, Total) and not count.means and (count.offset == "none" or count.floor)
    if not is_count or divisor.requires_grad or divisor.numel() > 1:
        return None
    return Total(means=frozenset({(site, count.floor)}), divided=numerator.sums | count.sums)


def combination(
    site: Site, args: Any, kwargs: dict[str, Any], totals: dict[int, Any]
) -> Total | Extreme | None:
    """What a function of totals and of values that depend on no row gives. `totals` is by a tensor's id."""
    name = site.function.strip("_")
    operands = list(args[0]) if name in ("stack", "cat") else list(args[:2])
    found: list[Any] = [totals[id(each)] for each in operands if id(each) in totals]
    if not found or not totals.keys() <= set(map(id, operands)):
        return None
    first, other = found[0], next((each for each in operands if id(each) not in totals), None)
    is_alone, is_first = len(found) == 1, id(operands[0]) in totals
    if name in _CASTS:
        kept: Total | Extreme = first
        return kept if is_first else None
    if any(isinstance(each, Extreme) for each in found):
        is_scalar = all(each.numel() == 1 for each in operands if id(each) in totals)
        return Extreme() if is_alone and is_scalar else None
    if any(each.offset == "clamped" for each in found):
        return None
    if name in _TESTS or (name in _COMPARISONS and is_alone and first.is_pure_sum and _is(other, 0)):
        return Extreme() if args[0].numel() == 1 else None
    if name in CLAMPS and is_first and first.is_pure_sum:
        floor = kwargs.get("min", other)
        is_floor = isinstance(floor, int | float) and floor > 0 and len(args) + len(kwargs) == 2
        return replace(first, offset="clamped", floor=floor) if is_floor else None
    if is_alone and (name in _SCALINGS or (site.function in DIVISIONS and is_first and not kwargs)):
        scaled: Total = replace(first, floor=0.0)
        return scaled
    if name not in _ADDITIONS:
        return None
    is_offset = any(each.offset != "none" for each in found) or not (other is None or _is(other, 0))
    is_guard = is_alone and first.is_pure_sum and isinstance(other, float) and 0 < other <= EPSILON
    return Total(
        sums=frozenset().union(*(each.sums for each in found)),
        means=frozenset().union(*(each.means for each in found)),
        divided=frozenset().union(*(each.divided for each in found)),
        offset="constant" if is_offset else "none",
        floor=other if is_guard and name.endswith("add") else 0.0,  # type: ignore[arg-type]
    )


def _is(value: Any, number: int) -> bool:
    return not isinstance(value, Tensor) and value == number
