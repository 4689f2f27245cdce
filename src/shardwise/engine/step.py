"""One training step: split, forward, backward, reduce, clip, update."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from math import isfinite, nan, sqrt
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.analysis.loss_normalization import LossNormalization
from shardwise.data.batch import batch_bytes, pinned
from shardwise.data.loader import Share
from shardwise.data.rng_state import rng_state_kept
from shardwise.engine.batch_splitter import LocalBatch, rows_of_part
from shardwise.engine.engine import Engine
from shardwise.engine.metrics import LossTotals, scalars_on_host
from shardwise.engine.result import StepResult
from shardwise.errors import InputError, LayoutError, ShardwiseWarning
from shardwise.model.rng import mix_seed
from shardwise.parallel.full_tensor import ShardedTensors
from shardwise.parallel.pipeline.executor import Microbatch, Task
from shardwise.parallel.slice_loss import count_before_forward
from shardwise.spec.quantities import format_bytes


class _Report(NamedTuple):
    """What each rank tells the others between backward and the update."""

    totals: LossTotals
    squared_norm: float
    used: int
    written_buffer: str | None
    balance: int
    """The sum of `Feed.vote`."""

    def merged(self, other: "_Report") -> "_Report":
        return _Report(
            LossTotals.total((self.totals, other.totals)),
            self.squared_norm + other.squared_norm,
            self.used | other.used,
            self.written_buffer or other.written_buffer,
            self.balance + other.balance,
        )


class _Split(NamedTuple):
    sizes: list[int]
    """The rows of this replica's microbatches."""
    turns: int
    """The most microbatches that any replica has."""
    normalization: LossNormalization
    expected_count: float
    is_split: bool


class _Summed(NamedTuple):
    loss: float
    totals: LossTotals
    scale: float
    """Turns the summed gradients into the batch's."""
    norm: float


class Stepper:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._frozen = list(engine.parameters.frozen())
        self._largest_bytes = batch_bytes(engine.workload.example) * engine.context.plan.shares[0]
        self._planned_bytes = self._largest_bytes
        self._addresses = self._home_addresses = engine.parameters.addresses()
        self._split = lru_cache(self._work_out_split)
        self._has_run = False

    def step(self, batch: Any, *, local: bool) -> StepResult:
        engine, progress = self._engine, self._engine.progress
        with self._summed_gradients("step", batch, local) as summed:
            is_finite = isfinite(summed.norm) and isfinite(summed.loss)
            if is_finite and summed.totals.count:
                with engine.in_collectives():
                    engine.updater.apply(summed.scale, summed.norm)
                progress.steps += 1
            else:
                self._warn_of_skip(summed)
        progress.attempts += 1
        if summed.totals.count:
            progress.adjust_scale(overflowed=not isfinite(summed.norm))
        if isinstance(batch, Share):
            batch.mark_trained()
        skipped = not (is_finite and summed.totals.count)
        return StepResult(summed.loss, summed.totals.mean_metrics(), summed.norm, skipped)

    def gradients(self, batch: Any) -> dict[str, Tensor | None]:
        progress = self._engine.progress
        while True:
            with self._summed_gradients("gradients", batch, local=False) as summed:
                if isfinite(summed.norm) or (progress.loss_scale or 1) <= 1:
                    return self._whole_gradients(summed.scale)
            progress.adjust_scale(overflowed=True)

    @contextmanager
    def _summed_gradients(self, label: str, batch: Any, local: bool) -> Iterator[_Summed]:
        """Inside, this rank's parts of the weights have their gradients."""
        engine, steps = self._engine, self._engine.progress.steps
        try:
            portion, report = self._report(label, batch, local)
            engine.splitter.confirm(label, portion, report.balance)
            self._has_run = True
            _, _, normalization, expected_count, is_split = self._split(portion.rows_by_replica)
            totals = report.totals
            totals.check(normalization)
            _check_buffers(report.written_buffer, is_split)
            engine.reducer.hand_to_optimizer(report.used)
            count = 1.0 if normalization.by == "sum" else totals.count
            scale = expected_count / count / (engine.progress.loss_scale or 1) if count else 0.0
            norm = sqrt(report.squared_norm) * scale if count else nan
            yield _Summed(totals.mean_loss(normalization), totals, scale, norm)
        finally:
            engine.reducer.clear()
            # A forward may move weights, as cuDNN's do. An update puts them back.
            is_updated = engine.progress.steps > steps
            self._addresses = self._home_addresses if is_updated else engine.parameters.addresses()

    def _report(self, label: str, batch: Any, local: bool) -> tuple[LocalBatch, _Report]:
        """Of all ranks together."""
        engine, context, splitter = self._engine, self._engine.context, self._engine.splitter
        if context.layout.devices == 1 and not local:
            return splitter.take_and_run(
                label, batch, setting=self._checked_mode, work=self._run, combine=_Report.merged
            )
        # Ranks whose batches differ may take different paths, so the first batch is compared before it runs.
        portion = splitter.take(label, batch, local=local, setting=self._checked_mode, defer=self._has_run)
        with engine.in_collectives():
            return portion, context.world.all_reduce_object(label, self._run(portion), _Report.merged)

    def _work_out_split(self, rows_by_replica: tuple[int, ...]) -> _Split:
        engine, context = self._engine, self._engine.context
        sizes = {
            rows: engine.splitter.even_parts(rows, context.layout.microbatches)
            for rows in set(rows_by_replica)
        }
        turns = max(map(len, sizes.values()))
        is_split = turns > 1 or len(rows_by_replica) - rows_by_replica.count(0) > 1
        normalization = engine.analysis.normalization if is_split else LossNormalization("rows")
        expected = 1.0 if normalization.by == "sum" else normalization.items_per_row * sum(rows_by_replica)
        return _Split(sizes[rows_by_replica[context.replica]], turns, normalization, expected, is_split)

    def _task(self, portion: LocalBatch) -> Task:
        engine, progress = self._engine, self._engine.progress
        sizes, turns, normalization, expected_count, _ = self._split(portion.rows_by_replica)
        mine = [] if portion.batch is None else sizes
        # Empty turns come first, so that the last backward has work to hide the reduction behind.
        microbatches: list[Microbatch | None] = [None] * (turns - len(mine))
        for part in range(len(mine)):
            rows = rows_of_part(portion.batch, mine, part)
            count = count_before_forward(engine.workload, normalization, rows)
            rows = pinned(rows) if engine.context.device.type == "cuda" else rows
            microbatches.append(Microbatch(rows, count) if count else None)
        factor = (progress.loss_scale or 1) / expected_count
        return Task(microbatches, normalization, factor, mix_seed(progress.seed, progress.attempts))

    def _run(self, portion: LocalBatch) -> _Report:
        engine, context = self._engine, self._engine.context
        if context.is_idle:
            return _Report(LossTotals(), 0.0, 0, None, self._vote(portion, portion.device_checksum))
        self._warn_if_too_large(portion)
        task = self._task(portion)
        marks = engine.buffers.marks()
        with rng_state_kept(context.device), engine.ownership.inside():
            losses = engine.passes.run(task)
        engine.reducer.finish()
        engine.buffers.average_statistics(portion.rows_by_replica)
        scalars = engine.reducer.norm(), losses if context.coordinate.tp == 0 else [], portion.device_checksum
        # The step's one wait for the device.
        norm, losses, checksum, is_written = scalars_on_host(
            (*scalars, engine.parameters.written()), context.device
        )
        if is_written:
            engine.parameters.adopt_writes()
        return _Report(
            LossTotals.total(LossTotals.of(slice_loss, task.normalization) for slice_loss in losses),
            float(norm) * float(norm),
            engine.reducer.used(),
            engine.buffers.written_since(marks),
            self._vote(portion, checksum),
        )

    def _vote(self, portion: LocalBatch, checksum: Tensor | None) -> int:
        return 0 if checksum is None else self._engine.splitter.vote(portion.claim, int(checksum))

    def _whole_gradients(self, scale: float) -> dict[str, Tensor | None]:
        engine, context = self._engine, self._engine.context
        parts = ((shard, shard.tensor.grad) for shard in engine.optimizer.parts)
        shards = (replace(shard, tensor=grad.to_dense()) for shard, grad in parts if grad is not None)
        assembly = ShardedTensors("gradients", context, shards)
        wholes = ((name, assembly.whole(name, context.all_ranks)) for name in assembly.names)
        found = {name: whole.cpu() * scale for name, whole in wholes if whole is not None}
        return {name: found.get(name) for name in engine.parameters.by_name}

    def _checked_mode(self) -> bool:
        self._engine.optimizer.check_unchanged()
        self._engine.patches.check()
        for name in (name for name, parameter in self._frozen if parameter.requires_grad):
            raise InputError(
                f"{name} was unfrozen after the trainer was built, and the plan has no place for its "
                "gradient. Call trainer.close(), unfreeze it, and build another Trainer."
            )
        for name, address in self._engine.parameters.addresses().items():
            if address != self._addresses[name]:
                self._engine.is_broken = True
                raise InputError(
                    f"{name} was given other data between steps, which this layout cannot keep. "
                    "Change weights inside `with trainer.gathered() as model:`."
                )
        return self._engine.workload.model.training

    def _warn_if_too_large(self, portion: LocalBatch) -> None:
        context = self._engine.context
        if context.world.rank > 0 or (size := batch_bytes(portion.batch)) <= self._largest_bytes:
            return
        self._largest_bytes, ratio = size, size / max(self._planned_bytes, 1)
        for device in context.plan.memory:
            peak_bytes = device.peak_bytes + device.activation_bytes * (ratio - 1)
            if peak_bytes > device.limit_bytes:
                _warn(
                    f"This batch is {ratio:.1f} times the size of the example, and may not fit: it needs "
                    f"about {format_bytes(peak_bytes)} of {format_bytes(device.limit_bytes)}. Give the "
                    "Trainer an example of the largest shape."
                )
                return

    def _warn_of_skip(self, summed: _Summed) -> None:
        progress = self._engine.progress
        is_routine = isfinite(summed.loss) and (progress.loss_scale or 1) > 1
        if self._engine.context.world.rank == 0 and not is_routine:
            what = "a gradient" if isfinite(summed.loss) else "the loss"
            why = f"{what} is not finite" if summed.totals.count else "the batch holds nothing that counts"
            _warn(f"Batch {progress.attempts + 1} made no update, on any rank, because {why}.")


def _check_buffers(written: str | None, is_split: bool) -> None:
    if written and is_split:
        raise LayoutError(
            f"The forward changed the buffer {written}, which it did not do at set-up, and slices of a batch "
            "change it otherwise than the whole would. Call model.train() before you build the Trainer."
        )


def _warn(message: str) -> None:
    warnings.warn(message, ShardwiseWarning, stacklevel=5)
