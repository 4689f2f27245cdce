"""Reading one replica's rows of each global batch, on torch's `DataLoader`."""

import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from shardwise.data.checksum import row_checksum
from shardwise.data.dealing import Dealer
from shardwise.data.loader_examples import Decoded, Examples, RowBlock
from shardwise.data.rng_state import RNGState, rng_state_kept, seed_all
from shardwise.data.uncollated import LazyRows, Uncollated, size_of
from shardwise.errors import ShardwiseWarning


@dataclass(frozen=True)
class Decode:
    """These rows of a map-style data set's batch are read, and not collated."""

    rows: slice


RowSelector = Callable[[int], slice | Decode]
"""Given a global batch's row count, the rows that this replica reads."""


@dataclass(frozen=True)
class Deal:
    """In place of a `RowSelector`: this replica's rows are dealt to it, and each microbatch is collated."""

    dealer: Dealer
    replica: int


class ReadResult(NamedTuple):
    """One replica's rows of one global batch."""

    batch: Any
    """Collated. None if this replica has no rows. For a `Deal`, the microbatches that are ready."""
    rows: int
    """The row count of the global batch."""
    checksum: int
    """Identifies the global batch, so that ranks can tell whether they read the same one."""
    examples: Examples | None = None
    """For a `Deal`."""


@dataclass(frozen=True)
class LoaderConfig:
    """The `Loader`'s arguments that its worker processes need."""

    dataset: Any
    batch_size: int
    seed: int
    drop_last: bool
    collate: Callable[[list[Any]], Any]
    lengths: Sequence[int] | None = None

    def row(self, epoch: int, index: int) -> Any:
        """Of a map-style data set. It is seeded by its index, so it is alike in every layout."""
        seed_all(torch.get_default_device(), self.seed, epoch, index)
        return self.dataset[index]

    def lazy_rows(self, epoch: int, indices: Sequence[int]) -> LazyRows:
        def read(place: int) -> Any:
            with rng_state_kept(torch.get_default_device()):
                return self.row(epoch, indices[place])

        return LazyRows(len(indices), read)

    def sizes(self, indices: Sequence[int]) -> list[int] | None:
        """Of these rows, if that takes no reading."""
        if self.lengths is not None:
            return [int(self.lengths[index]) for index in indices]
        return [size_of(self.dataset[x]) for x in indices] if type(self.dataset) in (list, tuple) else None


class MapStyleReader:
    """Reads a map-style data set. Each replica fetches only its own rows."""

    def __init__(self, config: LoaderConfig, shuffle: bool, sampler: Any, options: dict[str, Any]) -> None:
        self._config = config
        self._shuffle = shuffle
        self._sampler = sampler
        self._requests = _RequestSampler()
        # One loader for all epochs, so that persistent workers persist.
        self._loader = _torch_loader(_Fetcher(config), sampler=self._requests, **options)

    def read(self, epoch: int, first_batch: int, select: RowSelector | Deal) -> Iterator[ReadResult]:
        order, size = self._order(epoch), self._config.batch_size
        stop = len(order) - len(order) % size if self._config.drop_last else len(order)
        batches = (order[start : start + size] for start in range(first_batch * size, stop, size))
        self._requests.pending = ((epoch, batch.tolist(), _own(select, len(batch))) for batch in batches)
        return _start_iterator(self._loader)

    def _order(self, epoch: int) -> torch.Tensor:
        device = torch.get_default_device()
        with rng_state_kept(device):
            seed_all(device, self._config.seed, epoch, "order")
            with torch.device("cpu"):  # The order must not depend on the script's default device.
                if self._sampler is not None:
                    _set_epoch(self._sampler, epoch)
                    return torch.tensor([int(index) for index in self._sampler], dtype=torch.int64)
                return (torch.randperm if self._shuffle else torch.arange)(len(self._config.dataset))


class IterableReader:
    """Reads an iterable data set. Every replica iterates the whole stream, and collates only its own rows."""

    def __init__(self, config: LoaderConfig, options: dict[str, Any]) -> None:
        self._config = config
        self._options = {**options, "persistent_workers": False}  # Workers must see the new epoch.

    def read(self, epoch: int, first_batch: int, select: RowSelector | Deal) -> Iterator[ReadResult]:
        _set_epoch(self._config.dataset, epoch)
        slices = [_own(select, rows) for rows in range(1, self._config.batch_size + 1)]
        results = _start_iterator(_torch_loader(_Batcher(self._config, epoch, slices), **self._options))
        workers = max(1, self._options.get("num_workers", 0))
        first_checksums = [checksum for checksum in islice(results, workers) if checksum is not None]
        if len(set(first_checksums)) == len(first_checksums):
            return islice(results, first_batch, None)
        warnings.warn(
            f"The {workers} workers of {type(self._config.dataset).__name__} start with the same row, so one "
            "worker reads it, or rows would repeat. To use them all, split the stream in __iter__ by "
            "torch.utils.data.get_worker_info().",
            ShardwiseWarning,
            stacklevel=2,
        )
        self._options["num_workers"] = 1
        return self.read(epoch, first_batch, select)


_Request = tuple[int, list[int], slice | Decode | Deal]
"""The epoch, the indices of a global batch, and which of them to fetch."""


class _RequestSampler:
    pending: Iterator[_Request]

    def __iter__(self) -> Iterator[_Request]:
        return self.pending


class _Fetcher(Dataset[ReadResult]):
    """Fetches and collates a request."""

    def __init__(self, config: LoaderConfig) -> None:
        self._config = config

    def __getitem__(self, request: _Request) -> ReadResult:
        epoch, indices, own_rows = request
        config, checksum = self._config, zlib.crc32(repr(indices).encode())
        if isinstance(own_rows, Deal):
            seed = hash((config.seed, epoch, checksum))
            examples = Examples(config.lazy_rows(epoch, indices), config.sizes(indices), seed, indices)
            ready = _collated_ahead(config, own_rows, examples)
            return ReadResult(
                ready, len(indices), checksum, replace(examples, rows=None) if get_worker_info() else examples
            )
        device, batch = torch.get_default_device(), None
        with rng_state_kept(device):
            span = own_rows.rows if isinstance(own_rows, Decode) else own_rows
            if rows := [config.row(epoch, index) for index in indices[span]]:
                batch = (
                    config.collate(rows) if span is own_rows else Decoded(RowBlock(rows), RNGState(device))
                )
        return ReadResult(batch, len(indices), checksum)


class _Batcher(IterableDataset[Any]):
    """Yields the checksum of the first row, which shows workers that read alike, then each result."""

    def __init__(self, config: LoaderConfig, epoch: int, slices: list[slice | Decode | Deal]) -> None:
        self._config = config
        self._epoch = epoch
        self._slices = slices

    def __iter__(self) -> Iterator[Any]:
        config, info = self._config, get_worker_info()
        worker, device = info.id if info else 0, torch.get_default_device()
        with rng_state_kept(device):
            seed_all(device, config.seed, self._epoch, "stream")
            stream = iter(config.dataset)
            first_row = list(islice(stream, 1))
            if worker:
                seed_all(device, config.seed, self._epoch, "stream", worker)
            stream_state = RNGState(device)
        yield row_checksum(first_row) if first_row else None
        stream = chain(first_row, stream)
        for number in count():
            with rng_state_kept(device):
                stream_state.restore()
                rows = list(islice(stream, config.batch_size))
                stream_state = RNGState(device)
                if not rows or (config.drop_last and len(rows) < config.batch_size):
                    return
                checksum = row_checksum(rows[0])  # Before collating, which may change rows in place.
                own_rows = self._slices[len(rows) - 1]
                if isinstance(own_rows, Deal):
                    seed = hash((config.seed, self._epoch, worker, number))
                    examples = Examples(RowBlock(rows), list(map(size_of, rows)), seed)
                    batch: Any = _collated_ahead(config, own_rows, examples)
                else:
                    assert isinstance(own_rows, slice)
                    seed_all(device, config.seed, self._epoch, worker, number, own_rows.start)
                    batch, examples = config.collate(rows[own_rows]) if rows[own_rows] else None, None
            yield ReadResult(batch, len(rows), checksum, examples)


def _own(select: RowSelector | Deal, rows: int) -> slice | Decode | Deal:
    """What a worker can be sent."""
    return select if isinstance(select, Deal) else select(rows)


def _collated_ahead(config: LoaderConfig, deal: Deal, examples: Examples) -> dict[tuple[int, int], Any]:
    assert examples.rows is not None
    whole = Uncollated(examples.rows, config.collate, seed=examples.seed)
    return deal.dealer.collate_ahead(deal.dealer.own_part(whole, deal.replica, examples.sizes))


def _torch_loader(dataset: Dataset[Any], **options: Any) -> DataLoader[Any]:
    # Without a generator of its own, a DataLoader draws from the caller's at each epoch.
    return DataLoader(dataset, batch_size=None, collate_fn=_identity, generator=torch.Generator(), **options)


def _start_iterator(loader: DataLoader[Any]) -> Iterator[Any]:
    """`iter(loader)` with the CPU as the default device, which forked workers inherit: they have no CUDA."""
    with torch.device("cpu"):
        return iter(loader)


def _identity(read: Any) -> Any:
    return read


def _set_epoch(source: Any, epoch: int) -> None:
    if hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
