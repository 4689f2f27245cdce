"""Pointing the user's optimizer at this rank's part of the weights, and back again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.errors import InputError
from shardwise.model.local_shard import LocalShard, take_shard
from shardwise.model.optimizer import is_per_element, scalar_state_keys, state_device
from shardwise.parallel.context import ParallelContext
from shardwise.parallel.full_tensor import ShardedTensors
from shardwise.parallel.parameters import Parameters
from shardwise.spec.shard import ShardSpec


class _Entries(NamedTuple):
    """One weight's state, without its large tensors."""

    per_element: list[str]
    unfilled: list[str]
    """Made on the meta device, as Adagrad does for an empty model."""
    others: dict[str, Any]


class ShardedOptimizer:
    def __init__(self, optimizer: Optimizer, parameters: Parameters, context: ParallelContext) -> None:
        self._optimizer = optimizer
        self._context = context
        names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.by_name.items()}
        self._groups = [dict(group, params=list(group["params"])) for group in optimizer.param_groups]
        self._names = [[names[parameter] for parameter in group["params"]] for group in self._groups]
        self.group_of = {name: number for number, group in enumerate(self._names) for name in group}
        self._wholes = [
            LocalShard(
                name,
                ShardSpec(parameters.given[name].shape),
                parameters.by_name[name],
                context.world.rank == 0,
            )
            for name in self.group_of
            if parameters.by_name[name].requires_grad
        ]
        self.parts = parameters.optimized()
        if context.world.rank > 0:
            for shard in self._wholes:
                optimizer.state.pop(shard.tensor, None)
        self._move_state("Trainer", self._wholes, self.parts, context.working_ranks)
        self._point_at({shard.name: shard.tensor for shard in self.parts})
        self._sizes = self._group_sizes()

    def check_unchanged(self) -> None:
        if self._group_sizes() != self._sizes:
            raise InputError(
                "The optimizer's parameters have changed since the trainer was built. "
                "Call trainer.close(), change them, and build another Trainer."
            )

    def whole_state_bytes(self) -> int:
        """Of the weights that this rank answers for."""
        states = (self._optimizer.state.get(shard.tensor, {}) for shard in self.parts if shard.primary)
        return sum(each.nbytes for state in states for each in state.values() if isinstance(each, Tensor))

    def gather_state(self) -> None:
        self._move_state("close", self.parts, self._wholes, self._context.all_ranks)
        self.parts = self._wholes

    def close(self) -> None:
        """State that covers only a part of a weight is dropped."""
        scalars = scalar_state_keys(self._optimizer)
        wholes = {shard.name: shard for shard in self._wholes}
        for shard in self.parts:
            state = self._optimizer.state.pop(shard.tensor, None)
            if state is not None and shard.spec.is_whole:
                whole = wholes[shard.name]
                if whole.tensor is not shard.tensor:  # It was the state of a master.
                    shaped = (x for x in state if is_per_element(x, state[x], shard.spec.shape, scalars))
                    state |= {key: _shaped_like(whole, state[key]) for key in shaped}
                self._optimizer.state[whole.tensor] = state
        for group, given in zip(self._optimizer.param_groups, self._groups, strict=False):
            for key in given.keys() & {"params", "param_names"}:
                group[key] = given[key]
            for parameter in group["params"]:
                state = self._optimizer.state.get(parameter, {})
                if isinstance(state.get("step"), Tensor):
                    state["step"] = state["step"].to(state_device(group, "step", parameter))

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._optimizer.param_groups]

    def _point_at(self, tensors: dict[str, Tensor]) -> None:
        for group, names in zip(self._optimizer.param_groups, self._names, strict=True):
            kept = [place for place, name in enumerate(names) if name in tensors]
            group["params"] = [tensors[names[place]] for place in kept]
            if "param_names" in group:
                group["param_names"] = [group["param_names"][place] for place in kept]

    def _move_state(
        self, label: str, sources: list[LocalShard], targets: list[LocalShard], ranks: range
    ) -> None:
        entries, assembly = self._take_state(label, sources)
        wanted = {shard.name: shard for shard in targets}
        for name, (per_element, unfilled, others) in entries.items():
            target, group = wanted.get(name), self._optimizer.param_groups[self.group_of[name]]
            for key in per_element:
                whole = assembly.whole(f"{name}/{key}", ranks, last_use=True)
                if target is not None and whole is not None:
                    self._optimizer.state[target.tensor][key] = _shaped_like(target, whole)
            if target is not None:
                state = self._optimizer.state[target.tensor]
                for key in unfilled:
                    state[key] = torch.full_like(target.tensor, group.get("initial_accumulator_value", 0))
                for key, value in others.items():
                    device = state_device(group, key, target.tensor)
                    state[key] = value.to(device, copy=True) if isinstance(value, Tensor) else value

    def _take_state(
        self, label: str, sources: list[LocalShard]
    ) -> tuple[dict[str, _Entries], ShardedTensors]:
        scalars = scalar_state_keys(self._optimizer)
        mine: dict[str, _Entries] = {}
        tensors: list[LocalShard] = []
        for shard in sources:
            entries = _Entries([], [], {})
            for key, value in self._optimizer.state.pop(shard.tensor, {}).items():
                if not is_per_element(key, value, shard.spec.shape, scalars):
                    entries.others[key] = value.cpu() if isinstance(value, Tensor) else value
                elif value.is_meta:
                    entries.unfilled.append(key)
                else:
                    entries.per_element.append(key)
                    tensors.append(LocalShard(f"{shard.name}/{key}", shard.spec, value, shard.primary))
            if shard.primary and any(entries):
                mine[shard.name] = entries
        everyone = self._context.world.all_gather_object(label, mine)
        return {name: x for each in everyone for name, x in each.items()}, ShardedTensors(
            label, self._context, tensors
        )


def _shaped_like(target: LocalShard, whole: Tensor) -> Tensor:
    """A fused update needs the weight's own strides."""
    part, parameter = whole if target.spec.is_whole else take_shard(target.spec, whole), target.tensor
    dtype = parameter.dtype if part.is_floating_point() else part.dtype
    if (part.stride(), part.device, part.dtype) == (parameter.stride(), parameter.device, dtype):
        return part
    return torch.empty_like(parameter, dtype=dtype).copy_(part)
