"""Finding how the losses of a batch's slices add up to the loss of the whole."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import isclose, isfinite
from typing import Any, Literal

import torch
from torch import Tensor

from shardwise._torch_compat import BatchNorm
from shardwise.analysis.full_precision import FusedAttention, exact_matmuls, fp32_operators, widened
from shardwise.analysis.loss_tail import Gradients, Tail, gradients_add_up, graph_below
from shardwise.analysis.loss_terms import Site, Terms
from shardwise.analysis.tracer import forward_only
from shardwise.data.batch import count_rows, resize_rows, slice_rows, to_device
from shardwise.data.tree import map_tensors
from shardwise.errors import InputError
from shardwise.model.intercept import UnitCall, intercepted
from shardwise.model.out_of_memory import is_out_of_memory, unless_out_of_memory
from shardwise.model.patching import modes_kept
from shardwise.model.probe import Probe
from shardwise.model.rng import fixed_randomness, seed_everything
from shardwise.model.workload import Workload

FEWEST_ROWS = 3
"""That have unequal slices."""
_MOST_TRIES = 8
_HOW_TO_SPLIT = (
    "If it is a mean over items that were not recognised, pass a count= function that counts them. To split "
    'it all the same, pass count="rows": each slice then has a loss of its own'
)


@dataclass(frozen=True)
class LossNormalization:
    by: Literal["terms", "rows", "count", "sum"]
    sites: tuple[Site, ...] = ()
    """With "terms": the means that make up the loss. The first gives the weight."""
    refusal: str | None = None
    """Why the batch must not be split."""
    warning: str | None = None
    min_rows: int = 1
    items_per_row: float = 1.0
    """What a row of the example counts for."""
    known: frozenset[Site] | None = None
    """Every mean that the example's loss took. None if others are not to be looked for."""


@dataclass
class _Slice:
    batch: Any
    loss: float
    counts: dict[Site, float]
    values: dict[Site, float]
    """Of each mean, and of each scalar that is added to another."""
    gradients: Gradients

    @property
    def is_finite(self) -> bool:
        """A few vectors of a gradient may be NaN where a mask drops them later."""
        gradients = (each for each in self.gradients.values() if each.numel())
        return isfinite(self.loss) and all(each.isfinite().any() for each in gradients)


_Runner = Callable[..., _Slice]


def find_normalization(probe: Probe, rows: int) -> LossNormalization:
    """Tries unequal slices of `rows` rows of the example.

    Short of memory it takes fewer rows. If the fewest that can tell do not fit, the batch is kept whole.
    """
    workload = probe.workload
    with modes_kept(workload.model), exact_matmuls(), probe.zeros_disturbed():
        for module in workload.model.modules():
            if isinstance(module, BatchNorm):  # It couples rows, and the plan speaks of that by itself.
                module.eval()
        for size in dict.fromkeys((rows, FEWEST_ROWS)):
            if normalization := unless_out_of_memory(partial(_check_exactly, probe, size)):
                return normalization
        return _unchecked(probe)


def _check_exactly(probe: Probe, rows: int) -> LossNormalization:
    """In fp32, unless the model has weights or kernels that run only in 16 bits."""
    is_half = probe.workload.policy.half_dtype is not None
    if not probe.has_16_bit_parameters:
        try:
            with probe.in_fp32() as in_fp32:
                return _check(in_fp32, partial(_run, in_fp32, widen=is_half), rows)
        except Exception as error:
            if not is_half or isinstance(error, InputError) or is_out_of_memory(error):
                raise
    return _check(probe, partial(_run, probe), rows)


def _first_finite(
    workload: Workload, run: _Runner, rows: int
) -> tuple[Any, tuple[_Slice, list[_Slice], int]]:
    for example in islice(workload.examples(rows), _MOST_TRIES):
        slices = _run_slices(run, example, rows)
        if slices[0].is_finite:
            return example, slices
    raise InputError(
        "The loss or its gradient is not finite on the example's rows, so set-up cannot check that a "
        "layout keeps the result. Look for NaN in the example and the parameters, or give an example "
        "whose first rows have targets that count. Build a model that has no values yet under "
        "shardwise.empty_weights()."
    )


def _check(probe: Probe, run: _Runner, rows: int) -> LossNormalization:
    workload = probe.workload
    example, slices = _first_finite(workload, run, rows)
    normalization, batch = _judge(probe, *slices), slices[0].batch
    if (normalization.refusal or normalization.warning) and _is_random(run, batch):
        # Chance that comes from outside torch, such as masks drawn by numpy, is mostly off in eval mode.
        with modes_kept(workload.model):
            workload.model.eval()
            slices = _run_slices(run, example, rows)
            if slices[0].is_finite:
                normalization = _judge(probe, *slices, can_check=not _is_random(run, batch))
    return normalization


def _unchecked(probe: Probe) -> LossNormalization:
    """What one row shows, in the precision of training. Only a given `count` lets the batch be split."""
    workload = probe.workload
    normalization = _judge(probe, *_first_finite(workload, partial(_run, probe), 1)[1])
    why = "the device has no room to check that the losses of a batch's slices add up to the whole's"
    if workload.count is not None:
        return replace(normalization, warning=f"`count` is used unchecked: {why}.")
    refusal = f'{why}. If you know that they do, pass count="rows", or a count= function'
    return replace(normalization, sites=normalization.sites[:1], refusal=refusal, known=None)


def given_count(count: Callable[[Any], Any], batch: Any) -> float:
    value = count(batch)
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        number = -1
    if not 0 <= number < float("inf"):
        raise InputError(f"count(batch) returned {value!r}. It must return one number, zero or more.")
    return number


def _judge(
    probe: Probe, whole: _Slice, parts: list[_Slice], min_rows: int, can_check: bool = True
) -> LossNormalization:
    workload = probe.workload
    sites = _terms(whole, parts)
    can_check = can_check and len(parts) > 1
    tolerance = _tolerance(probe)

    def holds(weights: Sequence[float] | None) -> bool:
        return not can_check or (
            _adds_up(whole, parts, weights, tolerance) and _each_adds_up(whole, parts, sites, tolerance)
        )

    by_rows = [float(count_rows(part.batch)) for part in parts]
    options: list[tuple[LossNormalization, list[float] | None]] = [
        (LossNormalization("rows", min_rows=min_rows), by_rows),
        (LossNormalization("sum", min_rows=min_rows), None),
    ]
    counts = [[part.counts.get(site, 0) for part in parts] for site in sites]
    proportional = all(are_proportional(counts[0], other) for other in counts[1:])
    if sites and proportional:
        per_row = sum(counts[0]) / sum(by_rows) or 1.0
        options.insert(
            0, (LossNormalization("terms", sites, min_rows=min_rows, items_per_row=per_row), counts[0])
        )
    found = next((option for option, weights in options if holds(weights)), None) if proportional else None

    if workload.count is not None:
        count = workload.count
        given = by_rows if count == "rows" else [given_count(count, part.batch) for part in parts]
        normalization = _given(workload, holds(given), found, min_rows)
        return replace(normalization, items_per_row=sum(given) / sum(by_rows) or 1.0)
    if found is not None:
        return replace(found, known=frozenset(site for each in (whole, *parts) for site in each.counts))
    why = "the loss of a batch is not the weighted mean of its slices' losses, so it couples rows"
    if not proportional:
        places = " and ".join(dict.fromkeys(map(str, sites)))
        why = f"the loss's terms ({places}) are means over counts that are not proportional"
    return LossNormalization(
        "terms" if sites else "rows", sites[:1], f"{why}. {_HOW_TO_SPLIT}", min_rows=min_rows
    )


def _terms(whole: _Slice, parts: list[_Slice]) -> tuple[Site, ...]:
    """The means whose counts add up over the slices. Those of a loop over the rows are not terms."""
    repeats = [Counter(site[:-1] for site in each.counts) for each in (whole, *parts)]
    return tuple(
        site
        for site, count in whole.counts.items()
        if isclose(count, sum(part.counts.get(site, 0) for part in parts), rel_tol=1e-4)
        and len({each[site[:-1]] for each in repeats} - {0}) == 1
    )


def _given(
    workload: Workload, holds: bool, found: LossNormalization | None, min_rows: int
) -> LossNormalization:
    if not holds and found is not None:
        actual = {"sum": "a sum", "rows": "a mean over rows"}.get(found.by, "a mean over other items")
        raise InputError(
            f"Weighted by `count`, the example's slices do not add up to its loss, which is {actual}. "
            "Leave `count` out, and it is found by itself."
        )
    warning = None
    if not holds:
        warning = (
            "The loss couples rows, and `count` asks to split the batch all the same. Each slice has a "
            "loss of its own, so the result differs from one device's."
        )
    return LossNormalization(
        "rows" if workload.count == "rows" else "count", warning=warning, min_rows=min_rows
    )


def are_proportional(left: Sequence[float], right: Sequence[float]) -> bool:
    left_sum, right_sum = sum(left), sum(right)
    return all(isclose(a * right_sum, b * left_sum, rel_tol=1e-4) for a, b in zip(left, right, strict=True))


def _adds_up(whole: _Slice, parts: list[_Slice], weights: Sequence[float] | None, tolerance: float) -> bool:
    losses = [part.loss for part in parts]
    scale = max(abs(loss) for loss in (whole.loss, *losses) if isfinite(loss))
    if not _error(whole.loss, losses, weights) <= tolerance * scale:
        return False
    # A small term, such as a router's balance, hides in the total but not in its weights' gradients.
    for site, total in whole.values.items():
        if site not in whole.counts and all(site in part.values for part in parts):
            values = [part.values[site] for part in parts]
            allowed = tolerance * (max(map(abs, values)) + scale / 100)
            if min(_error(total, values, weights), _error(total, values, None)) > allowed:
                return False
    factors = [1.0] * len(parts) if weights is None else [weight / (sum(weights) or 1) for weight in weights]
    return gradients_add_up(whole.gradients, [part.gradients for part in parts], factors, 50 * tolerance)


def _each_adds_up(whole: _Slice, parts: list[_Slice], sites: Sequence[Site], tolerance: float) -> bool:
    """A term may couple rows and still leave no trace, while its factor warms up from zero."""
    for site in sites:
        values = [part.values.get(site, 0.0) for part in parts]
        counts = [part.counts.get(site, 0.0) for part in parts]
        allowed = tolerance * (max(map(abs, values)) + abs(whole.loss))
        if _error(whole.values[site], values, counts) > allowed:
            return False
    return True


def _error(total: float, values: Sequence[float], weights: Sequence[float] | None) -> float:
    if weights is None:
        return abs(sum(values) - total)
    pairs = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    return abs(sum(value * weight for value, weight in pairs) / (sum(weights) or 1) - total)


def _run_slices(run: _Runner, example: Any, rows: int) -> tuple[_Slice, list[_Slice], int]:
    def run_all(rows: int, first: int) -> tuple[_Slice, list[_Slice]]:
        batch = resize_rows(example, rows)
        rows = count_rows(batch)
        stops = {min(first, rows), rows} | ({rows // 2} if rows >= 4 * first + 2 else set())
        bounds = zip([0, *sorted(stops)], sorted(stops), strict=False)
        parts = [run(slice_rows(batch, start, stop)) for start, stop in bounds]
        return run(batch), parts

    try:
        return *run_all(rows, 1), 1
    except Exception as error:  # Code with a bare squeeze() fails on one row. Any other fault comes back.
        if is_out_of_memory(error):
            raise
    return *run_all(max(rows, 5) if rows > 1 else 2, 2), 2


def _run(probe: Probe, batch: Any, seed: int | None = None, *, widen: bool = False) -> _Slice:
    workload = probe.workload
    terms, tail = Terms(None), Tail()

    def around(call: UnitCall) -> Any:
        terms.unit = call.name
        result = tail.run(call)
        terms.unit = None
        return result

    copy = map_tensors(Tensor.clone, batch)
    copy = to_device(map_tensors(widened, copy) if widen else copy, workload.device)
    with forward_only(probe), fixed_randomness(), nullcontext() if workload.is_merged else tail.keeping():
        if seed is not None:
            seed_everything(workload.device, seed, even_if_fixed=True)
        types = fp32_operators(workload.device) if widen else nullcontext()
        with types, FusedAttention(), intercepted(workload.units, around), terms:
            loss, _ = workload.run(copy)
        graph, gradients = graph_below([loss.grad_fn]), {} if workload.is_merged else tail.gradients(loss)
    values = {site: float(value) for site, (value, node) in terms.values.items() if node in graph}
    counts = {site: float(count) for site, count in terms.counts.items() if site in values}
    return _Slice(batch, float(loss.detach()), counts, values, gradients)


def _is_random(run: _Runner, batch: Any) -> bool:
    first, second = (run(batch, seed).loss for seed in (1, 2))
    return not isclose(first, second, rel_tol=1e-6)


def _tolerance(probe: Probe) -> float:
    workload = probe.workload
    types = {weight.dtype for weight in workload.model.parameters() if weight.is_floating_point()}
    if not probe.has_16_bit_parameters and workload.policy.half_dtype is not None:
        types.add(workload.policy.half_dtype)
    return max(2e-5, 2 * max(torch.finfo(dtype).eps for dtype in types))
