"""Putting whole tensors together from the pieces that the ranks hold."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.model.local_shard import LocalShard, put_shard
from shardwise.parallel.context import ParallelContext
from shardwise.spec.shard import ShardSpec


class _Offer(NamedTuple):
    rank: int
    spec: ShardSpec
    dtype: torch.dtype
    primary: bool


class ShardedTensors:
    """All ranks build it, and then ask for the same tensors in the same order.

    A collective's timeout runs from when it is queued. So the ranks meet on the host before each tensor, and
    none queues its part while another is still writing the last one to a disk.
    """

    def __init__(self, label: str, context: ParallelContext, shards: Iterable[LocalShard]) -> None:
        self._label, self._context = label, context
        self._mine = {shard.name: shard for shard in shards}
        rank = context.world.rank
        mine = {name: _Offer(rank, x.spec, x.tensor.dtype, x.primary) for name, x in self._mine.items()}
        self._offers: dict[str, list[_Offer]] = defaultdict(list)
        for offers in context.world.all_gather_object(label, mine):
            for name, offer in offers.items():
                self._offers[name].append(offer)

    @property
    def names(self) -> list[str]:
        return list(self._offers)

    def is_whole_on(self, name: str, ranks: range) -> bool:
        return {offer.rank for offer in self._offers[name] if offer.spec.is_whole}.issuperset(ranks)

    def whole(self, name: str, ranks: range, *, last_use: bool = False) -> Tensor | None:
        """The tensor on `ranks`, and None on the others. A rank that holds it whole gets no copy."""
        context, mine = self._context, (self._mine.pop if last_use else self._mine.get)(name, None)
        is_wanted = context.world.rank in ranks
        whole = mine.tensor.detach() if mine is not None and mine.spec.is_whole else None
        if self.is_whole_on(name, ranks):
            return whole if is_wanted else None
        is_lacking = is_wanted and whole is None
        to_idle = len(ranks) > len(context.working_ranks)
        own = (
            mine.tensor.detach().to(context.device).contiguous()
            if mine is not None and mine.primary
            else None
        )
        if context.device.type == "cuda":
            torch.cuda.synchronize(context.device)
        context.world.barrier(f"{self._label} (to gather a tensor)")
        for offer in (offer for offer in self._offers[name] if offer.primary):
            if own is not None and offer.rank == context.world.rank:
                part = own
            else:
                part = torch.empty(offer.spec.shape, dtype=offer.dtype, device=context.device)
            context.broadcast(part, offer.rank, to_idle=to_idle)
            if is_lacking and offer.spec.is_whole:
                whole = part
            elif is_lacking:
                whole = part.new_empty(offer.spec.full_shape) if whole is None else whole
                put_shard(offer.spec, part, whole)
        return whole if is_wanted else None
