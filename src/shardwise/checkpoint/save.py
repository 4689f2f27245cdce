"""Saving the training state: each rank writes its own shards, and replicas share the writing."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from shardwise.checkpoint import optimizer_state, staging
from shardwise.checkpoint.export import packaging_of
from shardwise.checkpoint.manifest import Manifest, TensorEntry
from shardwise.checkpoint.plain_data import encode
from shardwise.checkpoint.safetensors_file import BLOCK_BYTES
from shardwise.checkpoint.state import describe_scheduler, save_rng_state, tensor_shards
from shardwise.checkpoint.storage import chunk_metadata, write_chunks
from shardwise.distributed.world import FOREVER_SECONDS, World
from shardwise.engine.state import TrainingState
from shardwise.errors import CheckpointError, RankError
from shardwise.model.local_shard import LocalShard, shard_views
from shardwise.model.optimizer import scalar_state_keys
from shardwise.spec.shard import Box, ShardSpec

_Key = tuple[str, str, ShardSpec]
"""A section of the state, a parameter's name, and a shard of it."""


def save_state(path: str | os.PathLike[str], state: TrainingState, world: World, extra: Any = None) -> None:
    """Writes a checkpoint with rank 0's `extra`. All ranks call it. `path` holds the old state or the new."""
    paths = world.all_gather_object("save", os.fspath(path))
    if len(set(paths)) > 1:
        raise RankError(
            f"The ranks are saving to different folders: {sorted(set(paths))}. Give all the same."
        )
    save = _Save(staging.resolved(path), _balance_writers(state, world), world)
    scalars = set().union(*world.all_gather_object("save", scalar_state_keys(state.optimizer)))
    local_plans = world.run_on_all("save", lambda: save.plan_locally(scalars))
    try:
        data_folder, plans = world.run_on_rank0("save", lambda: save.begin(local_plans, extra))
        with world.timeout(FOREVER_SECONDS):  # A slow disk is no hang.
            entries = world.run_on_all("save", lambda: save.write(data_folder, plans[world.rank]))
        world.run_on_rank0("save", lambda: save.commit(data_folder, entries))
    finally:
        save.clean_up()


class _LocalPlan(NamedTuple):
    """What one rank has to save."""

    tensors: SavePlan
    optimizer_records: dict[str, Any]
    rng_state: dict[str, Any]


class _Save:
    """The phases of one save, with a collective after each. Only rank 0 runs `begin` and `commit`."""

    def __init__(self, path: Path, state: TrainingState, world: World) -> None:
        self._path = path
        self._state = state
        self._world = world
        self._stage: Path | None = None

    def plan_locally(self, scalars: set[str]) -> _LocalPlan:
        state = self._state
        optimizer_tensors, records = optimizer_state.split_state(state, scalars)
        self._planner = _ShardSavePlanner(tensor_shards(state) + optimizer_tensors)
        return _LocalPlan(
            tensors=self._planner.create_local_plan(),
            optimizer_records=records,
            rng_state=save_rng_state(self._world.device),
        )

    def begin(self, local_plans: list[_LocalPlan], extra: Any) -> tuple[Path, list[SavePlan]]:
        """Checks that all can be saved, and makes the folder. Returns it, and what each rank writes there."""
        state = self._state
        plans, metadata = self._planner.create_global_plan([each.tensors for each in local_plans])
        records = {name: record for each in local_plans for name, record in each.optimizer_records.items()}
        values = {
            "extra": extra,
            "progress": state.progress,
            "optimizer": optimizer_state.describe(state, records),
            "scheduler": describe_scheduler(state.scheduler),
            "generators": [each.rng_state for each in local_plans],
        }
        self._values = {name: encode(value, name) for name, value in values.items()}
        self._packaging = packaging_of(state.model)
        for name in self._packaging.names.values():
            if f"model.{name}" not in metadata.state_dict_metadata:
                raise CheckpointError(f"Cannot save {self._path}: no rank holds {name}.")
        with staging.writing(self._path):
            data_folder = staging.begin_checkpoint(self._path)
        self._stage = data_folder.parent
        return data_folder, plans

    def write(self, data_folder: Path, plan: SavePlan) -> dict[str, TensorEntry]:
        if not plan.items:
            return {}
        with staging.writing(self._path):
            return write_chunks(data_folder, self._world.rank, plan, self._planner)

    def commit(self, data_folder: Path, entries_by_rank: list[dict[str, TensorEntry]]) -> None:
        tensors: dict[str, TensorEntry] = {}
        for entries in entries_by_rank:
            for key, entry in entries.items():
                tensors.setdefault(key, entry._replace(chunks=[])).chunks.extend(entry.chunks)
        manifest = Manifest(
            data_folder=data_folder.name, tensors=tensors, packaging=self._packaging, values=self._values
        )
        with staging.writing(self._path):
            staging.commit_checkpoint(data_folder.parent, self._path, manifest, self._state.plan)
        self.clean_up()  # Before any rank goes on, and perhaps copies the folder.

    def clean_up(self) -> None:
        if self._stage is not None:
            staging.clean_checkpoint(self._stage, self._path)
            self._stage = None


def _balance_writers(state: TrainingState, world: World) -> TrainingState:
    """The same state, in which `primary` has moved to the holder that has least to write."""
    sections = {"parameters": state.parameters, "optimized": state.optimized, "average": state.average or []}
    here = {
        (name, shard.name, shard.spec): shard.primary for name, shards in sections.items() for shard in shards
    }
    writers = _choose_writers(world.all_gather_object("save", here))

    def assigned(section: str) -> list[LocalShard]:
        return [
            replace(shard, primary=writers.get((section, shard.name, shard.spec)) == world.rank)
            for shard in sections[section]
        ]

    return replace(
        state, parameters=assigned("parameters"), optimized=assigned("optimized"), average=assigned("average")
    )


def _choose_writers(by_rank: list[dict[_Key, bool]]) -> dict[_Key, int]:
    holders: dict[_Key, list[int]] = defaultdict(list)
    for rank, keys in enumerate(by_rank):
        for key in keys:
            holders[key].append(rank)
    # Only the primary shards are sure to cover each tensor once.
    needed = [key for keys in by_rank for key, is_primary in keys.items() if is_primary]
    numels = [0] * len(by_rank)
    writers = {}
    for key in sorted(needed, key=lambda key: (len(holders[key]), -prod(key[2].shape))):
        writers[key] = min(holders[key], key=numels.__getitem__)
        numels[writers[key]] += prod(key[2].shape)
    return writers


class _ShardSavePlanner(DefaultSavePlanner):
    """Offers this rank's primary shards to torch.distributed.checkpoint, as boxes of the full tensors.

    torch's global plan then drops duplicates, and checks that the ranks' boxes tile each tensor.
    """

    def __init__(self, shards: list[LocalShard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._views: dict[MetadataIndex, Tensor] = {}
        self._items = []
        for shard in (shard for shard in shards if shard.primary):
            shape = torch.Size(shard.spec.full_shape)
            for box, view in _chunks(shard):
                index = MetadataIndex(shard.name, box.offsets)
                data = TensorWriteData(chunk_metadata(box), TensorProperties(view.dtype), shape)
                self._items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                self._views[index] = view

    def create_local_plan(self) -> SavePlan:
        return SavePlan(self._items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._views[index]


def _chunks(shard: LocalShard) -> Iterator[tuple[Box, Tensor]]:
    """The shard's boxes, cut small so that a reader that wants a part of one reads little else."""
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
