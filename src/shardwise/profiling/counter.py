"""Counting the operators and the memory of each part of a pass, and how much of it `tp` would divide."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from shardwise._torch_compat import latest_node_number, running_node_number
from shardwise.data.tree import tensors_in
from shardwise.model.tensor_parallel_plan import TensorParallelPlan
from shardwise.profiling.kernels import Kernel, kernel_of
from shardwise.profiling.ledger import Block, Event, Ledger, Observer, levels
from shardwise.profiling.piecewise import Meter, Part
from shardwise.spec.structure import Slot


class DividedWork:
    """A backward operator takes its forward operator's answer."""

    def __init__(self, model: nn.Module, tp_plan: TensorParallelPlan, ledger: Ledger) -> None:
        self._tp_plan = tp_plan
        self._ledger = ledger
        self._names = {module: name for name, module in model.named_modules()}
        self._parameters = {model.get_parameter(name) for name in tp_plan.summary.divided_parameters}
        self._modules = [""]
        self._by_node: dict[int | None, bool] = {}

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        def enter(module: nn.Module, _: Any) -> None:
            self._modules.append(self._names.get(module, self._modules[-1]))

        def leave(*_: Any) -> None:
            self._modules.pop()

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield

    def forward(self, operator: str, arguments: Any, made: list[Block]) -> bool:
        """Whether an operator that has just run is divided. Marks the blocks that it read and made."""
        if operator == "aten.detach":  # Saving a tensor runs this between a node's birth and its operator.
            return False
        inputs = tensors_in(arguments)
        if operator == "aten._to_copy":  # One layer casts both its divided weight and its whole input.
            divided = self._is_divided(inputs[0])
        else:
            divided = self._tp_plan.divides(self._modules[-1], operator)
        if made and not divided:
            for block in filter(None, map(self._ledger.find, inputs)):
                block.divided = False
        for block in made:
            block.divided = divided
        self._by_node.setdefault(latest_node_number(), divided)
        return divided

    def backward(self) -> bool:
        return self._by_node.get(running_node_number(), False)

    def _is_divided(self, tensor: Tensor) -> bool:
        block = self._ledger.find(tensor)
        return block.divided if block else tensor in self._parameters


@dataclass
class Direction:
    kernels: list[Kernel] = field(default_factory=list)
    stretches: list[list[Event]] = field(default_factory=list)
    """Each starts with the blocks that were there before it."""


@dataclass(eq=False)
class PassCounts:
    """What one call of a unit, or one segment's glue, did."""

    forward: Direction = field(default_factory=Direction)
    backward: Direction = field(default_factory=Direction)
    saved: list[Block] = field(default_factory=list)
    """What it keeps for its backward, unless an earlier part already does."""
    input_bytes: int = 0
    """What it would keep under recompute."""
    saved_inside: list[Block] = field(default_factory=list)
    saved_at_boundary: list[int] = field(default_factory=list)
    """Places among a unit's inputs and outputs."""


class Crossing(NamedTuple):
    """A tensor at a unit's boundary."""

    bytes: int
    gradient_bytes: int
    saved_bytes: int
    """Already kept for the backward of what came before it."""


class _Hold:
    """Lives for as long as autograd needs a block. The block itself may outlive it in a pass."""

    def __init__(self, block: Block, events: list[Event]) -> None:
        self.shadow = Block(block.bytes)
        weakref.finalize(self, events.append, (self.shadow, False))


class Counter(Meter):
    def __init__(self, model: nn.Module, tp_plan: TensorParallelPlan) -> None:
        super().__init__()
        self.glue: dict[int, PassCounts] = defaultdict(PassCounts)
        self._units: dict[int, PassCounts] = defaultdict(PassCounts)
        self._slots: dict[Slot, Crossing] = {}
        self._ledger = Ledger()
        self._division = DividedWork(model, tp_plan, self._ledger)
        self._part: Part | None = None
        self._holds: dict[PassCounts, weakref.WeakValueDictionary[Block, _Hold]] = {}
        self._savers: dict[Block, Part] = {}
        self._unit_inputs: set[Block] = set()
        self._gradients: set[Block] = set()
        self._weight_gradients: set[Block] = set()

    def unit(self, index: int) -> PassCounts:
        return self._units[index if index in self._units else self.repeats.get(index, index)]

    def slot(self, slot: Slot) -> Crossing:
        like = slot._replace(call=self.repeats.get(slot.call, slot.call))
        return self._slots.get(slot, self._slots.get(like, Crossing(0, 0, 0)))

    def levels(self, direction: Direction) -> list[int]:
        """The bytes in use after each allocation."""
        return [level for events in direction.stretches for level in levels(events, self._weight_gradients)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._division.following_modules(), Observer(self._count):
            yield

    def begin(self, part: Part | None, gradients: Sequence[Tensor] = ()) -> None:
        if self._part is not None:
            self._end(self._part)
        self._part = part
        if part is None:
            return
        holds = self._holds.setdefault(self._tally(part), weakref.WeakValueDictionary())
        if part.backward:
            self._gradients.update(filter(None, map(self._ledger.add, gradients)))
            present = [hold.shadow for block, hold in holds.items() if self._is_first_saver(part, block)]
            present += (block for block in self._ledger if block in self._gradients)
        else:
            present = [block for block in self._ledger if self._savers.get(block, part) == part]
        self._ledger.events[:] = [(block, True) for block in present]

    def saved(self, tensor: Tensor) -> object:
        block = self._ledger.find(tensor)
        if self._part is None or block is None:  # Weights, buffers and the batch are counted elsewhere.
            return None
        holds = self._holds[self._tally(self._part)]
        return holds.get(block) or holds.setdefault(block, _Hold(block, self._ledger.events))

    def called(self, index: int, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if index in self.repeats:
            self._repeat(index, inputs, outputs)
        else:
            tally = self._units[index]
            boundary = [self._ledger.find(tensor) for tensor in (*inputs, *outputs)]
            tally.saved_inside = [block for block in tally.saved if block not in boundary]
            held = self._holds[tally]
            tally.saved_at_boundary = [at for at, block in enumerate(boundary) if block and block in held]
        for leaf, tensor in enumerate(inputs):
            self._slots[Slot(index, "input", leaf)] = self._crossing(tensor, index)
        for leaf, tensor in enumerate(outputs):
            self._slots[Slot(index, "output", leaf)] = self._crossing(tensor, index + 1)
        blocks = set(filter(None, map(self._ledger.find, inputs))) - self._unit_inputs
        self._unit_inputs |= blocks
        kept_by_glue = {block for block in blocks if block in self._savers and not self._savers[block].unit}
        self._units[index].input_bytes = sum(block.bytes for block in blocks - kept_by_glue)

    def differentiated(self, weight_gradients: list[Tensor]) -> None:
        self._weight_gradients.update(filter(None, map(self._ledger.find, weight_gradients)))

    def _crossing(self, tensor: Tensor, cut: int) -> Crossing:
        size, block = tensor.numel() * tensor.element_size(), self._ledger.find(tensor)
        is_saved = block is not None and block in self._savers and self._savers[block].segment < cut
        return Crossing(size, size * tensor.requires_grad, size * is_saved)

    def _count(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if self._part is None:
            return
        made = self._ledger.add_results((args, kwargs), result)
        if self._part.backward:
            self._gradients.update(made)
            divided = self._division.backward()
        else:
            divided = self._division.forward(str(operator.overloadpacket), (args, kwargs), made)
        if kernel := kernel_of(operator, args, kwargs, result):
            self._direction(self._part).kernels.append(kernel._replace(divided=divided))

    def _end(self, part: Part) -> None:
        self._direction(part).stretches.append(list(self._ledger.events))
        if not part.backward:
            self._claim(part, list(self._holds[self._tally(part)]))

    def _repeat(self, index: int, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Its like's counts. Only its neighbours differ, which may or may not save its inputs as well."""
        like = self._units[self.repeats[index]]
        self._units[index] = replace(like, saved=list(like.saved_inside))
        self._ledger.add_results(inputs, outputs)
        boundary = (*inputs, *outputs)
        blocks = (self._ledger.find(boundary[at]) for at in like.saved_at_boundary)
        self._claim(Part(index, unit=True, backward=False), list(filter(None, blocks)))

    def _claim(self, part: Part, blocks: list[Block]) -> None:
        for block in blocks:
            if block not in self._savers:
                self._savers[block] = part
                self._tally(part).saved.append(block)

    def _is_first_saver(self, part: Part, block: Block) -> bool:
        return self._savers.get(block) == part._replace(backward=False)

    def _tally(self, part: Part) -> PassCounts:
        return (self._units if part.unit else self.glue)[part.segment]

    def _direction(self, part: Part) -> Direction:
        return self._tally(part).backward if part.backward else self._tally(part).forward
