"""The host's global batches, which remember their examples so that the engine can collate each slice anew."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from shardwise._torch_compat import version
from shardwise.data.batch import batch_bytes
from shardwise.data.collation import is_pack
from shardwise.data.rng_state import rng_digest
from shardwise.data.tree import leaves, tensors_in
from shardwise.data.uncollated import Uncollated, copied, generators_kept, only_row, own_generators, size_of

_HOST = torch.device("cpu")
_PEEKED_ROWS = 256
_PEEKED_BATCHES = 32


class GlobalBatch(dict[str, Any]):
    """The collated fields. The host's loop counts tokens in them, and a subclass may change them."""

    collated: Any = None
    """What the collator returned."""
    examples = 0
    rows: list[Any] | None = None
    """Only if slices gain by being collated apart, and collating draws no random numbers."""
    collate: Any = None
    _seal: list[tuple[Any, Any]] | None = None

    def seal(self, collate: Callable[[list[Any]], Any]) -> None:
        self.collate, self._seal = collate, self._contents()

    @property
    def is_sealed(self) -> bool:
        """Nothing has changed it since `seal`."""
        seal, now = self._seal, self._contents()
        if seal is None or len(seal) != len(now) or list(self) != list(self.collated):
            return False
        return all(old is new and was == at for (old, was), (new, at) in zip(seal, now, strict=True))

    def _contents(self) -> list[tuple[Any, Any]]:
        return [
            (x, isinstance(x, Tensor) and not x.is_inference() and version(x)) for x in leaves(dict(self))
        ]


class KeepingRows:
    """Stands for a loader's collate function, also in its workers."""

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self.collate = collate

    def __call__(self, rows: Any) -> Any:
        if not isinstance(rows, list):
            return self.collate(rows)
        # A collator may pop fields, and pad rows of different sizes in place.
        needs_padding = len(set(map(_shapes, rows))) > 1
        copies, before = copied(rows) if needs_padding else list(map(copy, rows)), rng_digest(_HOST)
        collated = self.collate(rows)
        if not isinstance(collated, Mapping):
            return collated
        batch = GlobalBatch(collated)
        batch.collated, batch.examples = collated, len(rows)
        is_random = before != rng_digest(_HOST) or own_generators(self.collate)
        if not is_random and (needs_padding or not has_row_for_each(batch, len(rows))):
            batch.rows = copies
        return batch


def keep_rows(loader: Any) -> Any:
    """Makes one of the host's loaders give `GlobalBatch`es, on the CPU, alike on every rank."""
    base = _base(loader)
    if isinstance(base, DataLoader) and not isinstance(base.collate_fn, KeepingRows):
        base.collate_fn, base.pin_memory = KeepingRows(base.collate_fn), False  # The engine pins its slices.
        if isinstance(base.worker_init_fn, partial) and "rank" in base.worker_init_fn.keywords:
            base.worker_init_fn = partial(base.worker_init_fn, rank=0)
        if base is not loader:
            loader.device = None
    return loader


def sealed(batch: Any, loader: Any) -> Any:
    """Notes what a batch is like as it comes from this loader."""
    if isinstance(batch, GlobalBatch):
        batch.seal(loader.collate_fn.collate)
    return batch


def is_as_loaded(batch: Any) -> bool:
    return isinstance(batch, GlobalBatch) and batch.is_sealed


def for_engine(batch: Any, *, splits_first: bool) -> Any:
    if splits_first and is_as_loaded(batch) and batch.rows is not None:
        return Uncollated(batch.rows, batch.collate)
    # The engine would take the offsets beside a pack for its rows, and run the whole pack for each slice.
    return Uncollated([plain(batch)], only_row) if _is_pack_with_offsets(batch) else plain(batch)


def plain(batch: Any) -> Any:
    """The collated batch, of the collator's own type unless it has been changed."""
    if not isinstance(batch, GlobalBatch):
        return batch
    return batch.collated if batch.is_sealed else dict(batch)


def first_batches(loader: Any) -> Iterator[Any]:
    """A sample of the data. It goes past accelerate, which would take this loader for the active one."""
    rows, base = 0, _base(loader)
    collate = getattr(getattr(base, "collate_fn", None), "collate", None)
    held = [getattr(each, "generator", None) for each in (base, getattr(base, "sampler", None))]
    with generators_kept([x for each in (collate, *held) for x in own_generators(each)]):
        for number, batch in enumerate(base, 1):
            yield sealed(batch, loader)
            rows += examples_in(batch)
            if rows >= _PEEKED_ROWS or number == _PEEKED_BATCHES:
                return


def largest_batch(batches: list[Any]) -> Any:
    """The one to plan for: the longest examples that can go together, or else the largest batch."""
    largest = max(batches, key=batch_bytes)
    alike = [each for each in batches if is_as_loaded(each) and each.rows and _kind(each) == _kind(largest)]
    if not alike:
        return largest
    rows = sorted((row for each in alike for row in each.rows), key=size_of, reverse=True)
    longest = rows[: max(each.examples for each in alike)]
    if len(longest) > 2:  # So that set-up sees padding.
        longest[-1] = rows[-1]
    batch = KeepingRows(alike[0].collate)(copied(longest))
    batch.seal(alike[0].collate)
    return max(batch, largest, key=batch_bytes)


def examples_in(batch: Any) -> int:
    lengths = (len(tensor) for tensor in tensors_in(batch) if tensor.ndim)
    return getattr(batch, "examples", 0) or next(lengths, 1)


def has_row_for_each(batch: Any, examples: int) -> bool:
    """False for examples that are packed end to end, or stacked as chosen above rejected."""
    return all(len(tensor) == examples for tensor in tensors_in(batch) if tensor.ndim)


def _is_pack_with_offsets(batch: Any) -> bool:
    tensors = tensors_in(batch)
    longer = [each for each in tensors if each.ndim and len(each) > 1]
    is_offsets = bool(longer) and all(each.ndim == 1 and each.dtype == torch.int32 for each in longer)
    return is_offsets and any(map(is_pack, tensors))


def _shapes(row: Any) -> tuple[Any, ...]:
    """Of an example's fields. It runs for each row of each batch, so it looks no deeper."""
    fields = row.values() if isinstance(row, Mapping) else row if isinstance(row, tuple) else [row]
    return tuple([len(x) if isinstance(x, list | str) else getattr(x, "shape", None) for x in fields])


def _kind(batch: GlobalBatch) -> dict[str, str | None]:
    """Batches from several data sets differ in their fields, or name their set."""
    return {key: value if isinstance(value, str) else None for key, value in batch.items()}


def _base(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)
