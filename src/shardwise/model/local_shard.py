"""The shard of a tensor that one rank stores, and copying between shard and full tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from torch import Tensor

from shardwise.spec.shard import Box, ShardSpec


@dataclass(frozen=True, eq=False)
class LocalShard:
    name: str
    spec: ShardSpec
    tensor: Tensor
    """A live view of what this rank stores, of shape `piece.shape`."""
    primary: bool
    """True on exactly one of the ranks that hold these elements."""


def shard_views(spec: ShardSpec, part: Tensor) -> Iterator[tuple[Box, Tensor]]:
    """Each box of the whole tensor that `piece` covers, with the view of `part` that stores it."""
    part = part.detach()
    start = 0
    for slab in spec.slabs():
        stop = start + prod(slab.sizes)
        stored = part if spec.span is None else part[start:stop].view(slab.sizes)
        for inner, origin in spec.origins(slab):
            yield origin, stored[inner.slices]
        start = stop


def take_shard(spec: ShardSpec, whole: Tensor) -> Tensor:
    """A contiguous copy of a piece, which does not keep `whole` alive."""
    whole = whole.detach()
    part = whole.new_empty(spec.shape)
    for box, view in shard_views(spec, part):
        view.copy_(whole[box.slices])
    return part


def put_shard(spec: ShardSpec, part: Tensor, whole: Tensor) -> None:
    """Writes a piece into its place in `whole`."""
    whole = whole.detach()
    for box, view in shard_views(spec, part):
        whole[box.slices].copy_(view)
