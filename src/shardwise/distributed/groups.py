"""Sets of ranks, and the collectives among them."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.distributed.gloo import GlooCollectives
from shardwise.distributed.init import new_process_group
from shardwise.distributed.nccl import NcclCollectives
from shardwise.distributed.watchdog import NCCL_MARGIN_SECONDS
from shardwise.distributed.work import Work
from shardwise.distributed.world import FOREVER_SECONDS, World

__all__ = ["Group", "Groups", "Work"]


class Group:
    """Every call starts at once, goes on in the background, and works in place on a contiguous tensor.

    All members make the same collective calls in the same order, from one thread. Messages between two
    members arrive in the order sent. With one member, collectives do nothing.
    """

    def __init__(
        self,
        ranks: Sequence[int],
        index: int,
        process_group: dist.ProcessGroup | None = None,
        on_gpu: bool = False,
    ) -> None:
        self.ranks = tuple(ranks)
        self.size = len(self.ranks)
        self.rank = index
        self.process_group = process_group
        self._backend: GlooCollectives | NcclCollectives | None = None
        if process_group is not None:
            self._backend = (NcclCollectives if on_gpu else GlooCollectives)(process_group)

    def all_reduce(self, tensor: Tensor) -> Work:
        """Sums. Every member gets the same bits."""
        backend = self._backend_for(tensor)
        return backend.all_reduce(tensor) if backend else Work()

    def reduce_scatter(self, flat: Tensor) -> Work:
        """The sum of every member's chunk `index` lands in that chunk. The others are then undefined."""
        backend = self._backend_for(flat, chunked=True)
        return backend.reduce_scatter(flat) if backend else Work()

    def all_gather(self, flat: Tensor) -> Work:
        """Fills the other members' chunks, and gives them chunk `index`."""
        backend = self._backend_for(flat, chunked=True)
        return backend.all_gather(flat) if backend else Work()

    def broadcast(self, tensor: Tensor, source_index: int) -> Work:
        backend = self._backend_for(tensor)
        return backend.broadcast(tensor, source_index) if backend else Work()

    def send(self, tensor: Tensor, index: int) -> Work:
        backend = self._backend_for(tensor)
        return backend.send(tensor, index) if backend else Work()

    def recv(self, tensor: Tensor, index: int) -> Work:
        backend = self._backend_for(tensor)
        return backend.recv(tensor, index) if backend else Work()

    def close(self, *, failed: bool) -> None:
        if self._backend is not None:
            self._backend.close(failed=failed)
        self._backend = self.process_group = None

    def _backend_for(
        self, tensor: Tensor, *, chunked: bool = False
    ) -> GlooCollectives | NcclCollectives | None:
        """None where there is nothing to do."""
        if self.size == 1 or tensor.numel() == 0:
            return None
        if self._backend is None:
            raise ValueError(f"The group of ranks {self.ranks} is closed.")
        if not tensor.is_contiguous():
            raise ValueError(f"A tensor with strides {tensor.stride()} cannot be sent or filled in place.")
        if chunked and (tensor.dim() != 1 or len(tensor) % self.size):
            raise ValueError(f"Shape {tuple(tensor.shape)} is not {self.size} equal, flat chunks.")
        return self._backend


class Groups:
    """Makes groups, and frees them together."""

    def __init__(self, world: World, timeout_seconds: float) -> None:
        self._world = world
        self._timeout_seconds = min(timeout_seconds, FOREVER_SECONDS)
        self._made: list[Group] = []

    def new_group(self, partition: Sequence[Sequence[int]], *, control: bool = False) -> Group:
        """This rank's group among disjoint, ascending sets of ranks. Every rank of the world calls it alike.

        A rank that is in no set gets a group of its own. `control` groups carry CPU tensors.
        """
        rank = self._world.rank
        on_gpu = self._world.device.type == "cuda" and not control
        if on_gpu:
            torch.cuda.empty_cache()  # NCCL cannot take memory from torch's cache.
        mine = Group((rank,), 0)
        for ranks in partition:
            if list(ranks) != sorted(set(ranks)):
                raise ValueError(f"The ranks of a group must ascend, but are {ranks}.")
            if len(ranks) > 1:
                seconds = self._timeout_seconds + (NCCL_MARGIN_SECONDS if on_gpu else 0)
                made = new_process_group(ranks, "nccl" if on_gpu else "gloo", seconds)
                if rank in ranks:
                    mine = Group(ranks, ranks.index(rank), made, on_gpu)
        self._made.append(mine)
        if on_gpu:
            _warm(mine, self._world.device)
        return mine

    def close(self, *, failed: bool = False) -> None:
        """After a failure this waits for nothing, since the other ranks may never finish their part."""
        while self._made:
            self._made.pop().close(failed=failed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(failed=kind is not None)


def _warm(group: Group, device: torch.device) -> None:
    """NCCL connects on first use and blocks until every member does, which could deadlock a schedule."""
    token = torch.zeros(1, device=device)
    group.all_reduce(token).wait()
    torch.cuda.synchronize(device)
