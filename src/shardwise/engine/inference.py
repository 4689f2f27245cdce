"""`evaluate` and `predict`.

Their functions may use the model in ways that set-up never traced, so a pipeline or a tensor split could not
follow them. Instead each working rank runs the plain model on rows of its own.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwise._torch_compat import paused
from shardwise.analysis.analyse import ModelAnalysis
from shardwise.analysis.loss_terms import Terms
from shardwise.data.batch import count_rows, to_device
from shardwise.data.rng_state import rng_state_kept
from shardwise.data.tree import map_tensors
from shardwise.engine.batch_splitter import BatchSplitter
from shardwise.engine.full_model import FullModel
from shardwise.engine.metrics import LossTotals
from shardwise.engine.ownership import Ownership
from shardwise.engine.predictions import join_predictions
from shardwise.engine.progress import Progress
from shardwise.engine.state_keeper import StateKeeper
from shardwise.errors import InputError
from shardwise.model.intercept import UnitCall, intercepted
from shardwise.model.on_demand import fetched_on_demand
from shardwise.model.patching import modes_kept
from shardwise.model.rng import mix_seed, seed_everything
from shardwise.model.workload import scalars
from shardwise.parallel.apply import ParallelModel
from shardwise.parallel.context import ParallelContext
from shardwise.parallel.slice_loss import count_before_forward, run_counted

T = TypeVar("T")
OfBatch = Callable[[Any, Any], Any]
_RunOnRows = Callable[[Any, Callable[[Any], Any]], list[Any]]

_END = object()


class Inference:
    """Runs functions of the plain model over batches, in eval mode and without gradients."""

    def __init__(
        self,
        model: ParallelModel,
        splitter: BatchSplitter,
        analysis: ModelAnalysis,
        progress: Progress,
        ownership: Ownership,
        keeper: StateKeeper,
    ) -> None:
        self._model, self._workload, self._context = model, model.workload, model.context
        self._splitter, self._progress, self._ownership = splitter, progress, ownership
        self._keeper = keeper
        self._normalization = analysis.normalization
        self._splits_rows = "dp" not in analysis.refusals
        self._rng_key = (0, 0)
        """The batches trained on, and those run here since the last of them."""

    def evaluate(self, batches: Iterable[Any], metrics: OfBatch | None) -> dict[str, float]:
        world, remaining, total = self._context.world, iter(batches), LossTotals()
        with self._running("evaluate") as run:
            while True:
                batch = next(remaining, _END)
                if len(set(world.all_gather_object("evaluate", batch is _END))) > 1:
                    raise InputError(
                        "The ranks passed different numbers of batches to evaluate. Pass the same."
                    )
                if batch is _END:
                    break
                total = LossTotals.total([total, *run(batch, partial(self._totals, metrics))])
        total.check(self._normalization)
        if not total.count:
            raise InputError(
                "evaluate was given no rows that count. If the batches are a generator, is it spent?"
            )
        return {"loss": total.mean_loss(self._normalization)} | total.mean_metrics()

    def predict(self, batch: Any, fn: OfBatch) -> Any:
        workload = self._workload

        def on_rows(rows: Any) -> tuple[int, Any]:
            with workload.autocast():
                return count_rows(rows, workload.batch_format), map_tensors(
                    _for_sending, fn(workload.model, rows)
                )

        with self._running("predict") as run:
            return join_predictions(run(batch, on_rows))

    def _totals(self, metrics: OfBatch | None, rows: Any) -> LossTotals:
        workload, normalization = self._workload, self._normalization
        if not (count := count_before_forward(workload, normalization, rows)):
            return LossTotals()
        loss = run_counted(workload, normalization, rows, count, UnitCall.run)
        if metrics is not None:
            terms = Terms(())
            with workload.autocast(), intercepted(workload.units, partial(_unwatched, terms)), terms:
                found = scalars(metrics(workload.model, rows))
            counts = {**loss.metric_counts, **terms.items_behind(found)}
            loss = loss._replace(metrics=loss.metrics | found, metric_counts=counts)
        if "loss" in loss.metrics:
            raise InputError('A metric is named "loss", which would hide the loss itself. Rename it.')
        return LossTotals.of(loss, normalization)

    @contextmanager
    def _running(self, label: str) -> Iterator[_RunOnRows]:
        """Yields a way to run a function on all the slices of a batch, and get the results in row order."""
        context, model, policy = self._context, self._workload.model, self._workload.policy
        full_model = FullModel(label, self._model, compute_dtypes=True)
        self._model.parameters.sync()
        fits = not full_model.shortage_bytes(context.working_ranks, beside_activations=True)

        def run(batch: Any, on_rows: Callable[[Any], T]) -> list[T]:
            mine = self._splitter.take(label, batch, local=False, setting=lambda: None)
            work = partial(self._run_slices, mine.batch, on_rows)
            work = work if fits else partial(_run_fetching, label, full_model, context, work)
            by_rank = context.world.run_on_all(label, work)
            return [result for _, results in sorted(by_rank, key=lambda each: each[0]) for result in results]

        with self._ownership.inside(), full_model.unsplit():
            if fits:
                full_model.gather(context.working_ranks)
            with self._keeper.inference(label, full_model, is_gathered=fits), modes_kept(model):
                model.eval()
                with policy.casts([model]), policy.mixed_types_explained():
                    yield run

    def _run_slices(self, batch: Any, on_rows: Callable[[Any], T]) -> tuple[tuple[int, int], list[T]]:
        """The ranks of a replica divide its rows. The results come with a key that sorts them by row."""
        context, layout, attempts = self._context, self._context.layout, self._progress.attempts
        member = context.rank_in_replica
        self._rng_key = attempts, self._rng_key[1] + 1 if self._rng_key[0] == attempts else 1
        results: list[T] = []
        if batch is not None:
            members = context.ranks_per_replica if self._splits_rows else 1
            sizes = self._splitter.parts_of(batch, members * layout.microbatches)
            seed = mix_seed(self._progress.seed, -1, *self._rng_key, context.world.rank)
            with rng_state_kept(context.device), torch.no_grad():
                seed_everything(context.device, seed)
                parts = (part for part in range(len(sizes)) if part * members // len(sizes) == member)
                slices = (self._splitter.rows_of_part(batch, sizes, part) for part in parts)
                results = [on_rows(to_device(each, context.device)) for each in slices]
        return (context.replica, member), results


def _run_fetching(label: str, full_model: FullModel, context: ParallelContext, work: Callable[[], T]) -> T:
    """Runs a model that does not fit, by fetching each parameter for the one call that needs it.

    The ranks may run different code. They meet in rounds, in which each asks for one parameter or none.
    """
    absent = full_model.absent()

    def serve_round(wanted: str | None) -> dict[str, Tensor | None]:
        asked = dict.fromkeys(x for x in context.world.all_gather_object(label, wanted) if x is not None)
        served = ((name, full_model.on_all_ranks(name)) for name in asked)
        return {name: values if name == wanted else None for name, values in served}

    def fetch(parameter: Tensor) -> Tensor:
        values = serve_round(absent[parameter])[absent[parameter]]
        assert values is not None
        return values.to(parameter.dtype)

    try:
        with fetched_on_demand(absent, fetch):
            return work()
    finally:
        while serve_round(None):
            pass


def _unwatched(terms: Terms, call: UnitCall) -> Any:
    with paused(terms):
        return call.run()


def _for_sending(tensor: Tensor) -> Tensor:
    """A view would be pickled with all of its base."""
    return tensor.to("cpu", copy=True)
