"""Saving the training state: each rank writes its own shards, and replicas share the writing."""

import os
from collections import defaultdict
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from shardwise.checkpoint import folder, optimizer_state, staging
from shardwise.checkpoint.manifest import Entry, Manifest
from shardwise.checkpoint.packaging import packaging_of
from shardwise.checkpoint.plain_data import encode
from shardwise.checkpoint.planners import ShardSavePlanner, keyed
from shardwise.checkpoint.state import capture_generators, describe_scheduler
from shardwise.checkpoint.storage import write_chunks
from shardwise.distributed.world import FOREVER_SECONDS, World
from shardwise.engine.state import TrainingState
from shardwise.errors import CheckpointError, RankError
from shardwise.model.local_shard import LocalShard
from shardwise.model.optimizer import scalar_state_keys
from shardwise.spec.shard import ShardSpec

_Key = tuple[str, str, ShardSpec]
"""A section of the state, a weight's name, and a part of it."""


def spread_writing(state: TrainingState, world: World) -> TrainingState:
    """The same state, in which `primary` has moved to the holder that has least to write."""
    sections = {"weights": state.parameters, "optimized": state.optimized, "average": state.average or []}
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
        state, parameters=assigned("weights"), optimized=assigned("optimized"), average=assigned("average")
    )


def _choose_writers(by_rank: list[dict[_Key, bool]]) -> dict[_Key, int]:
    holders: dict[_Key, list[int]] = defaultdict(list)
    for rank, keys in enumerate(by_rank):
        for key in keys:
            holders[key].append(rank)
    # Only the primary pieces are sure to cover each tensor once.
    needed = [key for keys in by_rank for key, is_primary in keys.items() if is_primary]
    items = [0] * len(by_rank)
    writers = {}
    for key in sorted(needed, key=lambda key: (len(holders[key]), -prod(key[2].shape))):
        writers[key] = min(holders[key], key=items.__getitem__)
        items[writers[key]] += prod(key[2].shape)
    return writers


def save_state(path: str | os.PathLike[str], state: TrainingState, world: World, extra: Any = None) -> None:
    """All ranks call it. Rank 0's `extra` is saved. `path` always holds the old state or the new."""
    paths = world.all_gather_object("save", os.fspath(path))
    if len(set(paths)) > 1:
        raise RankError(
            f"The ranks are saving to different folders: {sorted(set(paths))}. Give all the same."
        )
    save = _Save(staging.resolved(path), spread_writing(state, world), world)
    scalars = set().union(*world.all_gather_object("save", scalar_state_keys(state.optimizer)))
    offers = world.run_on_all("save", lambda: save.offer(scalars))
    try:
        data_folder, plans = world.run_on_rank0("save", lambda: save.begin(offers, extra))
        with world.timeout(FOREVER_SECONDS):  # A slow disk is no hang.
            entries = world.run_on_all("save", lambda: save.write(data_folder, plans[world.rank]))
        world.run_on_rank0("save", lambda: save.commit(data_folder, entries))
    finally:
        save.tidy()


class _Save:
    """The phases of one save, between which the ranks talk. `begin` and `commit` are rank 0's."""

    def __init__(self, path: Path, state: TrainingState, world: World) -> None:
        self._path = path
        self._state = state
        self._world = world
        self._stage: Path | None = None

    def offer(self, scalars: set[str]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        state = self._state
        optimizer_tensors, notes = optimizer_state.split_state(state, scalars)
        shards = keyed("model", state.parameters + state.buffers) + keyed("average", state.average or [])
        self._planner = ShardSavePlanner(shards + optimizer_tensors)
        return self._planner.create_local_plan(), notes, capture_generators(self._world.device)

    def begin(self, offers: list[Any], extra: Any) -> tuple[Path, list[Any]]:
        state = self._state
        local_plans, notes_by_rank, generators = zip(*offers, strict=True)
        plans, metadata = self._planner.create_global_plan(list(local_plans))
        notes = {name: note for rank_notes in notes_by_rank for name, note in rank_notes.items()}
        values = {
            "extra": extra,
            "progress": state.progress,
            "optimizer": optimizer_state.describe(state, notes),
            "scheduler": describe_scheduler(state.scheduler),
            "generators": list(generators),
        }
        self._values = {name: encode(value, name) for name, value in values.items()}
        self._packaging = packaging_of(state.model)
        for name in self._packaging.names.values():
            if f"model.{name}" not in metadata.state_dict_metadata:
                raise CheckpointError(f"Cannot save {self._path}: no rank holds {name}.")
        with staging.writing(self._path):
            data_folder = folder.begin(self._path)
        self._stage = data_folder.parent
        return data_folder, plans

    def write(self, data_folder: Path, plan: Any) -> dict[str, Entry]:
        if not plan.items:
            return {}
        with staging.writing(self._path):
            return write_chunks(data_folder, self._world.rank, plan, self._planner)

    def commit(self, data_folder: Path, entries_by_rank: list[dict[str, Entry]]) -> None:
        tensors: dict[str, Entry] = {}
        for entries in entries_by_rank:
            for key, entry in entries.items():
                tensors.setdefault(key, entry._replace(chunks=[])).chunks.extend(entry.chunks)
        manifest = Manifest(data_folder.name, tensors, self._packaging, self._values)
        with staging.writing(self._path):
            folder.commit(data_folder.parent, self._path, manifest, self._state.plan)
        self.tidy()  # Before any rank goes on, and perhaps copies the folder.

    def tidy(self) -> None:
        if self._stage is not None:
            folder.tidy(self._stage, self._path)
            self._stage = None
