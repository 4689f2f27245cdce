"""Finding how the losses of a batch's slices add up to the loss of the whole batch.

The loss runs forward on a few rows of the example, and again on unequal slices of them. A weighting of the
slices is accepted if it gives the whole's loss, each of its terms, and its gradient at the last units.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import isclose, isfinite
from statistics import fmean
from typing import Any, Literal, NamedTuple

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
"""The smallest batch that has unequal slices."""
_MOST_TRIES = 8
_FP32_TOLERANCE = 2e-5
_HOW_TO_SPLIT = (
    "If it is a mean over items that were not recognised, pass a count= function that counts them. To split "
    'it all the same, pass count="rows": each slice then has a loss of its own'
)
_NOT_FINITE = (
    "The loss or its gradient is not finite on the example's rows, so set-up cannot check that a layout "
    "keeps the result. Look for NaN in the example and the parameters, or give an example whose first rows "
    "have targets that count. Build a model that has no values yet under shardwise.empty_weights()."
)


@dataclass(frozen=True)
class LossNormalization:
    """How to weight the losses of a batch's slices, so that they add up to the batch's."""

    by: Literal["terms", "rows", "count", "sum"]
    """By what the loss divides by, by rows, by the user's `count`, or not at all."""
    sites: tuple[Site, ...] = ()
    """With "terms": the means that make up the loss. The count of the first is a slice's weight."""
    refusal: str | None = None
    """Why the batch must not be split."""
    warning: str | None = None
    min_rows: int = 1
    items_per_row: float = 1.0
    """The mean weight of a row of the example, such as its number of counted tokens."""
    known: frozenset[Site] | None = None
    """Every mean that the example's loss took. None if a step need not look out for others."""
    on_pairs_only: bool = False
    """The device had no room to check more than two rows at a time."""


@dataclass
class _Slice:
    """What one forward on some rows gave."""

    batch: Any
    loss: float
    counts: dict[Site, float]
    values: dict[Site, float]
    """The value of each mean, and of each scalar that is added to another."""
    gradients: Gradients

    @property
    def is_finite(self) -> bool:
        """A few vectors of a gradient may be NaN where a mask drops them later."""
        gradients = (each for each in self.gradients.values() if each.numel())
        return isfinite(self.loss) and all(each.isfinite().any() for each in gradients)


class _Slices(NamedTuple):
    whole: _Slice
    parts: list[_Slice]
    min_rows: int


class _Undecided(Exception):
    """16-bit rounding may have hidden a difference."""


@dataclass(frozen=True)
class _Runner:
    """Runs the loss on slices, in one precision."""

    probe: Probe
    widen: bool = False
    """16-bit inputs become fp32, like the probe's parameters."""
    strict: bool = False
    """The run is in 16 bits only to save memory, and is held to fp32's tolerance."""

    @property
    def tolerance(self) -> float:
        if self.strict:
            return _FP32_TOLERANCE
        workload = self.probe.workload
        dtypes = {each.dtype for each in workload.model.parameters() if each.is_floating_point()}
        if not self.probe.has_16_bit_parameters and workload.policy.half_dtype is not None:
            dtypes.add(workload.policy.half_dtype)
        return max(_FP32_TOLERANCE, 2 * max(torch.finfo(dtype).eps for dtype in dtypes))

    def run(self, batch: Any, seed: int | None = None) -> _Slice:
        workload, terms, tail = self.probe.workload, Terms(None), Tail()

        def around(call: UnitCall) -> Any:
            terms.unit = call.name
            result = tail.run(call)
            terms.unit = None
            return result

        copy = map_tensors(Tensor.clone, batch)
        copy = to_device(map_tensors(widened, copy) if self.widen else copy, workload.device)
        keeping = nullcontext() if workload.is_merged else tail.keeping()
        with forward_only(self.probe), fixed_randomness(), keeping:
            if seed is not None:
                seed_everything(workload.device, seed, even_if_fixed=True)
            dtypes = fp32_operators(workload.device) if self.widen else nullcontext()
            with dtypes, FusedAttention(), intercepted(workload.units, around), terms:
                loss, _ = workload.run(copy)
            graph = graph_below([loss.grad_fn])
            values = {site: float(value) for site, (value, node) in terms.values.items() if node in graph}
            counts = {site: float(count) for site, count in terms.counts.items() if site in values}
            # The gradient of a sum is rounded to 16 bits alike in every slice. That of a mean is not.
            scale = next(filter(None, counts.values()), 1.0) if self.strict else 1.0
            gradients = {} if workload.is_merged else tail.gradients(loss, scale)
        if self.strict and (loss.itemsize < 4 or not all(x.isfinite().all() for x in gradients.values())):
            raise _Undecided
        return _Slice(batch, float(loss.detach()), counts, values, gradients)

    def run_slices(self, example: Any, rows: int) -> _Slices:
        """The first `rows` rows of the example, together and in unequal slices."""

        def run_all(rows: int, min_rows: int) -> _Slices:
            batch_format = self.probe.workload.batch_format
            batch = resize_rows(example, rows, batch_format)
            rows = count_rows(batch, batch_format)
            stops = {min(min_rows, rows), rows} | ({rows // 2} if rows >= 4 * min_rows + 2 else set())
            bounds = zip([0, *sorted(stops)], sorted(stops), strict=False)
            parts = [self.run(slice_rows(batch, start, stop, batch_format)) for start, stop in bounds]
            return _Slices(self.run(batch), parts, min_rows)

        try:
            return run_all(rows, min_rows=1)
        except Exception as error:  # Code with a bare squeeze() fails on one row. Any other fault recurs.
            if isinstance(error, _Undecided) or is_out_of_memory(error):
                raise
        return run_all(max(rows, 5) if rows > 1 else 2, min_rows=2)

    def first_finite(self, rows: int) -> tuple[Any, _Slices]:
        """The example from the first row on at which `rows` rows have a finite loss, with their slices."""
        for example in islice(self.probe.workload.examples(rows), _MOST_TRIES):
            slices = self.run_slices(example, rows)
            if slices.whole.is_finite:
                return example, slices
        raise _Undecided if self.strict else InputError(_NOT_FINITE)

    def is_random(self, batch: Any) -> bool:
        first, second = (self.run(batch, seed).loss for seed in (1, 2))
        return not isclose(first, second, rel_tol=1e-6)


_Check = Callable[[_Runner], LossNormalization | None]


def find_normalization(probe: Probe, rows: int) -> LossNormalization:
    """Checks slices of `rows` rows of the example, or of fewer if memory is short.

    If no check fits the device and can decide, the batch is kept whole.
    """
    model = probe.workload.model
    with modes_kept(model), exact_matmuls(), probe.zeros_disturbed():
        for module in model.modules():
            if isinstance(module, BatchNorm):  # It couples rows, and the plan has a note of its own for that.
                module.eval()
        for attempt in _attempts(probe, rows):
            if normalization := unless_out_of_memory(attempt):
                return normalization
        return _unchecked(probe)


def given_count(count: Callable[[Any], Any], batch: Any) -> float:
    """The user's `count(batch)`, checked."""
    value = count(batch)
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        number = -1
    if not 0 <= number < float("inf"):
        raise InputError(f"count(batch) returned {value!r}. It must return one number, zero or more.")
    return number


def are_proportional(left: Sequence[float], right: Sequence[float]) -> bool:
    left_sum, right_sum = sum(left), sum(right)
    return all(isclose(a * right_sum, b * left_sum, rel_tol=1e-4) for a, b in zip(left, right, strict=True))


def _attempts(probe: Probe, rows: int) -> Iterator[Callable[[], LossNormalization | None]]:
    """The checks, the most thorough first. The last needs about the memory of one row in fp32."""
    if rows > FEWEST_ROWS:
        yield partial(_in_fp32, probe, partial(_check_rows, rows=rows))
    for check in (partial(_check_rows, rows=FEWEST_ROWS), partial(_check_pairs, rows=rows)):
        yield partial(_in_fp32, probe, check)
        if probe.workload.policy.half_dtype is not None and not probe.has_16_bit_parameters:
            yield partial(_in_16_bits, probe, check)


def _in_fp32(probe: Probe, check: _Check) -> LossNormalization | None:
    """Runs a check in fp32, unless the model has parameters or kernels that run only in 16 bits."""
    is_half = probe.workload.policy.half_dtype is not None
    if not probe.has_16_bit_parameters:
        try:
            with probe.in_fp32() as in_fp32:
                return check(_Runner(in_fp32, widen=is_half))
        except Exception as error:
            if not is_half or isinstance(error, InputError) or is_out_of_memory(error):
                raise
    return check(_Runner(probe))


def _in_16_bits(probe: Probe, check: _Check) -> LossNormalization | None:
    """Runs a check in the precision of training. Only a pass counts, since a miss may be rounding."""
    try:
        found = check(_Runner(probe, strict=True))
    except _Undecided:
        return None
    return None if found is None or found.refusal or found.warning else found


def _check_rows(runner: _Runner, rows: int) -> LossNormalization:
    return _judge_without_chance(runner, *runner.first_finite(rows))


def _check_pairs(runner: _Runner, rows: int) -> LossNormalization | None:
    """Checks neighbouring rows, each two against the same two one by one. None if they show too little."""
    workload = runner.probe.workload
    pairs = max(min(rows, workload.example_rows) - 1, 1)
    passed: list[LossNormalization] = []
    for example in islice(workload.examples(1), min(pairs, _MOST_TRIES)):
        slices = runner.run_slices(example, 2)
        if not slices.whole.is_finite:
            continue
        found = _judge_without_chance(runner, example, slices)
        if found.refusal or found.warning:
            return found
        # A term that is zero, such as one over triplets, may only be waiting for a third row.
        has_idle_term = 0 in slices.whole.values.values()
        if not has_idle_term and all(all(part.counts.values()) for part in slices.parts):
            passed.append(found)
    if len({(each.by, each.sites) for each in passed}) != 1:
        return None
    known = [each.known for each in passed if each.known is not None]
    return replace(
        passed[0],
        items_per_row=fmean(each.items_per_row for each in passed),
        known=frozenset.union(*known) if known else None,
        on_pairs_only=True,
    )


def _unchecked(probe: Probe) -> LossNormalization:
    """What one row shows, in the precision of training. Only a given `count` lets the batch be split."""
    runner = _Runner(probe)
    normalization = _judge(runner, runner.first_finite(rows=1)[1])
    why = "the device has no room to check that the losses of a batch's slices add up to the whole's"
    if probe.workload.count is not None:
        return replace(normalization, warning=f"`count` is used unchecked: {why}.")
    refusal = f'{why}. If you know that they do, pass count="rows", or a count= function'
    return replace(normalization, sites=normalization.sites[:1], refusal=refusal, known=None)


def _judge_without_chance(runner: _Runner, example: Any, slices: _Slices) -> LossNormalization:
    """Judges again in eval mode if the loss has randomness from outside torch, such as numpy's masks."""
    normalization, batch = _judge(runner, slices), slices.whole.batch
    if (normalization.refusal or normalization.warning) and runner.is_random(batch):
        model = runner.probe.workload.model
        with runner.probe.trial(), modes_kept(model):
            model.eval()
            slices = runner.run_slices(example, count_rows(batch, runner.probe.workload.batch_format))
            if slices.whole.is_finite:
                normalization = _judge(runner, slices, can_check=not runner.is_random(batch))
    return normalization


def _judge(runner: _Runner, slices: _Slices, *, can_check: bool = True) -> LossNormalization:
    """The first weighting under which the slices add up, or a refusal."""
    workload, tolerance = runner.probe.workload, runner.tolerance
    whole, parts, min_rows = slices
    sites = _terms(whole, parts)
    can_check = can_check and len(parts) > 1

    def holds(weights: Sequence[float] | None) -> bool:
        return not can_check or (
            _adds_up(whole, parts, weights, tolerance) and _each_adds_up(whole, parts, sites, tolerance)
        )

    by_rows = [float(count_rows(part.batch, workload.batch_format)) for part in parts]
    options: list[tuple[LossNormalization, list[float] | None]] = [
        (LossNormalization("rows", min_rows=min_rows), by_rows),
        (LossNormalization("sum", min_rows=min_rows), None),
    ]
    counts = [[part.counts.get(site, 0) for part in parts] for site in sites]
    proportional = all(are_proportional(counts[0], other) for other in counts[1:])
    if sites and proportional:
        per_row = sum(counts[0]) / sum(by_rows) or 1.0
        by_terms = LossNormalization("terms", sites=sites, min_rows=min_rows, items_per_row=per_row)
        options.insert(0, (by_terms, counts[0]))
    found = next((option for option, weights in options if holds(weights)), None) if proportional else None

    if workload.count is not None:
        count = workload.count
        given = by_rows if count == "rows" else [given_count(count, part.batch) for part in parts]
        normalization = _by_given_count(workload, holds=holds(given), found=found)
        return replace(normalization, min_rows=min_rows, items_per_row=sum(given) / sum(by_rows) or 1.0)
    if found is not None:
        return replace(found, known=frozenset(site for each in (whole, *parts) for site in each.counts))
    why = "the loss of a batch is not the weighted mean of its slices' losses, so it couples rows"
    if not proportional:
        places = " and ".join(dict.fromkeys(map(str, sites)))
        why = f"the loss's terms ({places}) are means over counts that are not proportional"
    return LossNormalization(
        "terms" if sites else "rows", sites=sites[:1], refusal=f"{why}. {_HOW_TO_SPLIT}", min_rows=min_rows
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


def _by_given_count(workload: Workload, *, holds: bool, found: LossNormalization | None) -> LossNormalization:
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
    return LossNormalization("rows" if workload.count == "rows" else "count", warning=warning)


def _adds_up(whole: _Slice, parts: list[_Slice], weights: Sequence[float] | None, tolerance: float) -> bool:
    """Whether the weighted slices give the whole's loss, addends and gradients. No weights means a sum."""
    losses = [part.loss for part in parts]
    scale = max(abs(loss) for loss in (whole.loss, *losses) if isfinite(loss))
    if not _error(whole.loss, losses, weights) <= tolerance * scale:
        return False
    # A small term, such as a router's balance, hides in the total but not in its parameters' gradients.
    for site, total in whole.values.items():
        if site not in whole.counts and all(site in part.values for part in parts):
            values = [part.values[site] for part in parts]
            allowed = tolerance * (max(map(abs, values)) + scale / 100)
            if min(_error(total, values, weights), _error(total, values, None)) > allowed:
                return False
    factors = [1.0] * len(parts) if weights is None else [weight / (sum(weights) or 1) for weight in weights]
    return gradients_add_up(whole.gradients, [part.gradients for part in parts], factors, 50 * tolerance)


def _each_adds_up(whole: _Slice, parts: list[_Slice], sites: Sequence[Site], tolerance: float) -> bool:
    """Whether each term adds up by itself. One whose factor warms up from zero is not in the total yet."""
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
