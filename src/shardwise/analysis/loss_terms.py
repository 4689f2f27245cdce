"""Watching a loss take its means, to learn how many items each is over."""

import sys
from collections import Counter
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_OVER_TARGETS = {F.cross_entropy, F.nll_loss}
_OVER_ELEMENTS = {
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.kl_div,
    F.poisson_nll_loss,
    F.gaussian_nll_loss,
    F.cosine_embedding_loss,
    F.hinge_embedding_loss,
    F.margin_ranking_loss,
    F.triplet_margin_loss,
    F.soft_margin_loss,
    F.multi_margin_loss,
    F.multilabel_margin_loss,
    F.multilabel_soft_margin_loss,
}
_MEANS = {torch.mean, Tensor.mean}
_NAN_MEANS = {torch.nanmean, Tensor.nanmean}
_DIVISIONS = {torch.div, torch.true_divide, Tensor.div, Tensor.div_, Tensor.__truediv__, Tensor.__itruediv__}
_ADDITIONS = {torch.add, Tensor.add, Tensor.add_, Tensor.sub, Tensor.sub_}
_WATCHED = _OVER_TARGETS | _OVER_ELEMENTS | _MEANS | _NAN_MEANS | _DIVISIONS


class Site(NamedTuple):
    """Where a term is computed: the same for every slice, on every rank."""

    unit: str | None
    function: str
    line: int
    occurrence: int

    def __str__(self) -> str:
        return f"{self.function} line {self.line}"


class Mean(NamedTuple):
    """A scalar mean that the loss took, and how many items it is over."""

    site: Site
    value: Tensor
    items: Tensor | float


class Terms(TorchFunctionMode):
    """Records the count of each scalar mean at `sites`, and makes a mean over nothing zero, not NaN.

    With `sites=None` it records every mean, and also each scalar that is added to another.
    """

    def __init__(self, sites: Container[Site] | None) -> None:
        super().__init__()
        self.unit: str | None = None
        self.counts: dict[Site, Tensor | float] = {}
        self.values: dict[Site, tuple[Tensor, Any]] = {}
        """Each term and addend, with its autograd node. Kept only with `sites=None`."""
        self.means: list[Mean] = []
        """Every mean that was seen, at `sites` or not."""
        self._sites = sites
        self._occurrences: Counter[tuple[str | None, str, int]] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._sites is None and func in _ADDITIONS and all(map(_is_scalar, args[:2])):
            for addend in args[:2]:
                self._keep(self._site("+"), addend)
        if func not in _WATCHED:
            return func(*args, **kwargs)
        if func in _DIVISIONS:
            return self._divide(func, args, kwargs)
        result = func(*args, **kwargs)
        if not args or not _is_scalar(result) or kwargs.get("reduction", "mean") not in ("mean", "batchmean"):
            return result
        site, count = self._site(), _items(func, args, kwargs)
        if self._sites is None or site in self._sites:
            self.counts[site] = count
            if func in _NAN_MEANS:
                result = (args[0].nansum() / torch.as_tensor(count).clamp(min=1)).view_as(result)
            elif isinstance(count, Tensor) or count == 0:
                result = torch.where(torch.as_tensor(count, device=result.device) > 0, result, 0)
            self._keep(site, result)
        self.means.append(Mean(site, result, count))
        return result

    def items_behind(self, metrics: Mapping[str, Tensor]) -> dict[str, Tensor | float]:
        """For each metric that is one of the means, what it is a mean over."""
        items = {mean.value.data_ptr(): mean.items for mean in self.means}
        return {name: items[each.data_ptr()] for name, each in metrics.items() if each.data_ptr() in items}

    def _divide(self, func: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
        if len(args) != 2 or kwargs or not all(map(_is_scalar, args)) or not isinstance(args[0], Tensor):
            return func(*args, **kwargs)
        total, divisor = args
        site = self._site()
        if getattr(divisor, "requires_grad", False):
            return func(total, divisor)
        if self._sites is None or site in self._sites:
            count = torch.as_tensor(divisor).to(total.device, non_blocking=True).reshape(())
            # A divisor that was clamped, or padded with an epsilon, still counts nothing.
            empty = (total.detach().reshape(()) == 0) & (count <= 1)
            self.counts[site] = torch.where(empty, 0, count)
            result = func(total, divisor + (divisor == 0))
            self._keep(site, result)
        else:
            result = func(total, divisor)
        if isinstance(divisor, Tensor):  # A plain number is more often a factor than a count.
            self.means.append(Mean(site, result, divisor))
        return result

    def _keep(self, site: Site, value: Any) -> None:
        if self._sites is None and isinstance(value, Tensor):
            self.values[site] = value.detach().clone(), value.grad_fn

    def _site(self, mark: str = "") -> Site:
        """The caller's site. Addends are marked, so that they do not shift the numbers of the means."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
            frame = frame.f_back
        function = mark + frame.f_code.co_qualname
        key = self.unit, function, frame.f_lineno
        self._occurrences[key] += 1
        return Site(unit=self.unit, function=function, line=frame.f_lineno, occurrence=self._occurrences[key])


def _is_scalar(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)


def _items(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | float:
    """What the mean is over, up to a constant factor."""
    scores: Tensor = args[0]
    if func in _OVER_TARGETS:
        return _targets(*args, **kwargs)
    if func in _NAN_MEANS:
        return (~scores.isnan()).sum()
    return len(scores) if kwargs.get("reduction") == "batchmean" and scores.ndim else scores.numel()


def _targets(
    scores: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = -100, **_: Any
) -> Tensor | float:
    """What `cross_entropy` and `nll_loss` divide by."""
    if target.is_floating_point():
        return scores.numel() / scores.shape[min(1, scores.ndim - 1)]
    counted = target != ignore_index
    return counted.sum() if weight is None else (weight[target.long() * counted] * counted).sum()
