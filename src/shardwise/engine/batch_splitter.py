"""Taking this replica's rows of a batch, once the ranks have shown that they agree on it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from shardwise.data.batch import count_rows, device_fingerprint, fingerprint, slice_rows, why_unsplittable
from shardwise.data.batch_format import BatchFormat
from shardwise.data.loader import Loader, Share
from shardwise.distributed.errors import name_ranks
from shardwise.errors import InputError, RankError
from shardwise.parallel.context import ParallelContext
from shardwise.parallel.routes.shares import outline
from shardwise.spec.rows import split_rows

T = TypeVar("T")


class _BatchSummary(NamedTuple):
    """What one rank says of its batch."""

    kind: str
    """One of "global", "local", or "share" for a batch from a `Loader`."""
    setting: Hashable
    rows: int
    checksum: int


class LocalBatch(NamedTuple):
    """One replica's part of a global batch."""

    batch: Any
    """This replica's rows. None if it has none."""
    rows_by_replica: tuple[int, ...]
    summary: _BatchSummary
    device_checksum: Tensor | None
    """Of the values on the device, if the ranks have yet to compare them: see `BatchSplitter.confirm`."""
    whole: Any
    """The global batch. None if each replica has only its own rows."""


class _Agreement(NamedTuple):
    """The summaries of any number of ranks, summed up. Only if they disagree is each one's looked at."""

    call: tuple[str, Hashable] | None
    """The kind and the setting. None if they differ."""
    checksum_sum: int
    """The sum of `BatchSplitter.weighted_checksum`."""
    replicas_by_rows: dict[int, int]
    """Unless the batch is global: a bit for each replica that has so many rows."""

    @property
    def is_agreed(self) -> bool:
        return self.call is not None and self.checksum_sum == 0

    def merged(self, other: "_Agreement") -> "_Agreement":
        replicas = dict(self.replicas_by_rows)
        for rows, bits in other.replicas_by_rows.items():
            replicas[rows] = replicas.get(rows, 0) | bits
        return _Agreement(
            self.call if self.call == other.call else None, self.checksum_sum + other.checksum_sum, replicas
        )


class BatchSplitter:
    """Splits batches among the replicas, and checks that the ranks passed the same one."""

    def __init__(self, context: ParallelContext, batch_format: BatchFormat, min_rows: int) -> None:
        self._context = context
        self._format = batch_format
        self._min_rows = min_rows
        self._split = lru_cache(partial(_split, shares=context.plan.shares, min_rows=min_rows))

    def shares(self, loader: Loader, *, will_be_joined: bool) -> Iterator[Share]:
        replica = -1 if self._context.is_idle else self._context.replica
        is_joinable = loader.has_joinable_shares and not self._format.needs_whole
        is_whole = will_be_joined and not is_joinable and self._context.layout.replicas > 1
        return loader.shares(replica, lambda rows: list(self._split(rows)), is_whole=is_whole)

    def take(
        self, label: str, batch: Any, *, local: bool, setting: Callable[[], Hashable], defer: bool = False
    ) -> LocalBatch:
        """This replica's rows of `batch`.

        `setting` gives what else must be the same on all ranks. What it raises is raised on all.
        With `defer` it does not wait for the device, and the caller must `confirm` the result.
        """
        if isinstance(batch, Share) and batch.is_whole:
            batch, local = batch.batch, False
        return self._agree(label, batch, lambda: self._summarise(batch, local, setting(), defer), None)[0]

    def take_and_run(
        self,
        label: str,
        batch: Any,
        *,
        setting: Callable[[], Hashable],
        work: Callable[[LocalBatch], T],
        combine: Callable[[T, T], T],
    ) -> tuple[LocalBatch, T]:
        """As `take` with `defer`, for `work` that needs no other rank: one reduction then serves both."""
        return self._agree(
            label, batch, lambda: self._summarise(batch, False, setting(), True), (work, combine)
        )

    def weighted_checksum(self, summary: _BatchSummary, device_checksum: int = 0) -> int:
        """A checksum whose sum over the ranks is zero, if those that must pass the same batch do.

        One of n such ranks gives its checksum times (1 - n), so that a sum can stand in for an all-gather.
        """
        context, digest = self._context, hash((summary.rows, summary.checksum, device_checksum))
        if summary.kind != "local":
            return digest * (1 - context.world.size if context.world.rank == 0 else 1)
        if context.is_idle:
            return 0
        weight = 1 - context.ranks_per_replica if context.rank_in_replica == 0 else 1
        return hash((context.replica, digest)) * weight

    def confirm(self, label: str, mine: LocalBatch, checksum_sum: int) -> None:
        """`checksum_sum` is the sum of the ranks' weighted checksums, with the device's part."""
        if checksum_sum:
            on_device = 0 if mine.device_checksum is None else int(mine.device_checksum)
            self._compare(label, mine.summary._replace(checksum=mine.summary.checksum ^ on_device))

    def _agree(
        self,
        label: str,
        batch: Any,
        summarise: Callable[[], tuple[_BatchSummary, Tensor | None]],
        job: tuple[Callable[[LocalBatch], Any], Callable[[Any, Any], Any]] | None,
    ) -> tuple[LocalBatch, Any]:
        context, mine = self._context, []

        def contribute() -> tuple[_Agreement, Any]:
            mine.append(summarise())
            summary, on_device = mine[0]
            own_rows = self._own_rows(batch, summary)
            rows = {} if own_rows is None or context.is_idle else {own_rows: 1 << context.replica}
            agreement = _Agreement(summary[:2], self.weighted_checksum(summary), rows)
            return agreement, job and job[0](self._local_batch(label, batch, summary, on_device, agreement))

        def merge(low: tuple[_Agreement, Any], high: tuple[_Agreement, Any]) -> tuple[_Agreement, Any]:
            agreement = low[0].merged(high[0])
            return agreement, job[1](low[1], high[1]) if job and agreement.call else None

        agreement, result = context.world.run_and_reduce(label, contribute, merge)
        summary, on_device = mine[0]
        if not agreement.is_agreed:  # They may only differ in which tensors are on the device.
            summary = summary if on_device is None else summary._replace(checksum=fingerprint(batch))
            self._compare(label, summary)
            on_device = None
        return self._local_batch(label, batch, summary, on_device, agreement), result

    def _compare(self, label: str, summary: _BatchSummary) -> None:
        """Raises on all ranks if their summaries differ, and says whose do."""
        summaries = self._context.world.all_gather_object(label, summary)
        if len({each[:2] for each in summaries}) > 1:
            raise RankError(
                f"The ranks call {label} in different ways: some are in eval mode, pass local=True or have "
                "run out of batches, and others not. Every rank must make the same calls."
            )
        if summary.kind == "local":
            self._compare_within_replicas(summaries)
        elif others := [rank for rank, each in enumerate(summaries) if each != summaries[0]]:
            raise InputError(
                f"The batch that {name_ranks(others)} passed to {label} differs from rank 0's, so rows would "
                "be lost. Every rank passes the same global batch: read it with shardwise.Loader, or seed "
                "your shuffling and augmentation. If each replica reads its own share, pass local=True."
            )

    def _local_batch(
        self, label: str, batch: Any, summary: _BatchSummary, on_device: Tensor | None, agreement: _Agreement
    ) -> LocalBatch:
        context, whole = self._context, batch if summary.kind == "global" else None
        if agreement.replicas_by_rows:
            rows = _rows_by_replica(frozenset(agreement.replicas_by_rows.items()), context.layout.replicas)
            batch = batch.batch if isinstance(batch, Share) else batch
        elif isinstance(batch, Share):  # An idle rank, which has not yet heard from the others.
            rows = batch.rows_by_replica
        else:
            rows = self._split(summary.rows)
            batch = self.rows_of_part(batch, rows, context.replica)
        if not any(rows):
            raise InputError(f"The batch given to {label} has no rows. Leave empty batches out.")
        own = batch if not context.is_idle and rows[context.replica] else None
        return LocalBatch(own, rows, summary, on_device, own if len(rows) == 1 else whole)

    def shares_of(self, label: str, mine: LocalBatch, *, with_rows: bool) -> list[Any] | None:
        """All ranks call it. The `outline` of each replica's share, or None if all have the global batch."""
        context = self._context
        if mine.summary.kind == "global" or context.layout.replicas == 1:
            return None
        if mine.summary.kind == "share" and mine.summary.rows != sum(mine.rows_by_replica):
            raise InputError(
                "The loss has begun to need the whole batch, and the replicas' shares do not join into it: "
                f"collate_fn made {sum(mine.rows_by_replica)} rows of {mine.summary.rows}. Iterate the "
                "loader itself, in place of trainer.batches(loader)."
            )
        rows, is_first = (
            mine.rows_by_replica[context.replica],
            not context.is_idle and not context.rank_in_replica,
        )
        own = (
            (context.replica, outline(mine.batch, rows, self._format, keeps_rows=with_rows))
            if is_first
            else None
        )
        shares = dict(filter(None, context.world.all_gather_object(label, own)))
        return [shares[replica] for replica in range(len(shares))]

    def even_parts(self, rows: int, parts: int) -> list[int]:
        """The rows of each part that gets any."""
        if parts == 1:
            return [rows] if rows else []
        return [count for count in split_rows(rows, [1.0] * parts, self._min_rows) if count]

    def parts_of(self, batch: Any, parts: int) -> list[int]:
        """As `even_parts`, with a single part for a batch that cannot be split."""
        if self._format.packed or self._format.time_first:  # Results in such a form could not be joined.
            parts = min(parts, self._context.layout.microbatches)
        can_split = parts > 1 and not why_unsplittable(batch, self._format)
        return self.even_parts(count_rows(batch, self._format), parts if can_split else 1)

    def rows_of_part(self, batch: Any, rows: Sequence[int], part: int) -> Any:
        """One part of a batch that is cut into parts of these sizes. None if it has no rows."""
        if not rows[part] or rows[part] == sum(rows):
            return batch if rows[part] else None
        start = sum(rows[:part])
        return slice_rows(batch, start, start + rows[part], self._format)

    def _own_rows(self, batch: Any, summary: _BatchSummary) -> int | None:
        """The rows of a batch that only this replica has. A `collate_fn` may change their number."""
        if isinstance(batch, Share):
            return self._checked_rows(batch.batch)
        return summary.rows if summary.kind == "local" else None

    def _checked_rows(self, batch: Any) -> int:
        """A batch's rows. Any batch will do for a layout that does not split it."""
        if batch is None:
            return 0
        layout = self._context.layout
        if self._format.needs_whole:  # It is never sliced for the loss, so any form will do.
            return 1 if why_unsplittable(batch, self._format) else count_rows(batch, self._format)
        if layout.replicas * layout.microbatches > 1 and (why := why_unsplittable(batch, self._format)):
            raise InputError(
                f"{layout} cannot split this batch as it does the example: {why}. If the batch is meant to "
                "be so, pass it as the example, or use a layout that keeps batches whole, such as "
                "'single,microbatches=1'."
            )
        return count_rows(batch, self._format)

    def _summarise(
        self, batch: Any, local: bool, setting: Hashable, defer: bool
    ) -> tuple[_BatchSummary, Tensor | None]:
        context = self._context
        if isinstance(batch, Share):
            if len(batch.rows_by_replica) != context.layout.replicas:
                raise InputError("This batch comes from another trainer's batches(). Use this trainer's own.")
            return _BatchSummary("share", setting, sum(batch.rows_by_replica), batch.token), None
        if local and self._format.needs_whole and context.layout.replicas > 1:
            raise InputError(
                "The loss runs only on whole batches, and shares passed with local=True cannot be joined "
                "into one: their groups or indices would no longer match. Pass the same global batch on "
                "every rank, or use shardwise.Loader."
            )
        rows = self._checked_rows(batch)
        has_peers = (context.ranks_per_replica if local else context.world.size) > 1
        checksum = fingerprint(batch, host_only=defer) if has_peers else 0
        on_device = device_fingerprint(batch, context.device) if has_peers and defer else None
        return _BatchSummary("local" if local else "global", setting, rows, checksum), on_device

    def _compare_within_replicas(self, summaries: Sequence[_BatchSummary]) -> None:
        mesh, firsts = self._context.mesh, dict[int, int]()
        for rank in self._context.working_ranks:
            coordinate = mesh.coordinate(rank)
            assert coordinate is not None
            first = firsts.setdefault(mesh.replica(coordinate), rank)
            if summaries[rank] != summaries[first]:
                raise InputError(
                    f"Ranks {first} and {rank} work on one replica under {mesh.layout}, but passed different "
                    "batches with local=True. Choose the share, and seed its augmentation, by "
                    "trainer.replica and trainer.replicas, not by rank. Or use shardwise.Loader."
                )


def _split(rows: int, shares: Sequence[float], min_rows: int) -> tuple[int, ...]:
    return (rows,) if len(shares) == 1 else tuple(split_rows(rows, shares, min_rows))


@lru_cache
def _rows_by_replica(replicas_by_rows: frozenset[tuple[int, int]], replicas: int) -> tuple[int, ...]:
    by_replica = [0] * replicas
    for rows, bits in replicas_by_rows:
        while bits:
            replica = bits.bit_length() - 1
            by_replica[replica], bits = rows, bits ^ 1 << replica
    return tuple(by_replica)
