"""`Collation`: what the example shows of a collate function, and so what is new in a later batch."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from shardwise.data.checksum import row_checksum
from shardwise.data.tree import tensor_paths, tensors_in
from shardwise.data.uncollated import Uncollated

Dimension = tuple[str, int]
"""A tensor's path in the collated batch, and one of its dimensions."""

_MOST_ROWS = 32


@dataclass(frozen=True)
class Collation:
    function: str
    """The collate function's name."""
    is_packed: bool = False
    """It lays all examples end to end, in a batch of one."""
    fixed: Mapping[Dimension, int] = field(default_factory=dict)
    """The sizes that no example changes. Padding along those dimensions has not been seen."""
    only_row: int | None = None
    """If all examples are the same, their checksum. Those cannot show whether the function mixes them."""
    is_opaque: bool = False
    """A collated batch does not have as many rows for each example, as one of graphs or a pack does not."""

    @classmethod
    def of(cls, example: Uncollated) -> "Collation":
        first, doubled = (sizes_in(example.select([0] * count).collated()) for count in (1, 2))
        alone = [doubled, *sizes_alone(example).values()]
        checksums = {row_checksum(example.rows[index]) for index in varied_rows(example)}
        return cls(
            name_of(example.collate),
            is_packed(example),
            {key: size for key, size in first.items() if all(each.get(key) == size for each in alone)},
            checksums.pop() if len(checksums) == 1 else None,
        )

    def news(self, batch: Uncollated) -> Iterator[Hashable]:
        """The ways in which this batch is unlike all that the example could show."""
        if (function := name_of(batch.collate)) != self.function:
            yield function
        sizes = sizes_in(batch.batch)
        yield from ((function, key) for key, size in self.fixed.items() if sizes.get(key, size) != size)
        if self.only_row is not None and any(row_checksum(row) != self.only_row for row in batch.rows):
            yield "other rows"


def is_packed(batch: Uncollated) -> bool:
    """Many rows are compared with one, since a pack may be padded to a multiple of some length."""
    largest = varied_rows(batch)[-1]
    one, many = (fields_in(batch.select([largest] * count).collated()) for count in (1, max(len(batch), 4)))
    return any(is_pack(x) and path in one and x.numel() > one[path].numel() for path, x in many.items())


def is_pack(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and len(tensor) == 1


def varied_rows(batch: Uncollated) -> list[int]:
    """The indices of some rows, from the smallest to the largest."""
    by_size = sorted(range(len(batch)), key=batch.sizes.__getitem__)
    count = min(len(by_size), _MOST_ROWS)
    return [by_size[place * (len(by_size) - 1) // max(count - 1, 1)] for place in range(count)]


def sizes_alone(batch: Uncollated) -> dict[int, dict[Dimension, int]]:
    """By a row's index, the sizes in a batch of that row alone."""
    found = {}
    for index in varied_rows(batch):
        with suppress(Exception):  # It may drop the row, and fail on none.
            found[index] = sizes_in(batch.select([index]).collated())
    return found


def fields_in(batch: Any) -> dict[str, Tensor]:
    return dict(zip(tensor_paths(batch), tensors_in(batch), strict=True))


def sizes_in(batch: Any) -> dict[Dimension, int]:
    tensors = ((path, x) for path, x in fields_in(batch).items() if not x.is_nested)
    return {(path, dim): size for path, tensor in tensors for dim, size in enumerate(tensor.shape)}


def name_of(collate: Any) -> str:
    """The same on every rank."""
    if isinstance(collate, partial):
        return name_of(collate.func)
    if (code := getattr(collate, "__code__", None)) is not None:
        return f"{code.co_qualname}:{code.co_firstlineno}"
    return type(collate).__qualname__
