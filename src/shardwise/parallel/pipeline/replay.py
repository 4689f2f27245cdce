"""Replay: running one pipeline stage's part of an unmodified forward.

Every stage runs the user's whole loss. A unit of an earlier stage is not run: it returns what that stage
sent, or a placeholder where nothing later needs its result. The first unit of a later stage ends the run.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from shardwise.data.tree import map_tensors, tensor_paths, tensors_in
from shardwise.errors import LayoutError
from shardwise.model.intercept import UnitCall
from shardwise.model.outline import Leaf, Outline, first_places
from shardwise.model.placeholders import placeholder
from shardwise.model.rng import current_seed, mix_seed, seed_everything
from shardwise.parallel.pipeline.boundary import Arrivals, Departures, Manifest
from shardwise.spec.structure import Slot, Structure

_USE_REPLICAS = "A pipeline cannot follow that. Use a layout without pp, such as dp or fsdp."


class CallOrder:
    def __init__(self, structure: Structure) -> None:
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, call in enumerate(structure.calls):
            self._positions[call.unit].append(position)
        self._seen: Counter[str] = Counter()

    def restart(self) -> None:
        self._seen.clear()

    def next(self, unit: str) -> int | None:
        """The position of this call of `unit` in the probe. None if the probe saw no such call."""
        positions, occurrence = self._positions[unit], self._seen[unit]
        self._seen[unit] += 1
        return positions[occurrence] if occurrence < len(positions) else None


class StageEnd(BaseException):
    """Leaves the user's loss. It is no `Exception`, so that the loss cannot swallow it."""


class StageCalls:
    """The calls from `start` up to `stop`, and what the next stage needs of them."""

    def __init__(self, structure: Structure, start: int, stop: int) -> None:
        self.structure = structure
        self.stop = stop
        self.is_last = stop == len(structure.calls)
        self.wanted = frozenset(() if self.is_last else structure.cuts[stop].slots)
        own = {call.unit for call in structure.calls[start:stop]}
        self.absent_units = {call.unit for call in structure.calls} - own


class Replay:
    """One microbatch's way through one stage."""

    def __init__(
        self, stage: StageCalls, device: torch.device, manifest: Manifest, tensors: list[Tensor]
    ) -> None:
        self.arrivals = Arrivals(manifest.slots, tensors)
        self._stage = stage
        self._device = device
        self._calls = list(manifest.calls)
        self._made = 0
        self._furthest = 0
        self._strayed = False
        """The calls are not those of the probe, which then cannot tell what the next stage needs."""
        self._real: dict[Tensor, Tensor] = {}
        """For each tensor of the glue that stands for a received one, that one. Mostly it is itself."""
        self._departures = Departures()
        self._wanted: list[Slot] = []

    def around(self, call: UnitCall, position: int | None, run: Callable[[UnitCall], Any]) -> Any:
        """Runs the call, stands in for it, or ends the stage. `position` is its place in the probe."""
        is_earlier = self._made < len(self._calls)
        self._strayed |= position is None or position < self._furthest
        self._furthest = max(self._furthest, position or 0)
        self._receive_arguments(call)
        self._keep("input", call.inputs, position, all_real=not is_earlier)
        if self._furthest >= self._stage.stop:
            self._strayed |= position != self._stage.stop
            raise StageEnd
        # A unit that is not run draws nothing, so the glue after it must start from a seed of its own.
        seed = mix_seed(current_seed(self._device), self._made)
        if is_earlier:
            result = self._stand_in(call, position)
        else:
            seed_everything(self._device, seed)
            result = self._run(call, run)
        seed_everything(self._device, mix_seed(seed, 0))
        self._keep("output", result, position, all_real=not is_earlier)
        self._made += 1
        return result

    def hand_on(self, *, stopped: bool) -> tuple[Manifest, list[Tensor]]:
        """What the next stage needs. `stopped` is false if the loss ended before it reached that stage."""
        kept = self._departures.unchanged()
        if any(slot not in kept for slot in self._wanted):
            raise LayoutError(
                f"A tensor that crosses a cut was changed in place, unlike at set-up. {_USE_REPLICAS}"
            )
        as_probed = stopped and not self._strayed and len(self._wanted) == len(self._stage.wanted)
        chosen: dict[Tensor, Slot] = {}
        for slot in self._wanted if as_probed else kept:
            chosen.setdefault(kept[slot], slot)
        return Manifest(tuple(self._calls), tuple(chosen.values())), list(chosen)

    def _run(self, call: UnitCall, run: Callable[[UnitCall], Any]) -> Any:
        if call.name in self._stage.absent_units:
            raise LayoutError(
                f"{call.name} was called later, or more often, than at set-up, on a stage that does not "
                f"hold it. {_USE_REPLICAS}"
            )
        result = run(call)
        if not self._stage.is_last:
            self._calls.append((call.name, Outline.of(result, call.inputs)))
        return result

    def _stand_in(self, call: UnitCall, position: int | None) -> Any:
        name, outline = self._calls[self._made]
        if name != call.name:
            raise LayoutError(
                f"One stage called {name} where the next called {call.name}: the code between them "
                f"depends on something that the stages do not share. {_USE_REPLICAS}"
            )
        arguments = tensors_in(call.inputs)

        def make(leaf: Leaf) -> Tensor:
            argument = None if leaf.argument is None else arguments[leaf.argument]
            if leaf.position is not None and Slot(self._made, "output", leaf.position) in self.arrivals:
                return self._receive(Slot(self._made, "output", leaf.position), argument)
            if argument is not None:
                return argument
            device = leaf.spec.device(self._device)
            stand_in = placeholder(leaf.spec.shape, leaf.spec.dtype, device)
            dense = self._stage.structure.dense_slots
            if position is None or Slot(position, "output", leaf.position or 0) in dense:
                return leaf.spec.empty(device).copy_(stand_in)
            return stand_in

        return outline.build(make)

    def _receive_arguments(self, call: UnitCall) -> None:
        for tensor, leaf in first_places(tensors_in(call.inputs)).items():
            if Slot(self._made, "input", leaf) in self.arrivals:
                self._receive(Slot(self._made, "input", leaf), tensor)
        if self._real:
            call.inputs = map_tensors(lambda tensor: self._real.get(tensor, tensor), call.inputs)

    def _receive(self, slot: Slot, stand_in: Tensor | None) -> Tensor:
        tensor = self.arrivals.take(slot, stand_in)
        self._real[tensor] = tensor
        if stand_in is not None:
            self._real[stand_in] = tensor
        return tensor

    def _keep(
        self, side: Literal["input", "output"], tree: Any, position: int | None, all_real: bool
    ) -> None:
        if self._stage.is_last or not (all_real or self._real):
            return
        structure = self._stage.structure
        probed: Sequence[str] = ()
        if position is not None:
            call = structure.calls[position]
            probed = call.input_paths if side == "input" else call.output_paths
        for leaf, (tensor, path) in enumerate(zip(tensors_in(tree), tensor_paths(tree), strict=True)):
            known = (
                Slot(position, side, probed.index(path)) if position is not None and path in probed else None
            )
            is_wanted = known in self._stage.wanted
            # Other arguments come from the batch or from weights, and the next stage makes them itself.
            from_units = side == "output" or (known and known.leaf in structure.cuts[known.call].entry)
            if tensor in self._real or (all_real and (is_wanted or from_units)):
                slot = Slot(self._made, side, leaf)
                self._departures.keep(slot, tensor, copy=is_wanted and known in structure.dense_slots)
                self._wanted += [slot] * is_wanted
