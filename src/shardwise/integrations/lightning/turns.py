"""`Turns`: each global batch is read and collated by one rank's workers, and sent to the other ranks."""

import copy
import random
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader

from shardwise.distributed.world import World
from shardwise.errors import InputError
from shardwise.model.outline import put_together, taken_apart

_LABEL = "the next batch"


class _Header(NamedTuple):
    skeleton: bytes
    tensors: list[tuple[torch.Size, torch.dtype] | Tensor]
    """The form of each that follows. One that is not dense travels here."""


class Turns:
    """The batches are those of one process that has all the ranks' workers."""

    def __init__(
        self, loader: DataLoader[Any], world: World, device: torch.device, timeout_seconds: float
    ) -> None:
        """Tensors travel by `device`, and arrive there."""
        self._world, self._device, self._timeout_seconds = world, device, timeout_seconds
        self._own = _OwnBatches(loader.batch_sampler, world.rank, world.size)
        self._loader = copy.copy(loader)
        seeding = partial(_start_worker, loader.worker_init_fn, world.rank, world.size)
        vars(self._loader).update(batch_sampler=self._own, worker_init_fn=seeding, in_order=True)

    def __iter__(self) -> Iterator[Any]:
        return self._exchanged(iter(self._loader))  # The workers start now, as a DataLoader's do.

    def _exchanged(self, own: Iterator[Any]) -> Iterator[Any]:
        world = self._world
        for number in count():
            tensors: list[Tensor] = []
            reader = number % world.size
            with world.watching(_LABEL, self._timeout_seconds):
                read = partial(self._read, own if reader == world.rank else None, tensors)
                header, checksums = world.run_and_reduce(_LABEL, read, _merged)
                if len(checksums) > 1:
                    raise InputError(
                        "The ranks' samplers chose different rows for a batch, so rows would be lost. Give "
                        "every rank the same data set, and seed any generator of the sampler's own."
                    )
                if header is None:
                    return
                batch = put_together(header.skeleton, self._shared(header, tensors, reader))
            yield batch

    def _read(
        self, own: Iterator[Any] | None, tensors: list[Tensor]
    ) -> tuple[_Header | None, frozenset[int | None]]:
        header = None
        for batch in () if own is None else islice(own, 1):
            skeleton, tensors[:] = taken_apart(batch)
            header = _Header(skeleton, [(x.shape, x.dtype) if _is_dense(x) else x for x in tensors])
        checksums = self._own.checksums
        return header, frozenset({checksums.popleft() if checksums else None})

    def _shared(self, header: _Header, own: list[Tensor], reader: int) -> list[Tensor]:
        device, shared = self._device, []
        for place, form in enumerate(header.tensors):
            if isinstance(form, Tensor):
                shared.append(form)
                continue
            if own:
                tensor = own[place].to(device, non_blocking=True).contiguous()
            else:
                tensor = torch.empty(form[0], dtype=form[1], device=device)
            if tensor.numel():
                group = self._world.control if tensor.is_cpu else None
                dist.broadcast(tensor.view(-1).view(torch.uint8), reader, group=group)
            shared.append(tensor)
        return shared


class _OwnBatches:
    """Every `size`th batch of a batch sampler. It notes all, for the ranks to compare."""

    def __init__(self, batches: Any, rank: int, size: int) -> None:
        self._batches, self._rank, self._size = batches, rank, size
        self.checksums: deque[int] = deque()

    def __iter__(self) -> Iterator[list[Any]]:
        return self._own(iter(self._batches))  # At once, since that may draw random numbers.

    def _own(self, batches: Iterator[list[Any]]) -> Iterator[list[Any]]:
        self.checksums.clear()
        for number, indices in enumerate(batches):
            self.checksums.append(zlib.crc32(repr(indices).encode()))
            if number % self._size == self._rank:
                yield indices


def _start_worker(users: Callable[[int], None] | None, rank: int, size: int, worker: int) -> None:
    """torch has seeded it with a base, which all ranks share, plus its number on this rank."""
    number = worker * size + rank
    seed = torch.initial_seed() - worker + number
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(np.random.SeedSequence(seed).generate_state(4))
    if users is not None:
        users(number)


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested


def _merged(one: tuple[Any, frozenset[Any]], other: tuple[Any, frozenset[Any]]) -> tuple[Any, frozenset[Any]]:
    return one[0] or other[0], one[1] | other[1]
