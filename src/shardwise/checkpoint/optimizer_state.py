"""An optimizer's state by weight name, whichever parts of the weights a rank optimizes."""

from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint.manifest import Entry
from shardwise.checkpoint.names import listing, plain_name
from shardwise.checkpoint.plain_data import encode
from shardwise.checkpoint.raw import DTYPES
from shardwise.engine.state import TrainingState
from shardwise.model.local_shard import LocalShard
from shardwise.model.optimizer import is_per_element, state_device
from shardwise.model.placeholders import placeholder
from shardwise.spec.shard import ShardSpec

# These say how this process runs the update, not what the update is.
_LOCAL_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def split_state(state: TrainingState, scalars: set[str]) -> tuple[list[LocalShard], dict[str, Any]]:
    """The tensors that this rank stores, and for each weight the rest of its state."""
    tensors: list[LocalShard] = []
    notes: dict[str, Any] = {}
    for shard in state.optimized:
        name, entries = plain_name(shard.name), state.optimizer.state.get(shard.tensor)
        is_idle_holder = not shard.tensor.numel() and 0 not in shard.spec.full_shape
        if not entries or not shard.primary or is_idle_holder:
            continue
        note = notes[name] = {"per_element": [], "whole": [], "other": {}}
        for key, value in entries.items():
            if is_per_element(key, value, shard.tensor.shape, scalars):
                note["per_element"].append(key)
                tensors.append(LocalShard(_key(name, key), shard.spec, value, True))
            elif isinstance(value, Tensor) and value.ndim:
                note["whole"].append(key)
                tensors.append(LocalShard(_key(name, key), ShardSpec(tuple(value.shape)), value, True))
            else:
                note["other"][key] = value.cpu() if isinstance(value, Tensor) else value
        encode(note, f"the optimizer's state of {name}")  # Refused here, before it is sent anywhere.
    return tensors, notes


def describe(state: TrainingState, notes: dict[str, Any]) -> dict[str, Any]:
    return {
        "class": type(state.optimizer).__name__,
        "group_of": _group_of(state),
        "groups": [
            {key: value for key, value in group.items() if key not in _LOCAL_SETTINGS}
            for group in state.optimizer.param_groups
        ],
        "state": notes,
    }


def mismatch(state: TrainingState, saved: dict[str, Any]) -> str | None:
    """Why this optimizer cannot go on from the saved one."""
    kind, groups = type(state.optimizer).__name__, len(state.optimizer.param_groups)
    if saved["class"] != kind:
        return f"its optimizer is {saved['class']}, not {kind}"
    if len(saved["groups"]) != groups:
        return f"its optimizer has {len(saved['groups'])} parameter groups, not {groups}"
    moved = sorted({name for name, _ in saved["group_of"].items() ^ _group_of(state).items()})
    if moved:
        return f"its optimizer has other parameters in its groups ({listing(moved)})"
    return None


def outline_state(state: TrainingState, saved: dict[str, Any], stored: dict[str, Entry]) -> list[LocalShard]:
    """What `restore` will return, as placeholders that take no memory."""
    return [part for shard in state.optimized for part in _outlines(shard, saved, stored).values()]


def restore(state: TrainingState, saved: dict[str, Any], stored: dict[str, Entry]) -> list[LocalShard]:
    """Restores settings and small values. Returns the state's tensors, which are still to be filled."""
    optimizer = state.optimizer
    optimizer.state.clear()
    for group, settings in zip(optimizer.param_groups, saved["groups"], strict=True):
        for key, value in settings.items():
            if isinstance(group.get(key), Tensor):  # A compiled or captured step holds on to it.
                group[key].copy_(torch.as_tensor(value))
            else:
                group[key] = value
    unfilled = []
    for shard in state.optimized:
        note = saved["state"].get(plain_name(shard.name))
        if note is None:
            continue
        group, entries = optimizer.param_groups[state.group_of[shard.name]], optimizer.state[shard.tensor]
        for key, value in note["other"].items():
            device = state_device(group, key, shard.tensor)
            entries[key] = value.to(device, copy=True) if isinstance(value, Tensor) else value
        for key, outline in _outlines(shard, saved, stored).items():
            is_like_weight = outline.spec is shard.spec  # A fused update needs the weight's strides.
            like = shard.tensor if is_like_weight else outline.tensor
            entries[key] = torch.empty_like(like, dtype=outline.tensor.dtype, requires_grad=False)
            unfilled.append(LocalShard(outline.name, outline.spec, entries[key], shard.primary))
    return unfilled


def _outlines(shard: LocalShard, saved: dict[str, Any], stored: dict[str, Entry]) -> dict[str, LocalShard]:
    name = plain_name(shard.name)
    note = saved["state"].get(name, {"per_element": [], "whole": []})
    outlines = {}
    for key in (*note["per_element"], *note["whole"]):
        entry = stored[_key(name, key)]
        spec = shard.spec if key in note["per_element"] else ShardSpec(tuple(entry.shape))
        # State follows its weight into another precision, as in torch's load_state_dict.
        dtype = shard.tensor.dtype if entry.dtype == stored[f"model.{name}"].dtype else DTYPES[entry.dtype]
        tensor = placeholder(spec.shape, dtype, shard.tensor.device)
        outlines[key] = LocalShard(_key(name, key), spec, tensor, shard.primary)
    return outlines


def _group_of(state: TrainingState) -> dict[str, int]:
    return {plain_name(name): group for name, group in state.group_of.items()}


def _key(name: str, key: str) -> str:
    return f"optimizer.{name}.{key}"
