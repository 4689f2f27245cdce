"""`evaluate` and `predict`.

Their functions may use the model in ways that the probe never saw, so a pipeline or a tensor split could not
follow them. Instead each working rank runs the plain model on rows of its own.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwise.data.batch import count_rows, to_device
from shardwise.data.random_state import random_state_kept
from shardwise.data.tree import map_tensors
from shardwise.errors import InputError
from shardwise.model.intercept import UnitCall, intercepted
from shardwise.model.modes import modes_kept
from shardwise.model.randomness import mix, seed_everything
from shardwise.model.terms import Terms
from shardwise.model.workload import scalars
from shardwise.runtime.borrowing import run_borrowing
from shardwise.runtime.engine import Engine
from shardwise.runtime.feed import rows_of_part
from shardwise.runtime.predictions import joined
from shardwise.runtime.tally import Tally
from shardwise.runtime.whole import WholeModel
from shardwise.torch_private import paused
from shardwise.transforms.counting import count_before_forward, run_counted

T = TypeVar("T")
OfBatch = Callable[[Any, Any], Any]
RunOnRows = Callable[[Any, Callable[[Any], Any]], list[Any]]

_END = object()


class Inference:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._draws = (0, 0)
        """The last step, and the batches run since."""

    def evaluate(self, batches: Iterable[Any], metrics: OfBatch | None) -> dict[str, float]:
        engine, weighting = self._engine, self._engine.survey.weighting
        world, remaining, total = engine.team.world, iter(batches), Tally()
        with self._running("evaluate") as run:
            while True:
                batch = next(remaining, _END)
                if len(set(world.exchange("evaluate", batch is _END))) > 1:
                    raise InputError(
                        "The ranks passed different numbers of batches to evaluate. Pass the same."
                    )
                if batch is _END:
                    break
                total = Tally.total([total, *run(batch, partial(self._tally, metrics))])
        total.check(weighting)
        if not total.count:
            raise InputError(
                "evaluate was given no rows that count. If the batches are a generator, is it spent?"
            )
        return {"loss": total.mean_loss(weighting)} | total.mean_metrics()

    def predict(self, batch: Any, fn: OfBatch) -> Any:
        workload = self._engine.workload

        def on_rows(rows: Any) -> tuple[int, Any]:
            with workload.autocast():
                return count_rows(rows), map_tensors(_for_sending, fn(workload.model, rows))

        with self._running("predict") as run:
            return joined(run(batch, on_rows))

    def _tally(self, metrics: OfBatch | None, rows: Any) -> Tally:
        workload, weighting = self._engine.workload, self._engine.survey.weighting
        if not (count := count_before_forward(workload, weighting, rows)):
            return Tally()
        piece = run_counted(workload, weighting, rows, count, UnitCall.run)
        if metrics is not None:
            terms = Terms(())
            with workload.autocast(), intercepted(workload.units, partial(_unwatched, terms)), terms:
                found = scalars(metrics(workload.model, rows))
            counts = {**piece.metric_counts, **terms.items_behind(found)}
            piece = piece._replace(metrics=piece.metrics | found, metric_counts=counts)
        if "loss" in piece.metrics:
            raise InputError('A metric is named "loss", which would hide the loss itself. Rename it.')
        return Tally.of(piece, weighting)

    @contextmanager
    def _running(self, label: str) -> Iterator[RunOnRows]:
        """Yields a way to run a function on all the slices of a batch, and get the results in row order."""
        engine, team = self._engine, self._engine.team
        whole = WholeModel(label, engine, rounded=True)
        fits = not whole.shortage_bytes(team.working_ranks, beside_activations=True)

        def run(batch: Any, on_rows: Callable[[Any], T]) -> list[T]:
            portion = engine.feed.take(label, batch, local=False, setting=lambda: None)
            work = partial(self._run_slices, portion.batch, on_rows)
            work = work if fits else partial(run_borrowing, label, whole, team, work)
            by_rank = team.world.together(label, work)
            return [result for _, results in sorted(by_rank, key=lambda each: each[0]) for result in results]

        with whole.opened():
            if fits:
                whole.page_in(team.working_ranks)
            model = engine.workload.model
            with modes_kept(model):
                model.eval()
                with engine.workload.policy.casts([model]), engine.workload.policy.mixed_types_explained():
                    yield run

    def _run_slices(self, batch: Any, on_rows: Callable[[Any], T]) -> tuple[tuple[int, int], list[T]]:
        """The ranks of a replica divide its rows. Each result comes with its place in the batch."""
        engine, team, layout = self._engine, self._engine.team, self._engine.team.layout
        member, attempts = team.place.pp * layout.tp + team.place.tp, engine.progress.attempts
        self._draws = attempts, self._draws[1] + 1 if self._draws[0] == attempts else 1
        results: list[T] = []
        if batch is not None:
            members = 1 if "dp" in engine.survey.refusals else layout.pp * layout.tp
            sizes = engine.feed.even_parts(count_rows(batch), members * layout.microbatches)
            with random_state_kept(team.device), engine.ownership.inside(), torch.no_grad():
                seed_everything(team.device, mix(engine.progress.seed, -1, *self._draws, team.world.rank))
                parts = (part for part in range(len(sizes)) if part * members // len(sizes) == member)
                results = [on_rows(to_device(rows_of_part(batch, sizes, x), team.device)) for x in parts]
        return (team.replica, member), results


def _unwatched(terms: Terms, call: UnitCall) -> Any:
    with paused(terms):
        return call.run()


def _for_sending(tensor: Tensor) -> Tensor:
    """A view would be pickled with all of its base."""
    return tensor.to("cpu", copy=True)
