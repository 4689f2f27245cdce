"""From a batch to its gradients: split it, run forward and backward, and combine what the ranks found.

A loss that is a mean over tokens must be divided by the whole batch's count, which is known only after every
rank's forward. So backward divides by the count that the example leads one to expect, and `scale` then
corrects the gradients.
"""

import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from math import nan, sqrt
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.analysis.loss_normalization import LossNormalization
from shardwise.data.batch import batch_bytes, pinned
from shardwise.data.rng_state import rng_state_kept
from shardwise.engine.batch_splitter import BatchSplitter, LocalBatch
from shardwise.engine.metrics import LossTotals, scalars_on_host
from shardwise.engine.ownership import Ownership
from shardwise.engine.progress import Progress
from shardwise.engine.state_keeper import StateKeeper
from shardwise.errors import InputError, LayoutError, ShardwiseWarning
from shardwise.model.rng import mix_seed
from shardwise.parallel.apply import ParallelModel
from shardwise.parallel.ddp import LocalGradients
from shardwise.parallel.pipeline.executor import Microbatch, Task
from shardwise.parallel.slice_loss import count_before_forward
from shardwise.spec.quantities import format_bytes

_KNOWN_COUNTS = ("rows", "sum")
"""The normalizations whose count is known before any forward."""


class BatchResult(NamedTuple):
    """What forward and backward found for a global batch. Equal on every rank."""

    loss: float
    totals: LossTotals
    used: int
    """A bit for each parameter that had a gradient on any rank."""
    scale: float
    """Turns the gradients that backward left into the batch's."""
    norm: float
    """Of the batch's gradient, if that was summed over the ranks."""


class _Report(NamedTuple):
    """What each rank tells the others after backward."""

    totals: LossTotals
    checksum_sum: int
    """The sum of `BatchSplitter.weighted_checksum`."""
    squared_norm: float = 0.0
    used: int = 0
    written_buffer: str | None = None
    is_stale: bool = False
    """Forward ran on 16-bit parameters whose masters the script had changed."""

    def merged(self, other: "_Report") -> "_Report":
        return _Report(
            totals=LossTotals.total((self.totals, other.totals)),
            squared_norm=self.squared_norm + other.squared_norm,
            used=self.used | other.used,
            written_buffer=self.written_buffer or other.written_buffer,
            is_stale=self.is_stale or other.is_stale,
            checksum_sum=self.checksum_sum + other.checksum_sum,
        )


class _Split(NamedTuple):
    """How a batch of some size is cut into slices."""

    sizes: list[int]
    """The rows of this replica's microbatches."""
    most_microbatches: int
    """The most microbatches that any replica has."""
    normalization: LossNormalization
    expected_count: float
    is_split: bool


class ForwardBackward:
    """Computes gradients. `check` raises if the script has changed something that the layout relies on."""

    def __init__(
        self,
        model: ParallelModel,
        splitter: BatchSplitter,
        normalization: LossNormalization,
        progress: Progress,
        ownership: Ownership,
        keeper: StateKeeper,
        *,
        check: Callable[[], None],
    ) -> None:
        self._workload, self._context = model.workload, model.context
        self._parameters, self._buffers = model.parameters, model.buffers
        self._reducer, self._executor = model.reducer, model.executor
        self._splitter, self._normalization = splitter, normalization
        self._progress, self._ownership, self._check = progress, ownership, check
        self._keeper = keeper
        self._planned_bytes = batch_bytes(model.workload.example) * model.context.plan.shares[0]
        self._largest_bytes = self._planned_bytes
        self._split = lru_cache(self._work_out_split)
        self._has_run = self._has_warned = False

    @contextmanager
    def reduced(self, label: str, batch: Any, *, local: bool) -> Iterator[BatchResult]:
        """Inside, the optimizer's parameters have the batch's gradients, summed over the ranks."""
        try:
            result = self._run(label, batch, local, partial(self._run_rank, earlier=None))
            self._reducer.hand_to_optimizer(result.used)
            yield result
        finally:
            self._reducer.clear()

    def accumulate(
        self, label: str, batch: Any, earlier: LocalGradients, *, local: bool
    ) -> tuple[BatchResult, LocalGradients]:
        """Adds the batch's gradients to `earlier`, which is used up. Nothing is summed over `dp`."""
        if earlier.tensors:
            self._warn_if_no_room_for(earlier.nbytes)
        try:
            result = self._run(label, batch, local, partial(self._run_rank, earlier=earlier))
            gradients = self._reducer.take()
        finally:
            self._reducer.clear()
        gradients.scale(result.scale)
        gradients.add(earlier)
        return result, gradients

    @contextmanager
    def reduced_from(self, label: str, gradients: LocalGradients, used: int) -> Iterator[float]:
        """As `reduced`, for what `accumulate` gave. Yields the gradient's norm."""
        context = self._context
        try:
            with context.in_collectives():
                self._reducer.put(gradients)
                self._reducer.finish()
                norm, _, _ = self._wait_for_device(self._reducer.norm(), ())
                squared_norm = context.world.all_reduce_object(label, norm * norm, operator.add)
            self._reducer.hand_to_optimizer(used)
            yield sqrt(squared_norm)
        finally:
            self._reducer.clear()

    def check_no_other_gradients(self, *, is_accumulating: bool) -> None:
        """Raises if the script has run a backward of its own, unless its gradients simply add to ours."""
        is_rescaled = self._progress.loss_scale is not None or (
            self._context.layout.microbatches > 1 and self._normalization.by not in _KNOWN_COUNTS
        )
        if (is_accumulating or is_rescaled or self._reducer.communicates) and self._reducer.has_gradients():
            self._reducer.clear()
            raise InputError(
                "The parameters have gradients from a backward outside the trainer, which it would lose or "
                "count wrongly, so they were discarded. Add that term to what `loss` returns."
            )

    def _run(
        self, label: str, batch: Any, local: bool, run_rank: Callable[[LocalBatch], _Report]
    ) -> BatchResult:
        context, splitter = self._context, self._splitter
        if context.layout.devices == 1 and not local:
            mine, report = splitter.take_and_run(
                label, batch, setting=self._checked_mode, work=run_rank, combine=_Report.merged
            )
        else:
            # Ranks whose batches differ may take different paths, so the first is compared before it runs.
            mine = splitter.take(label, batch, local=local, setting=self._checked_mode, defer=self._has_run)
            with context.in_collectives():
                report = context.world.all_reduce_object(label, run_rank(mine), _Report.merged)
        splitter.confirm(label, mine, report.checksum_sum)
        self._has_run = True
        self._keeper.after_batch(label, mine.rows_by_replica)
        if report.is_stale:
            self._parameters.round_masters()
            raise InputError(
                "The optimizer's fp32 parameters were changed outside its step, so this batch ran on "
                "outdated bf16 copies, and made no update. Change the model's own parameters, or use "
                'precision="bf16".'
            )
        split, totals = self._split(mine.rows_by_replica), report.totals
        totals.check(split.normalization)
        if report.written_buffer and split.is_split:
            raise LayoutError(
                f"The forward changed the buffer {report.written_buffer}, which it did not do at set-up, and "
                "slices of a batch change it otherwise than the whole would. Call model.train() before you "
                "build the Trainer."
            )
        scale = self._scale(split, totals.count)
        norm = sqrt(report.squared_norm) * scale if scale else nan
        return BatchResult(totals.mean_loss(split.normalization), totals, report.used, scale, norm)

    def _run_rank(self, mine: LocalBatch, *, earlier: LocalGradients | None) -> _Report:
        """This rank's part of a batch. Without `earlier`, the gradients are summed over the ranks."""
        context, reducer, reduce = self._context, self._reducer, earlier is None
        if context.is_idle:
            return _Report(
                checksum_sum=self._weighted_checksum(mine, mine.device_checksum), totals=LossTotals()
            )
        self._warn_if_too_large(mine)
        if self._parameters.needs_sync:
            self._parameters.sync()
        split = self._split(mine.rows_by_replica)
        if earlier is not None and earlier.tensors and split.normalization.by in _KNOWN_COUNTS:
            # The count is known already, so backward can add in place. Otherwise it needs a second buffer.
            earlier.scale(1 / self._scale(split, sum(mine.rows_by_replica)))
            reducer.put(earlier)
        task, versions = self._task(mine, split), self._buffers.versions()
        writes = self._keeper.batch(mine.rows_by_replica, runs_forward=any(task.microbatches))
        try:
            with rng_state_kept(context.device), self._ownership.inside(), writes:
                losses = self._executor.run(task, reduce=reduce)
        finally:
            self._parameters.take_back_moved()
        if reduce:
            reducer.finish()
        self._buffers.average_statistics(mine.rows_by_replica)
        norm, is_stale, (losses, checksum) = self._wait_for_device(
            reducer.norm() if reduce else 0.0,
            (losses if context.coordinate.tp == 0 else [], mine.device_checksum),
        )
        return _Report(
            totals=LossTotals.total(LossTotals.of(each, split.normalization) for each in losses),
            squared_norm=norm * norm,
            used=reducer.used(),
            written_buffer=self._buffers.written_since(versions),
            is_stale=is_stale,
            checksum_sum=self._weighted_checksum(mine, checksum),
        )

    def _wait_for_device(self, norm: Tensor | float, others: Any) -> tuple[float, bool, Any]:
        """Reads all of a call's scalars at once, and with them `_Report.is_stale`."""
        scalars = norm, others, self._parameters.disagree()
        norm, others, disagree = scalars_on_host(scalars, self._context.device)
        return float(norm), bool(disagree) and not self._parameters.adopt_writes(), others

    def _work_out_split(self, rows_by_replica: tuple[int, ...]) -> _Split:
        microbatches = self._context.layout.microbatches
        sizes = {rows: self._splitter.even_parts(rows, microbatches) for rows in set(rows_by_replica)}
        most_microbatches = max(map(len, sizes.values()))
        is_split = most_microbatches > 1 or len(rows_by_replica) - rows_by_replica.count(0) > 1
        normalization = self._normalization if is_split else LossNormalization("rows")
        expected = 1.0 if normalization.by == "sum" else normalization.items_per_row * sum(rows_by_replica)
        return _Split(
            sizes[rows_by_replica[self._context.replica]],
            most_microbatches,
            normalization,
            expected,
            is_split,
        )

    def _task(self, mine: LocalBatch, split: _Split) -> Task:
        sizes = [] if mine.batch is None else split.sizes
        # Empty microbatches come first, so that the last backward has work to hide the reduction behind.
        microbatches: list[Microbatch | None] = [None] * (split.most_microbatches - len(sizes))
        for part in range(len(sizes)):
            rows = self._splitter.rows_of_part(mine.batch, sizes, part)
            count = count_before_forward(self._workload, split.normalization, rows)
            rows = pinned(rows) if self._context.device.type == "cuda" else rows
            microbatches.append(Microbatch(rows, count) if count else None)
        return Task(
            microbatches=microbatches,
            normalization=split.normalization,
            factor=(self._progress.loss_scale or 1) / split.expected_count,
            seed=mix_seed(self._progress.seed, self._progress.attempts),
        )

    def _scale(self, split: _Split, count: float) -> float:
        """Undoes `Task.factor`, and divides by the batch's true count."""
        count = 1.0 if split.normalization.by == "sum" else count
        return split.expected_count / count / (self._progress.loss_scale or 1) if count else 0.0

    def _weighted_checksum(self, mine: LocalBatch, checksum: Tensor | None) -> int:
        return 0 if checksum is None else self._splitter.weighted_checksum(mine.summary, int(checksum))

    def _checked_mode(self) -> bool:
        self._check()
        return self._workload.model.training

    def _warn_if_no_room_for(self, gradient_bytes: int) -> None:
        device = self._context.plan.memory[self._context.coordinate.pp]
        if device.peak_bytes + gradient_bytes > device.limit_bytes and not self._has_warned:
            self._has_warned = True
            if self._context.replica == self._context.coordinate.tp == 0:
                warnings.warn(
                    f"Accumulating keeps {format_bytes(gradient_bytes)} of gradients that the plan may have "
                    "no room for. If memory runs out, lower memory_limit by that much to get a leaner plan.",
                    ShardwiseWarning,
                    stacklevel=5,
                )

    def _warn_if_too_large(self, mine: LocalBatch) -> None:
        if self._context.world.rank > 0 or (size := batch_bytes(mine.batch)) <= self._largest_bytes:
            return
        self._largest_bytes, ratio = size, size / max(self._planned_bytes, 1)
        for device in self._context.plan.memory:
            peak_bytes = device.peak_bytes + device.activation_bytes * (ratio - 1)
            if peak_bytes > device.limit_bytes:
                warnings.warn(
                    f"This batch is {ratio:.1f} times the size of the example, and may not fit: it needs "
                    f"about {format_bytes(peak_bytes)} of {format_bytes(device.limit_bytes)}. Give the "
                    "Trainer an example of the largest shape.",
                    ShardwiseWarning,
                    stacklevel=2,
                )
                return
