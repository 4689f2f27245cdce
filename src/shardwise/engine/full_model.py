"""The whole model, for the calls that need it: to copy, to lend, or to give back."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor

from shardwise.engine.engine import Engine
from shardwise.errors import InputError, NoFitError
from shardwise.model.local_shard import LocalShard, take_shard
from shardwise.model.patching import modes_kept
from shardwise.parallel.full_tensor import ShardedTensors
from shardwise.spec.plan import MemorySplit
from shardwise.spec.quantities import format_bytes

_MAIN = range(1)


class FullModel:
    """All ranks build one for each call that needs it, and use it alike."""

    def __init__(self, label: str, engine: Engine, *, ema: bool = False, rounded: bool = False) -> None:
        """With `ema` it is the moving average. With `rounded`, what forward sees and not the masters."""
        self._label = label
        self._engine = engine
        self._context = engine.context
        self._parameters = engine.parameters
        self._shards = {
            x.name: x for x in (engine.parameters.computed_with if rounded else engine.parameters.shards)()
        }
        given_types = {name: spec.dtype for name, spec in engine.parameters.given.items()}
        self._types = engine.parameters.compute_types if rounded else given_types
        self._copies = engine.parameters.computed_with() if engine.parameters.has_masters else []
        if ema:
            if engine.updater.average is None:
                raise InputError("This trainer keeps no moving average. Build it with ema=0.999, say.")
            trained = {
                x.name for each in engine.parameters.buckets if each.kind.trainable for x in each.infos
            }
            self._shards = {name: shard for name, shard in self._shards.items() if name not in trained}
            self._shards |= {shard.name: shard for shard in engine.updater.average}
            self._copies = []
        self.assembly = ShardedTensors(label, engine.context, self._shards.values())
        self._buffers = engine.buffers.shards(label)

    def tensors_on_main(self) -> Iterator[tuple[str, Tensor]]:
        """One at a time. The other ranks get none, but must run it to its end."""
        for name, dtype in self._parameters.master_types.items():
            if (whole := self.assembly.whole(name, _MAIN)) is not None:
                yield name, whole.to("cpu", dtype)
            del whole
        if self._context.world.rank == 0:
            yield from ((shard.name, shard.tensor.cpu()) for shard in self._buffers)

    def state_dict(self, *, main_only: bool) -> dict[str, Any]:
        ranks = _MAIN if main_only else self._context.all_ranks
        copies: dict[Tensor, Tensor] = {}
        for name, parameter in self._parameters.by_name.items():
            if (whole := self.assembly.whole(name, ranks)) is not None:
                is_live = name in self._shards and self._shards[name].spec.is_whole
                copies[parameter] = whole.to("cpu", copy=is_live)
        if self._context.world.rank not in ranks:
            return {}
        with self._engine.ownership.inside():
            state = self._engine.workload.model.state_dict(keep_vars=True)
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = copies[value] if value in copies else value.detach().to("cpu", copy=True)
            else:
                state[key] = copy.deepcopy(value)
        return state

    def shortage_bytes(self, ranks: range, *, beside_activations: bool) -> int:
        """By how much the fullest of `ranks` would overflow with every weight. Zero if they all have room."""
        lacking = self._lacking_bytes() if self._context.world.rank in ranks else 0
        memory = self._memory()
        resident = (
            0
            if self._context.is_idle
            else memory.weight_bytes + memory.gradient_bytes + memory.optimizer_bytes
        )
        return self._worst_shortage(lacking, resident + memory.activation_bytes * beside_activations)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Inside, the layers are not split, and each weight is whole or a placeholder."""
        parameters = self._parameters
        with ExitStack() as undo:
            undo.enter_context(self._engine.patches.removed())
            for name, parameter in parameters.by_name.items():
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                undo.callback(parameters.set, name, parameter.data)
                shard = self._shards.get(name)
                parameters.set(name, shard.tensor if shard and shard.spec.is_whole else None)
                parameter.requires_grad_(False)
            yield

    def page_in(self, ranks: range) -> None:
        """Inside `opened`."""
        for name, dtype in self._types.items():
            if (whole := self.assembly.whole(name, ranks)) is not None:
                self._parameters.set(name, whole.to(dtype))

    def absent(self) -> dict[Tensor, str]:
        whole = {name for name, shard in self._shards.items() if shard.spec.is_whole}
        return {parameter: name for name, parameter in self._parameters.by_name.items() if name not in whole}

    @contextmanager
    def lent(self) -> Iterator[None]:
        """What the script writes to the weights stays, under every layout."""
        if shortage := self.shortage_bytes(self._context.all_ranks, beside_activations=False):
            raise NoFitError(
                f"The whole model does not fit on each device beside the training state: it is "
                f"{format_bytes(shortage)} over. Use trainer.predict or evaluate, which need no such room, "
                "or export it."
            )
        with self.opened(), self._engine.ownership.lent():
            self.page_in(self._context.all_ranks)
            with modes_kept(self._engine.workload.model):  # A change of mode may write weights.
                yield
            for shard in (*self._shards.values(), *self._copies):
                _write_back(shard, self._parameters.by_name[shard.name].data)

    def restore(self) -> None:
        """Closes the engine, and leaves the plain model and optimizer on every rank."""
        engine, context = self._engine, self._context
        state_bytes = sum(context.world.all_gather_object(self._label, engine.optimizer.whole_state_bytes()))
        lacks_state = (
            context.is_idle or len(self._shards) < len(self._parameters.by_name) or context.layout.zero
        )
        lacking = self._lacking_bytes()
        resident = 0 if context.is_idle else self._memory().weight_bytes
        if shortage := self._worst_shortage(lacking + state_bytes if lacking or lacks_state else 0, resident):
            raise NoFitError(
                f"The whole model and its optimizer do not fit on each device: they are "
                f"{format_bytes(shortage)} over. Call export() or save(), and then close(restore=False)."
            )
        with engine.in_collectives():
            engine.close(lambda name: self.assembly.whole(name, context.all_ranks))

    def _lacking_bytes(self) -> int:
        """Of the weights that are not here whole, or only in a narrower type."""
        here = {name: shard.tensor.nbytes for name, shard in self._shards.items() if shard.spec.is_whole}
        wanted = {
            name: prod(x.shape) * self._types[name].itemsize for name, x in self._parameters.given.items()
        }
        return sum(size for name, size in wanted.items() if size > here.get(name, 0))

    def _memory(self) -> MemorySplit:
        return self._context.plan.memory[self._context.coordinate.pp]

    def _worst_shortage(self, lacking_bytes: int, resident_bytes: int) -> int:
        memory = self._memory()
        over = lacking_bytes + resident_bytes + memory.reserve_bytes - memory.limit_bytes
        return max(self._context.world.all_gather_object(self._label, max(over, 0) if lacking_bytes else 0))


def _write_back(shard: LocalShard, whole: Tensor) -> None:
    if whole.data_ptr() != shard.tensor.data_ptr():
        part = take_shard(shard.spec, whole).to(shard.tensor.device)
        is_kept = part == shard.tensor.to(part.dtype)  # So that a master keeps its low bits.
        shard.tensor.copy_(torch.where(is_kept, shard.tensor, part))
