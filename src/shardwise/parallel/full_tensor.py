"""Putting full tensors together from the shards that the ranks hold."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.model.local_shard import LocalShard, put_shard
from shardwise.parallel.context import ParallelContext
from shardwise.spec.shard import ShardSpec


class _RemoteShard(NamedTuple):
    rank: int
    spec: ShardSpec
    dtype: torch.dtype
    primary: bool


class ShardedTensors:
    """Named tensors whose shards lie on any ranks. All ranks build it, and ask for the same ones in order.

    A collective's timeout runs from when it is queued. So on GPUs, and wherever a rank may be slow between
    tensors, the ranks meet on the host before each one.
    """

    def __init__(self, label: str, context: ParallelContext, shards: Iterable[LocalShard]) -> None:
        self._label, self._context = label, context
        self._local = {shard.name: shard for shard in shards}
        rank = context.world.rank
        mine = {
            name: _RemoteShard(rank, x.spec, x.tensor.dtype, x.primary) for name, x in self._local.items()
        }
        self._shards: dict[str, list[_RemoteShard]] = defaultdict(list)
        for of_rank in context.world.all_gather_object(label, mine):
            for name, shard in of_rank.items():
                self._shards[name].append(shard)

    @property
    def names(self) -> list[str]:
        return list(self._shards)

    def full_tensor(
        self, name: str, ranks: range, *, last_use: bool = False, slow: bool = False
    ) -> Tensor | None:
        """The tensor on `ranks`, and None on the others. A rank that holds all of it gets no copy.

        `last_use` lets go of this rank's shard. `slow` says that a rank may still be writing the last one.
        """
        context, mine = self._context, (self._local.pop if last_use else self._local.get)(name, None)
        is_wanted = context.world.rank in ranks
        full = mine.tensor.detach() if mine is not None and mine.spec.is_whole else None
        if {shard.rank for shard in self._shards[name] if shard.spec.is_whole}.issuperset(ranks):
            return full if is_wanted else None
        is_lacking = is_wanted and full is None
        to_idle = len(ranks) > len(context.working_ranks)
        own = mine.tensor.detach().to(context.device).contiguous() if mine and mine.primary else None
        if context.device.type == "cuda":
            torch.cuda.synchronize(context.device)
        if slow or context.device.type == "cuda":
            context.world.barrier(f"{self._label} (to gather a tensor)")
        for shard in (shard for shard in self._shards[name] if shard.primary):
            if own is not None and shard.rank == context.world.rank:
                part = own
            else:
                part = torch.empty(shard.spec.shape, dtype=shard.dtype, device=context.device)
            context.broadcast(part, shard.rank, to_idle=to_idle)
            if is_lacking and shard.spec.is_whole:
                full = part
            elif is_lacking:
                full = part.new_empty(shard.spec.full_shape) if full is None else full
                put_shard(shard.spec, part, full)
        return full if is_wanted else None
