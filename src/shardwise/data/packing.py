"""Fields in which all rows' entries lie end to end, such as a table of boxes or the patches of images."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from shardwise.data.tree import Path


class Packing(NamedTuple):
    """The field that says which row each entry belongs to."""

    key: Path
    by: Literal["index", "sizes"]
    """The key holds each entry's row, or each row's number of entries, as a length or as a grid's sides."""
    column: int | None = None
    """With "index": which column of a table holds it."""

    def fits(self, key: Any, rows: int, entries: int) -> bool:
        """Whether `key` gives each of the entries to one of the rows."""
        if not isinstance(key, Tensor) or key.ndim not in (1, 2) or key.is_complex():
            return False
        if self.by == "sizes":
            return len(key) == rows and bool((key >= 0).all()) and int(_sizes(key).sum()) == entries
        if len(key) != entries or (key.ndim == 1) != (self.column is None):
            return False
        if self.column is not None and self.column >= key.shape[1]:
            return False
        index = self._index(key)
        return bool(((index >= 0) & (index < rows) & (index == index.long())).all())

    def entries_of(self, key: Tensor, spans: Sequence[range]) -> tuple[Tensor, Tensor]:
        """The positions of the entries in these spans of rows, and their rows once the spans are joined."""
        owners = self._index(key).long() if self.by == "index" else torch.repeat_interleave(_sizes(key))
        positions, renumbered, taken = [], [], 0
        for span in spans:
            positions.append(((owners >= span.start) & (owners < span.stop)).nonzero()[:, 0])
            renumbered.append(owners[positions[-1]] + (taken - span.start))
            taken += len(span)
        return torch.cat(positions), torch.cat(renumbered)

    def renumber(self, key: Tensor, rows: Tensor) -> None:
        """Writes the entries' new rows into a copy of the key that holds only those entries."""
        self._index(key).copy_(rows)

    def _index(self, key: Tensor) -> Tensor:
        return key if self.column is None else key[:, self.column]


def find_packing(tensors: Mapping[Path, Tensor], rows: int, entries: int) -> Packing | None:
    """How an example's fields of `entries` entries belong to its rows, if exactly one field shows it."""
    found = list(_by_sizes(tensors, rows, entries))
    if not found:
        indices = dict(_by_index(tensors, rows, entries))
        found = [each for each in indices if len(indices) == 1 or indices[each][-1] == rows - 1]
    return found[0] if len(found) == 1 else None


def _by_sizes(tensors: Mapping[Path, Tensor], rows: int, entries: int) -> Iterator[Packing]:
    """Every row must have entries, or labels would too often add up by chance."""
    for path, tensor in tensors.items():
        packing = Packing(path, "sizes")
        is_integer = tensor.dtype in (torch.int32, torch.int64)
        if is_integer and entries > rows > 1 and packing.fits(tensor, rows, entries) and tensor.all():
            yield packing


def _by_index(tensors: Mapping[Path, Tensor], rows: int, entries: int) -> Iterator[tuple[Packing, Tensor]]:
    """An index rises, as a `collate_fn` writes it. In a table it is the first or the last column."""
    for path, tensor in tensors.items():
        if len(tensor) != entries or tensor.ndim > 2 or tensor.dtype == torch.bool or not tensor.numel():
            continue
        for column in [None] if tensor.ndim == 1 else sorted({0, tensor.shape[1] - 1}):
            packing, index = Packing(path, "index", column), tensor if column is None else tensor[:, column]
            if not packing.fits(tensor, rows, entries):
                continue
            steps = index.long().diff()
            # Positions, which rise by one throughout, would fit any longer field.
            if (steps >= 0).all() and steps.any() and not (steps == 1).all():
                yield packing, index


def _sizes(key: Tensor) -> Tensor:
    return key.long() if key.ndim == 1 else key.long().prod(1)
