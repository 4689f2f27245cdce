"""`evaluate` and `predict`.

Their functions may use the model in ways that the probe never saw, so a pipeline or a tensor split could not
follow them. Instead each working rank runs the plain model on rows of its own.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from shardwise._torch_compat import paused
from shardwise.analysis.loss_terms import Terms
from shardwise.data.batch import count_rows, to_device
from shardwise.data.rng_state import rng_state_kept
from shardwise.data.tree import children, map_tensors, rebuild, tensors_in
from shardwise.engine.batch_splitter import rows_of_part
from shardwise.engine.engine import Engine
from shardwise.engine.full_model import FullModel
from shardwise.engine.metrics import LossTotals
from shardwise.errors import InputError
from shardwise.model.intercept import UnitCall, intercepted
from shardwise.model.lending import lending
from shardwise.model.patching import modes_kept
from shardwise.model.rng import mix_seed, seed_everything
from shardwise.model.workload import scalars
from shardwise.parallel.context import ParallelContext
from shardwise.parallel.slice_loss import count_before_forward, run_counted

T = TypeVar("T")


def run_borrowing(label: str, whole: FullModel, context: ParallelContext, work: Callable[[], T]) -> T:
    """The ranks may run different code. They meet in rounds, in which each asks for one weight or none."""
    absent = whole.absent()

    def serve_round(wanted: str | None) -> dict[str, Tensor | None]:
        asked = dict.fromkeys(
            name for name in context.world.all_gather_object(label, wanted) if name is not None
        )
        served = ((name, whole.assembly.whole(name, context.all_ranks)) for name in asked)
        return {name: values if name == wanted else None for name, values in served}

    def fetch(parameter: Tensor) -> Tensor:
        values = serve_round(absent[parameter])[absent[parameter]]
        assert values is not None
        return values.to(parameter.dtype)

    try:
        with lending(absent, fetch):
            return work()
    finally:
        while serve_round(None):
            pass


def join_predictions(slices: Sequence[tuple[int, Any]]) -> Any:
    """`slices` gives each one's rows and result, in row order."""
    return _join([rows for rows, _ in slices], [result for _, result in slices], "result")


def _join(rows: list[int], parts: list[Any], name: str) -> Any:
    first = parts[0]
    if all(isinstance(part, Tensor | np.ndarray) for part in parts):
        _check_shapes(rows, parts, name)
        return torch.cat(parts) if isinstance(first, Tensor) else np.concatenate(parts)
    if _are_per_row(rows, parts):
        return [entry for part in parts for entry in part]
    members = [children(part) for part in parts]
    if members[0] is not None and all(
        each is not None and each.keys() == members[0].keys() for each in members
    ):
        columns = {key: [each[key] for each in members if each] for key in members[0]}
        return rebuild(first, {key: _join(rows, column, f"{name}/{key}") for key, column in columns.items()})
    if members[0] is None and (first is None or isinstance(first, str)) and parts.count(first) == len(parts):
        return first
    raise InputError(
        f"predict's function gave a {type(first).__name__} as {name}, which cannot be joined over the rows. "
        "Return tensors, arrays or lists with one entry a row. For means, use evaluate."
    )


def _are_per_row(rows: list[int], parts: list[Any]) -> bool:
    """A list whose tensors all have the slice's rows is a list of fields instead."""
    pairs = list(zip(rows, parts, strict=True))
    if not all(type(part) is list and len(part) == count for count, part in pairs):
        return False
    sizes = [(count, tensor.shape[:1]) for count, part in pairs for tensor in tensors_in(part)]
    return not sizes or len(set(rows)) > 1 or any(size != (count,) for count, size in sizes)


def _check_shapes(rows: list[int], parts: list[Any], name: str) -> None:
    for count, part in zip(rows, parts, strict=True):
        if part.shape[:1] != (count,):
            raise InputError(
                f"For {count} rows, predict's function gave {name} the shape {tuple(part.shape)}. Return "
                "only tensors with one entry a row, such as output.logits. For means, use evaluate."
            )
        if part.shape[1:] != parts[0].shape[1:]:
            raise InputError(
                f"An entry of {name} has the shape {tuple(parts[0].shape[1:])} for some rows of the "
                f"batch and {tuple(part.shape[1:])} for others. Pad to a fixed size, or use gathered()."
            )


OfBatch = Callable[[Any, Any], Any]
RunOnRows = Callable[[Any, Callable[[Any], Any]], list[Any]]

_END = object()


class Inference:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._draws = (0, 0)
        """The last step, and the batches run since."""

    def evaluate(self, batches: Iterable[Any], metrics: OfBatch | None) -> dict[str, float]:
        engine, normalization = self._engine, self._engine.analysis.normalization
        world, remaining, total = engine.context.world, iter(batches), LossTotals()
        with self._running("evaluate") as run:
            while True:
                batch = next(remaining, _END)
                if len(set(world.all_gather_object("evaluate", batch is _END))) > 1:
                    raise InputError(
                        "The ranks passed different numbers of batches to evaluate. Pass the same."
                    )
                if batch is _END:
                    break
                total = LossTotals.total([total, *run(batch, partial(self._tally, metrics))])
        total.check(normalization)
        if not total.count:
            raise InputError(
                "evaluate was given no rows that count. If the batches are a generator, is it spent?"
            )
        return {"loss": total.mean_loss(normalization)} | total.mean_metrics()

    def predict(self, batch: Any, fn: OfBatch) -> Any:
        workload = self._engine.workload

        def on_rows(rows: Any) -> tuple[int, Any]:
            with workload.autocast():
                return count_rows(rows), map_tensors(_for_sending, fn(workload.model, rows))

        with self._running("predict") as run:
            return join_predictions(run(batch, on_rows))

    def _tally(self, metrics: OfBatch | None, rows: Any) -> LossTotals:
        workload, normalization = self._engine.workload, self._engine.analysis.normalization
        if not (count := count_before_forward(workload, normalization, rows)):
            return LossTotals()
        slice_loss = run_counted(workload, normalization, rows, count, UnitCall.run)
        if metrics is not None:
            terms = Terms(())
            with workload.autocast(), intercepted(workload.units, partial(_unwatched, terms)), terms:
                found = scalars(metrics(workload.model, rows))
            counts = {**slice_loss.metric_counts, **terms.items_behind(found)}
            slice_loss = slice_loss._replace(metrics=slice_loss.metrics | found, metric_counts=counts)
        if "loss" in slice_loss.metrics:
            raise InputError('A metric is named "loss", which would hide the loss itself. Rename it.')
        return LossTotals.of(slice_loss, normalization)

    @contextmanager
    def _running(self, label: str) -> Iterator[RunOnRows]:
        """Yields a way to run a function on all the slices of a batch, and get the results in row order."""
        engine, context = self._engine, self._engine.context
        whole = FullModel(label, engine, rounded=True)
        fits = not whole.shortage_bytes(context.working_ranks, beside_activations=True)

        def run(batch: Any, on_rows: Callable[[Any], T]) -> list[T]:
            portion = engine.splitter.take(label, batch, local=False, setting=lambda: None)
            work = partial(self._run_slices, portion.batch, on_rows)
            work = work if fits else partial(run_borrowing, label, whole, context, work)
            by_rank = context.world.run_on_all(label, work)
            return [result for _, results in sorted(by_rank, key=lambda each: each[0]) for result in results]

        with whole.opened():
            if fits:
                whole.page_in(context.working_ranks)
            model = engine.workload.model
            with modes_kept(model):
                model.eval()
                with engine.workload.policy.casts([model]), engine.workload.policy.mixed_types_explained():
                    yield run

    def _run_slices(self, batch: Any, on_rows: Callable[[Any], T]) -> tuple[tuple[int, int], list[T]]:
        """The ranks of a replica divide its rows. Each result comes with its place in the batch."""
        engine, context, layout = self._engine, self._engine.context, self._engine.context.layout
        member, attempts = context.coordinate.pp * layout.tp + context.coordinate.tp, engine.progress.attempts
        self._draws = attempts, self._draws[1] + 1 if self._draws[0] == attempts else 1
        results: list[T] = []
        if batch is not None:
            members = 1 if "dp" in engine.analysis.refusals else layout.pp * layout.tp
            sizes = engine.splitter.even_parts(count_rows(batch), members * layout.microbatches)
            with rng_state_kept(context.device), engine.ownership.inside(), torch.no_grad():
                seed_everything(
                    context.device, mix_seed(engine.progress.seed, -1, *self._draws, context.world.rank)
                )
                parts = (part for part in range(len(sizes)) if part * members // len(sizes) == member)
                results = [on_rows(to_device(rows_of_part(batch, sizes, x), context.device)) for x in parts]
        return (context.replica, member), results


def _unwatched(terms: Terms, call: UnitCall) -> Any:
    with paused(terms):
        return call.run()


def _for_sending(tensor: Tensor) -> Tensor:
    """A view would be pickled with all of its base."""
    return tensor.to("cpu", copy=True)
