"""Showing the pieces that a rank holds to torch.distributed.checkpoint, which thinks in boxes."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardwise.checkpoint.names import plain_name
from shardwise.checkpoint.raw import BLOCK_BYTES
from shardwise.model.local_shard import LocalShard, shard_views
from shardwise.spec.shard import Box


def keyed(section: str, shards: list[LocalShard]) -> list[LocalShard]:
    """The same pieces, named as a checkpoint names them."""
    return [replace(shard, name=f"{section}.{plain_name(shard.name)}") for shard in shards]


class ShardSavePlanner(DefaultSavePlanner):
    """torch's global plan then drops duplicates, and checks that the ranks' boxes tile each tensor."""

    def __init__(self, shards: list[LocalShard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._views: dict[MetadataIndex, Tensor] = {}
        self._items = []
        for shard in (shard for shard in shards if shard.primary):
            shape = torch.Size(shard.spec.full_shape)
            for box, view in _chunks(shard):
                index = MetadataIndex(shard.name, box.offsets)
                data = TensorWriteData(_described(box), TensorProperties(view.dtype), shape)
                self._items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                self._views[index] = view

    def create_local_plan(self) -> SavePlan:
        return SavePlan(self._items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._views[index]


class ShardLoadPlanner(DefaultLoadPlanner):
    """torch works out which stored boxes overlap which of this rank's."""

    def __init__(self, shards: list[LocalShard], metadata: Metadata) -> None:
        super().__init__(flatten_state_dict=False)
        self._stored = metadata.state_dict_metadata
        self._boxes: dict[str, list[tuple[Box, Tensor]]] = {}
        for shard in shards:
            self._boxes.setdefault(shard.name, []).extend(shard_views(shard.spec, shard.tensor))

    def create_local_plan(self) -> LoadPlan:
        items = []
        for key, boxes in self._boxes.items():
            stored = self._stored[key]
            assert isinstance(stored, TensorStorageMetadata)
            items += create_read_items_for_chunk_list(key, stored, [_described(box) for box, _ in boxes])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        assert index.index is not None
        return self._boxes[index.fqn][index.index][1]


def _chunks(shard: LocalShard) -> Iterator[tuple[Box, Tensor]]:
    """The piece's boxes, cut small so that a reader who wants a part of one reads little else."""
    shape = shard.spec.full_shape
    if prod(shape) == 0:
        yield Box((0,) * len(shape), shape), shard.tensor.new_empty(shape)
    for box, view in shard_views(shard.spec, shard.tensor):
        if view.nbytes <= BLOCK_BYTES:
            yield box, view
            continue
        dim = next(dim for dim, size in enumerate(box.sizes) if size > 1)
        step = max(1, BLOCK_BYTES * box.sizes[dim] // view.nbytes)
        for number, part in enumerate(view.split(step, dim)):
            offsets = (*box.offsets[:dim], box.offsets[dim] + number * step, *box.offsets[dim + 1 :])
            yield Box(offsets, tuple(part.shape)), part


def _described(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
