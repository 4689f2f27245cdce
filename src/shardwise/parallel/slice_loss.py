"""Running the loss on a slice of a batch, and learning how much that slice counts for."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from shardwise._torch_compat import paused
from shardwise.analysis.loss_normalization import LossNormalization, given_count
from shardwise.analysis.loss_tail import graph_below
from shardwise.analysis.loss_terms import Mean, Terms
from shardwise.data.batch import count_rows
from shardwise.model.intercept import UnitCall, intercepted
from shardwise.model.workload import Workload


class SliceLoss(NamedTuple):
    """The loss of a slice, which is one replica's microbatch."""

    loss: Tensor
    metrics: dict[str, Tensor]
    count: Tensor | float | None  # type: ignore[assignment]
    """None if the loss did not reach the mean that gives its count."""
    term_counts: tuple[Tensor | float, ...] = ()
    metric_counts: Mapping[str, Tensor | float] = {}
    """For the metrics that are seen to be means. The others count as the loss does."""
    new_terms: tuple[Mean, ...] = ()
    """Means in the loss that the example did not reach."""


def count_before_forward(workload: Workload, normalization: LossNormalization, batch: Any) -> float:
    """The user's count where there is one, else the rows."""
    if normalization.by == "count" and callable(workload.count):
        return given_count(workload.count, batch)
    return count_rows(batch, workload.batch_format)


def run_counted(
    workload: Workload,
    normalization: LossNormalization,
    batch: Any,
    count: float,
    around: Callable[[UnitCall], Any],
) -> SliceLoss:
    """Runs the loss. `count` stands unless the loss's own terms give one. `around` gets each unit call."""
    is_watched = normalization.by == "terms" or normalization.known is not None
    terms = Terms(frozenset(normalization.sites)) if is_watched else None
    counting_units = {site.unit for site in normalization.sites}

    def watch(call: UnitCall) -> Any:
        if terms is None:
            return around(call)
        if call.name not in counting_units:
            with paused(terms):  # Watching costs time at every operator.
                return around(call)
        terms.unit = call.name
        try:
            return around(call)
        finally:
            terms.unit = None

    with workload.caches_off(), intercepted(workload.units, watch), terms or nullcontext():
        loss, metrics = workload.run(batch)
    if terms is None:
        return SliceLoss(loss, metrics, count)
    counts = tuple(terms.counts.get(site, 0.0) for site in normalization.sites)
    found = terms.counts.get(normalization.sites[0]) if normalization.by == "terms" else count
    return SliceLoss(
        loss, metrics, found, counts, terms.items_behind(metrics), _new(terms, normalization, loss)
    )


def _new(terms: Terms, normalization: LossNormalization, loss: Tensor) -> tuple[Mean, ...]:
    if normalization.known is None:
        return ()
    lines = {site[:-1] for site in normalization.known}
    new = [mean for mean in terms.means if mean.value.requires_grad and mean.site[:-1] not in lines]
    graph = graph_below([loss.grad_fn]) if new else set()
    return tuple(mean._replace(value=mean.value.detach()) for mean in new if mean.value.grad_fn in graph)
