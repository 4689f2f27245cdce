"""Reading one replica's rows of each global batch, on torch's `DataLoader`."""

import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from shardwise.data.rng_state import RNGState, rng_state_kept, seed_host, torch_generators
from shardwise.data.tree import leaves
from shardwise.errors import ShardwiseWarning

Span = Callable[[int], slice]
"""Which rows of a global batch of this many rows are ours."""


class Read(NamedTuple):
    batch: Any
    """Our rows, collated. None if there are none."""
    rows: int
    """In the global batch."""
    checksum: int
    """Of what the global batch holds."""


@dataclass(frozen=True)
class Recipe:
    dataset: Any
    batch_size: int
    seed: int
    drop_last: bool
    collate: Callable[[list[Any]], Any]


class IndexedRows:
    """A map-style data set. Only the rows that are asked for are read."""

    def __init__(self, recipe: Recipe, shuffle: bool, sampler: Any, options: dict[str, Any]) -> None:
        self._recipe = recipe
        self._shuffle = shuffle
        self._sampler = sampler
        self._requests = _Requests()
        # One loader for all epochs, so that persistent workers persist.
        self._loader = _torch_loader(_Fetcher(recipe), sampler=self._requests, **options)

    def read(self, epoch: int, first_batch: int, span: Span) -> Iterator[Read]:
        order, size = self._order(epoch), self._recipe.batch_size
        stop = len(order) - len(order) % size if self._recipe.drop_last else len(order)
        batches = (order[start : start + size] for start in range(first_batch * size, stop, size))
        self._requests.pending = ((epoch, batch.tolist(), span(len(batch))) for batch in batches)
        return _started(self._loader)

    def _order(self, epoch: int) -> torch.Tensor:
        device = torch.get_default_device()
        with rng_state_kept(device):
            _seed(device, self._recipe.seed, epoch, "order")
            with torch.device("cpu"):  # The order must not depend on the script's default device.
                if self._sampler is not None:
                    _announce_epoch(self._sampler, epoch)
                    return torch.tensor([int(index) for index in self._sampler], dtype=torch.int64)
                return (torch.randperm if self._shuffle else torch.arange)(len(self._recipe.dataset))


class StreamedRows:
    """An iterable data set. Every replica walks the whole stream, and collates only its own rows."""

    def __init__(self, recipe: Recipe, options: dict[str, Any]) -> None:
        self._recipe = recipe
        self._options = {**options, "persistent_workers": False}  # Workers must see the new epoch.

    def read(self, epoch: int, first_batch: int, span: Span) -> Iterator[Read]:
        _announce_epoch(self._recipe.dataset, epoch)
        spans = [span(rows) for rows in range(1, self._recipe.batch_size + 1)]
        reads = _started(_torch_loader(_Batcher(self._recipe, epoch, spans), **self._options))
        workers = max(1, self._options.get("num_workers", 0))
        openings = [checksum for checksum in islice(reads, workers) if checksum is not None]
        if len(set(openings)) == len(openings):
            return islice(reads, first_batch, None)
        warnings.warn(
            f"The {workers} workers of {type(self._recipe.dataset).__name__} start with the same row, so one "
            "worker reads it, lest rows repeat. To use them all, split the stream in __iter__ by "
            "torch.utils.data.get_worker_info().",
            ShardwiseWarning,
            stacklevel=2,
        )
        self._options["num_workers"] = 1
        return self.read(epoch, first_batch, span)


_Request = tuple[int, list[int], slice]


class _Requests:
    pending: Iterator[_Request]

    def __iter__(self) -> Iterator[_Request]:
        return self.pending


class _Fetcher(Dataset[Read]):
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def __getitem__(self, request: _Request) -> Read:
        epoch, indices, span = request
        rows, device = [], torch.get_default_device()
        with rng_state_kept(device):
            for index in indices[span]:
                _seed(device, self._recipe.seed, epoch, index)
                rows.append(self._recipe.dataset[index])
            batch = self._recipe.collate(rows) if rows else None
        return Read(batch, len(indices), zlib.crc32(repr(indices).encode()))


class _Batcher(IterableDataset[Any]):
    """Yields the checksum of the first row, which shows whether workers share a stream, then each `Read`."""

    def __init__(self, recipe: Recipe, epoch: int, spans: list[slice]) -> None:
        self._recipe = recipe
        self._epoch = epoch
        self._spans = spans

    def __iter__(self) -> Iterator[Any]:
        recipe, info = self._recipe, get_worker_info()
        worker, device = info.id if info else 0, torch.get_default_device()
        with rng_state_kept(device):
            _seed(device, recipe.seed, self._epoch, "stream")
            stream = iter(recipe.dataset)
            opening = list(islice(stream, 1))
            if worker:
                _seed(device, recipe.seed, self._epoch, "stream", worker)
            stream_state = RNGState(device)
        yield _checksum(opening) if opening else None
        stream = chain(opening, stream)
        for number in count():
            with rng_state_kept(device):
                stream_state.restore()
                rows = list(islice(stream, recipe.batch_size))
                stream_state = RNGState(device)
                if not rows or (recipe.drop_last and len(rows) < recipe.batch_size):
                    return
                checksum = _checksum(rows[0])  # Before collating, which may change rows in place.
                span = self._spans[len(rows) - 1]
                _seed(device, recipe.seed, self._epoch, worker, number, span.start)
                batch = recipe.collate(rows[span]) if rows[span] else None
            yield Read(batch, len(rows), checksum)


def _torch_loader(dataset: Dataset[Any], **options: Any) -> DataLoader[Any]:
    # Without a generator of its own, a DataLoader draws from the caller's at each epoch.
    return DataLoader(dataset, batch_size=None, collate_fn=_as_is, generator=torch.Generator(), **options)


def _started(loader: DataLoader[Any]) -> Iterator[Any]:
    """A loader draws its seed on the default device, and forked workers, which cannot use CUDA, keep it."""
    with torch.device("cpu"):
        return iter(loader)


def _seed(device: torch.device, *key: int | str) -> None:
    """A data set draws on the script's default device, as well as on the host."""
    seed_host(*key)
    for generator in torch_generators(device)[1:]:
        generator.manual_seed(torch.initial_seed())


def _as_is(read: Any) -> Any:
    return read


def _announce_epoch(listener: Any, epoch: int) -> None:
    if hasattr(listener, "set_epoch"):
        listener.set_epoch(epoch)


def _checksum(row: Any) -> int:
    checksum = 0
    for leaf in leaves(row):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            values = leaf.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            checksum = zlib.crc32(values.view(torch.uint8).numpy().data, checksum)
        elif isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
            checksum = zlib.crc32(leaf.tobytes(), checksum)
        elif isinstance(leaf, str | bytes | int | float):
            checksum = zlib.crc32(repr(leaf).encode(), checksum)
    return checksum
