"""Global batches in an order that does not depend on the layout, and that a checkpoint can resume."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset, default_collate

from shardwise.data.loader_position import LoaderPosition
from shardwise.data.loader_rows import IndexedRows, Read, Recipe, StreamedRows
from shardwise.distributed.world import process_state
from shardwise.errors import InputError


@dataclass(frozen=True)
class Share:
    """One replica's rows of a global batch."""

    batch: Any
    """None if this replica gets no rows."""
    rows_by_replica: tuple[int, ...]
    token: int
    """Equal on all ranks for the same global batch."""
    mark_trained: Callable[[], None] = field(repr=False)
    """Moves the loader's position past this batch. Shares that are only read leave it where it is."""


class Loader:
    """Like torch's `DataLoader`, whose other arguments it takes. `batch_size` counts rows over all devices.

    Iterating it gives whole batches; `trainer.batches(loader)` reads only this replica's rows.
    """

    def __init__(
        self, dataset: Any, batch_size: int, *, shuffle: bool = False, seed: int = 0, **dataloader_kwargs: Any
    ) -> None:
        options = dict(dataloader_kwargs)
        collate = options.pop("collate_fn", None) or default_collate
        self._sampler = options.pop("sampler", None)
        self._shuffle = shuffle
        self._recipe = Recipe(dataset, batch_size, seed, options.pop("drop_last", False), collate)
        self._check(options)
        self._rows = self._reader(options)
        self._local_rows = self._reader({})
        self.position = LoaderPosition(self.identity)

    @property
    def dataset(self) -> Any:
        return self._recipe.dataset

    @property
    def batch_size(self) -> int:
        return self._recipe.batch_size

    @property
    def identity(self) -> dict[str, Any]:
        """What decides the batches, and so tells loaders apart in a checkpoint."""
        return {
            "rows": self._length(),
            "batch_size": self.batch_size,
            "order": "sampled" if self._sampler is not None else "shuffled" if self._shuffle else "given",
            "seed": self._recipe.seed,
        }

    def __len__(self) -> int:
        """Batches in an epoch."""
        rows = self._length()
        if rows is None:
            raise TypeError(f"This Loader has no length, because {type(self.dataset).__name__} has none.")
        return rows // self.batch_size if self._recipe.drop_last else -(-rows // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        for observer in process_state.loader_observers:
            observer.on_direct_iteration(self.position)
        for epoch, number, read in self.position.walk(partial(self._rows.read, span=_all_rows)):
            self.position.hand_out(epoch, number)
            yield read.batch

    def shares(self, replica: int, split: Callable[[int], list[int]]) -> Iterator[Share]:
        """The rest of the epoch. `split(rows)` gives each replica's rows; any other `replica` reads none."""

        def span(rows: int) -> slice:
            counts = split(rows)
            start = sum(counts[:replica])
            return slice(start, start + counts[replica]) if 0 <= replica < len(counts) else slice(0, 0)

        for epoch, number, read in self.position.walk(partial(self._rows.read, span=span)):
            token = hash((self._recipe.seed, epoch, number, read.checksum))
            mark_trained = partial(self.position.move_past, epoch, number)
            yield Share(read.batch, tuple(split(read.rows)), token, mark_trained)

    def example(self) -> Any:
        """The first whole batch. Starts no worker and moves no position."""
        first: Read | None = next(self._local_rows.read(0, 0, _all_rows), None)
        if first is None:
            cause = f"has fewer than {self.batch_size} rows" if self._recipe.drop_last else "is empty"
            raise InputError(f"The Loader gives no batch, because its data set {cause}.")
        return first.batch

    def state_dict(self) -> dict[str, Any]:
        return self.position.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position.load_state_dict(state)

    def _length(self) -> int | None:
        source = self.dataset if self._sampler is None else self._sampler
        try:
            return len(source)
        except TypeError:
            return None

    def _is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset) or not hasattr(self.dataset, "__getitem__")

    def _reader(self, options: dict[str, Any]) -> IndexedRows | StreamedRows:
        if self._is_stream():
            return StreamedRows(self._recipe, options)
        return IndexedRows(self._recipe, self._shuffle, self._sampler, options)

    def _check(self, options: dict[str, Any]) -> None:
        if not isinstance(self.batch_size, int) or self.batch_size < 1:
            raise InputError(f"batch_size={self.batch_size!r} is not a number of rows. Give 1 or more.")
        for name in ("batch_sampler", "generator"):
            if options.pop(name, None) is not None:
                raise InputError(
                    f"Loader takes no {name}: it makes the order itself, alike on every rank. Use shuffle, "
                    "seed and sampler, or pass your own DataLoader's batches to trainer.step."
                )
        if not options.get("in_order", True):
            raise InputError("in_order=False would give each rank its own order of batches. Leave it out.")
        if isinstance(self.dataset, Iterator) and not isinstance(self.dataset, IterableDataset):
            raise InputError(
                f"The data set is a {type(self.dataset).__name__}, which can be read only once. "
                "Make it the __iter__ of a torch.utils.data.IterableDataset."
            )
        if self._is_stream():
            if self._shuffle or self._sampler is not None:
                raise InputError(
                    "An iterable data set cannot be shuffled or sampled from outside. Shuffle in its "
                    "__iter__: the Loader seeds torch, random and numpy anew for each epoch."
                )
        elif self._sampler is not None:
            _check_sampler(self._sampler, self._shuffle)
        elif not isinstance(self.dataset, Sized):
            raise InputError(f"{type(self.dataset).__name__} has no __len__. Add one, or give a sampler.")


def _check_sampler(sampler: Any, shuffle: bool) -> None:
    if isinstance(sampler, DistributedSampler):
        raise InputError("Loader divides each batch among the replicas itself. Drop the DistributedSampler.")
    if shuffle:
        raise InputError("shuffle=True and a sampler would both set the order. Give one of them.")
    if getattr(sampler, "generator", None) is not None:
        raise InputError(
            "The sampler has a generator of its own, which a checkpoint cannot restore. "
            "Leave it out: the Loader's seed then decides the sampler's draws."
        )


def _all_rows(rows: int) -> slice:
    return slice(0, rows)
