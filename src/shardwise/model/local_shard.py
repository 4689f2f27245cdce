"""The shard of a tensor that one rank stores, and copying between shard and full tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from torch import Tensor

from shardwise.spec.shard import Box, ShardSpec


@dataclass(frozen=True, eq=False)
class LocalShard:
    """The part of a named tensor that this rank stores."""

    name: str
    spec: ShardSpec
    tensor: Tensor
    """A live view of what this rank stores, of shape `spec.shape`."""
    primary: bool
    """True on exactly one of the ranks that hold these elements."""


def shard_views(spec: ShardSpec, shard: Tensor) -> Iterator[tuple[Box, Tensor]]:
    """Each box of the full tensor that `spec` covers, with the view of `shard` that stores it."""
    shard = shard.detach()
    start = 0
    for slab in spec.slabs():
        stop = start + prod(slab.sizes)
        stored = shard if spec.span is None else shard[start:stop].view(slab.sizes)
        for inner, origin in spec.origins(slab):
            yield origin, stored[inner.slices]
        start = stop


def take_shard(spec: ShardSpec, full: Tensor) -> Tensor:
    """A contiguous copy of one shard, which does not keep `full` alive."""
    full = full.detach()
    shard = full.new_empty(spec.shape)
    for box, view in shard_views(spec, shard):
        view.copy_(full[box.slices])
    return shard


def put_shard(spec: ShardSpec, shard: Tensor, full: Tensor) -> None:
    """Writes a shard into its place in `full`."""
    full = full.detach()
    for box, view in shard_views(spec, shard):
        full[box.slices].copy_(view)
