"""Taking this replica's rows of a batch, once the ranks have shown that they agree on it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from shardwise.data.batch import count_rows, device_fingerprint, fingerprint, slice_rows
from shardwise.data.loader import Loader, Share
from shardwise.distributed.errors import name_ranks
from shardwise.errors import InputError, RankError
from shardwise.parallel.context import ParallelContext
from shardwise.spec.rows import split_rows

T = TypeVar("T")


class _Claim(NamedTuple):
    """What one rank says of its batch."""

    kind: str
    setting: Hashable
    rows: int
    checksum: int


class LocalBatch(NamedTuple):
    batch: Any
    """This replica's rows. None if it has none."""
    rows_by_replica: tuple[int, ...]
    claim: _Claim
    device_checksum: Tensor | None
    """Of the values on the device, if the ranks have yet to compare them: see `BatchSplitter.confirm`."""


class _Ballot(NamedTuple):
    """The claims of any number of ranks, summed up. Only if they disagree is each one's looked at."""

    way: tuple[str, Hashable] | None
    """The kind and the setting. None if they differ."""
    balance: int
    """The sum of `BatchSplitter.vote`."""
    replicas_by_rows: dict[int, int]
    """Of local batches: a bit for each replica that has so many rows."""

    @property
    def is_agreed(self) -> bool:
        return self.way is not None and self.balance == 0

    def merged(self, other: "_Ballot") -> "_Ballot":
        replicas = dict(self.replicas_by_rows)
        for rows, bits in other.replicas_by_rows.items():
            replicas[rows] = replicas.get(rows, 0) | bits
        return _Ballot(self.way if self.way == other.way else None, self.balance + other.balance, replicas)


class BatchSplitter:
    def __init__(self, context: ParallelContext, min_rows: int) -> None:
        self._context = context
        self._min_rows = min_rows
        self._split = lru_cache(partial(_split, shares=context.plan.shares, min_rows=min_rows))

    def shares(self, loader: Loader) -> Iterator[Share]:
        replica = -1 if self._context.is_idle else self._context.replica
        return loader.shares(replica, lambda rows: list(self._split(rows)))

    def take(
        self, label: str, batch: Any, *, local: bool, setting: Callable[[], Hashable], defer: bool = False
    ) -> LocalBatch:
        """`setting` gives what else must be the same on all ranks. What it raises is raised on all.

        With `defer` it does not wait for the device, and the caller must `confirm` the portion.
        """
        return self._agree(label, batch, lambda: self._claim(batch, local, setting(), defer), None)[0]

    def take_and_run(
        self,
        label: str,
        batch: Any,
        *,
        setting: Callable[[], Hashable],
        work: Callable[[LocalBatch], T],
        combine: Callable[[T, T], T],
    ) -> tuple[LocalBatch, T]:
        """For work that waits for no other rank: one reduction carries the claims and the results. Defers."""
        return self._agree(label, batch, lambda: self._claim(batch, False, setting(), True), (work, combine))

    def vote(self, claim: _Claim, device_checksum: int = 0) -> int:
        """Over all ranks these add up to zero, if those that must pass the same batch do."""
        context, digest = self._context, hash((claim.rows, claim.checksum, device_checksum))
        if claim.kind != "local":
            return digest * (1 - context.world.size if context.world.rank == 0 else 1)
        if context.is_idle:
            return 0
        is_first = context.coordinate.pp == context.coordinate.tp == 0
        return hash((context.replica, digest)) * (
            1 - context.layout.pp * context.layout.tp if is_first else 1
        )

    def confirm(self, label: str, portion: LocalBatch, balance: int) -> None:
        """`balance` is the sum of the ranks' votes, with their device checksums."""
        if balance:
            on_device = 0 if portion.device_checksum is None else int(portion.device_checksum)
            self._compare(label, portion.claim._replace(checksum=portion.claim.checksum ^ on_device))

    def _agree(
        self,
        label: str,
        batch: Any,
        make_claim: Callable[[], tuple[_Claim, Tensor | None]],
        job: tuple[Callable[[LocalBatch], Any], Callable[[Any, Any], Any]] | None,
    ) -> tuple[LocalBatch, Any]:
        context, mine = self._context, []

        def cast() -> tuple[_Ballot, Any]:
            mine.append(make_claim())
            claim, on_device = mine[0]
            rows = {claim.rows: 1 << context.replica} if claim.kind == "local" and not context.is_idle else {}
            ballot = _Ballot(claim[:2], self.vote(claim), rows)
            return ballot, job and job[0](self._portion(label, batch, claim, on_device, ballot))

        def merge(low: tuple[_Ballot, Any], high: tuple[_Ballot, Any]) -> tuple[_Ballot, Any]:
            ballot = low[0].merged(high[0])
            return ballot, job[1](low[1], high[1]) if job and ballot.way else None

        ballot, result = context.world.run_and_reduce(label, cast, merge)
        claim, on_device = mine[0]
        if not ballot.is_agreed:  # They may only differ in which tensors are on the device.
            claim = claim if on_device is None else claim._replace(checksum=fingerprint(batch))
            self._compare(label, claim)
            on_device = None
        return self._portion(label, batch, claim, on_device, ballot), result

    def _compare(self, label: str, claim: _Claim) -> None:
        """Raises on all ranks if their claims differ, and says whose do."""
        claims = self._context.world.all_gather_object(label, claim)
        if len({each[:2] for each in claims}) > 1:
            raise RankError(
                f"The ranks call {label} in different ways: some are in eval mode, pass local=True or have "
                "run out of batches, and others not. Every rank must make the same calls."
            )
        if claim.kind == "local":
            self._compare_within_replicas(claims)
        elif others := [rank for rank, each in enumerate(claims) if each != claims[0]]:
            raise InputError(
                f"The batch that {name_ranks(others)} passed to {label} differs from rank 0's, so rows would "
                "be lost. Every rank passes the same global batch: read it with shardwise.Loader, or seed "
                "your shuffling and augmentation. If each replica reads its own share, pass local=True."
            )

    def _portion(
        self, label: str, batch: Any, claim: _Claim, on_device: Tensor | None, ballot: _Ballot
    ) -> LocalBatch:
        context = self._context
        if claim.kind == "local":
            rows = _rows_by_replica(frozenset(ballot.replicas_by_rows.items()), context.layout.replicas)
        elif isinstance(batch, Share):
            batch, rows = batch.batch, batch.rows_by_replica
        else:
            rows = self._split(claim.rows)
            batch = rows_of_part(batch, rows, context.replica)
        if not any(rows):
            raise InputError(f"The batch given to {label} has no rows. Leave empty batches out.")
        return LocalBatch(
            batch if not context.is_idle and rows[context.replica] else None, rows, claim, on_device
        )

    def even_parts(self, rows: int, parts: int) -> list[int]:
        """The rows of each part that gets any."""
        if parts == 1:
            return [rows] if rows else []
        return [count for count in split_rows(rows, [1.0] * parts, self._min_rows) if count]

    def _claim(self, batch: Any, local: bool, setting: Hashable, defer: bool) -> tuple[_Claim, Tensor | None]:
        context = self._context
        if isinstance(batch, Share):
            if len(batch.rows_by_replica) != context.layout.replicas:
                raise InputError("This batch comes from another trainer's batches(). Use this trainer's own.")
            return _Claim("share", setting, sum(batch.rows_by_replica), batch.token), None
        rows = 0 if local and batch is None else count_rows(batch)
        has_peers = (context.layout.pp * context.layout.tp if local else context.world.size) > 1
        checksum = fingerprint(batch, host_only=defer) if has_peers else 0
        on_device = device_fingerprint(batch, context.device) if has_peers and defer else None
        return _Claim("local" if local else "global", setting, rows, checksum), on_device

    def _compare_within_replicas(self, claims: Sequence[_Claim]) -> None:
        mesh, firsts = self._context.mesh, dict[int, int]()
        for rank in self._context.working_ranks:
            place = mesh.coordinate(rank)
            assert place is not None
            first = firsts.setdefault(self._context.replica_at(place), rank)
            if claims[rank] != claims[first]:
                raise InputError(
                    f"Ranks {first} and {rank} work on one replica under {mesh.layout}, but passed different "
                    "batches with local=True. Choose the share, and seed its augmentation, by "
                    "trainer.replica and trainer.replicas, not by rank. Or use shardwise.Loader."
                )


def rows_of_part(batch: Any, rows: Sequence[int], part: int) -> Any:
    """None for a part without rows."""
    if not rows[part] or rows[part] == sum(rows):
        return batch if rows[part] else None
    start = sum(rows[:part])
    return slice_rows(batch, start, start + rows[part])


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
