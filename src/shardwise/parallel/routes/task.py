"""What every route is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.analysis.loss_terms import Count, LossNormalization
from shardwise.analysis.rows.verdict import RowAnalysis
from shardwise.data.batch import pinned, to_device
from shardwise.data.tree import map_tensors, rebuilt
from shardwise.data.uncollated import collated
from shardwise.model.watch import Site, Watch
from shardwise.parallel.apply import ParallelModel


@dataclass(frozen=True)
class Task:
    """One replica's work on a batch."""

    model: ParallelModel
    rows: RowAnalysis
    normalization: LossNormalization
    slices: list[Any]
    """Its microbatches. None where this replica has no rows, but another has."""
    own: Any
    """All of them together."""
    whole: Any
    """The global batch. None if each replica has only its own rows."""
    rows_by_replica: tuple[int, ...]
    factor: float
    """Backward runs on a slice's loss times its count times this. A summed loss takes no count."""
    seed: int
    reduce: bool
    """The sum over `dp` may start during backward."""

    def on_device(self, batch: Any, *, is_shared: bool) -> Any:
        """For the user's code, which may write to it. That must not reach other forwards on the same rows."""
        device, batch = self.model.context.device, collated(batch)
        batch = to_device(pinned(batch) if device.type == "cuda" else batch, device)
        return rebuilt(map_tensors(Tensor.clone, batch) if is_shared or self.rows.writes_batch else batch)


class SliceLoss(NamedTuple):
    """The loss of a slice, which is one replica's microbatch."""

    loss: Tensor
    metrics: dict[str, Tensor]
    count: Count  # type: ignore[assignment]
    term_counts: Mapping[Site, Count] = {}
    """They must all go with `count`."""
    metric_counts: Mapping[str, Count] = {}
    """For the metrics that are seen to be means. The others count as the loss does."""
    floored: tuple[Tensor, ...] = ()


class Taken(NamedTuple):
    """A forward, with what it takes to run it again."""

    batches: list[Any]
    """Each may take the same path, the likeliest first."""
    seed: int
    watch: Watch


@dataclass
class Outcome:
    losses: list[SliceLoss] = field(default_factory=list)
    """Only the last stage has any."""
    taken: list[Taken] = field(default_factory=list)
    refusal: str | None = None
    """Why the batch must make no update."""
    kept: dict[int, Any] = field(default_factory=dict)
    """The `Rows` that outlive the batch, by a number that is the same on all replicas."""
