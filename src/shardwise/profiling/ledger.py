"""Seeing every operator that runs, and following each tensor's memory until it is freed."""

import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch_compat import DispatchMode
from shardwise.data.tree import tensors_in


class Observer(DispatchMode):
    """Calls `see(operator, args, kwargs, result)` after each."""

    def __init__(self, see: Callable[[Any, tuple[Any, ...], dict[str, Any], Any], object]) -> None:
        super().__init__()
        self._see = see

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace != "prim":  # A fake tensor that is asked for its device.
            self._see(func, args, kwargs or {}, result)
        return result


@dataclass(eq=False)
class Block:
    """One storage, which any number of views may share."""

    bytes: int
    divided: bool = False
    """Only operators that `tp` divides have made it or read it."""


Event = tuple[Block, bool]
"""An allocation (True) or a release."""


class Ledger:
    """Knows only the storages that it is shown. Works on fake tensors too."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._live: dict[int, tuple[Block, weakref.ref[Any]]] = {}

    def __iter__(self) -> Iterator[Block]:
        return (block for block, _ in list(self._live.values()))

    def find(self, tensor: Tensor) -> Block | None:
        entry = self._live.get(storage_key(tensor))
        return entry[0] if entry else None

    def add(self, tensor: Tensor) -> Block | None:
        """The tensor's block, new or known. None for a sparse tensor, which has no storage of its own."""
        if not _has_storage(tensor):
            return None
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in self._live:
            block = Block(storage.nbytes())
            self._live[key] = block, weakref.ref(storage, partial(self._release, key))
            self.events.append((block, True))
        return self._live[key][0]

    def add_results(self, arguments: Any, results: Any) -> list[Block]:
        """Enters what an operator allocated: the results that share no memory with its arguments."""
        given = {storage_key(tensor) for tensor in tensors_in(arguments)}
        made = (self.add(tensor) for tensor in tensors_in(results) if storage_key(tensor) not in given)
        return [block for block in made if block is not None]

    def _release(self, key: int, _: object) -> None:
        self.events.append((self._live.pop(key)[0], False))


def levels(events: Iterable[Event], ignored: Container[Block] = ()) -> Iterator[int]:
    """The bytes that are held after each allocation. Blocks from before `events` do not count."""
    held: set[Block] = set()
    held_bytes = 0
    for block, allocated in events:
        if allocated and block not in ignored:
            held.add(block)
            held_bytes += block.bytes
            yield held_bytes
        elif not allocated and block in held:
            held.remove(block)
            held_bytes -= block.bytes


def storage_key(tensor: Tensor) -> int:
    """Equal for views of one storage, for as long as it lives."""
    return id(tensor.untyped_storage() if _has_storage(tensor) else tensor)


def _has_storage(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided
