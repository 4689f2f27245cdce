"""Copies of an optimizer, with the optimizers that it wraps, which can be stepped without a trace.

`copy.deepcopy` will not do: torch's optimizers give it only their groups, state and defaults.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._torch_compat import drop_optimizer_hooks
from shardwise.model.optimizer import optimizers_in, set_mode, state_device

T = TypeVar("T")
_SMALL_SIDE = 8
_DEEPEST_OBJECT = 3
"""An optimizer's helpers are copied, but not the whole script that one of them may lead to."""


class Copier:
    """Copies containers and plain objects, each once. Modules, functions and classes are shared."""

    def __init__(self, copy_tensor: Callable[[Tensor], Tensor]) -> None:
        self._copy_tensor = copy_tensor
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []  # Kept alive, so that no other object takes their ids.

    def substitute(self, original: Any, replacement: T) -> T:
        """From now on, `replacement` is the copy of `original`."""
        self._originals.append(original)
        self._copies[id(original)] = replacement
        return replacement

    def copy(self, value: Any, depth: int = 0) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Tensor):
            return self.substitute(value, self._copy_tensor(value))
        if type(value) is int and isinstance(self._copies.get(value), Tensor):  # A table by `id(parameter)`.
            return id(self._copies[value])
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.copy(value.__self__, depth))
        if isinstance(value, dict | list | set | deque | tuple):
            return self._copy_container(value, depth)
        if isinstance(value, Optimizer):
            # A scheduler leaves a function in place of `step`, which would step the original.
            own = {key: x for key, x in vars(value).items() if key != "step" or isinstance(x, MethodType)}
            return self._fill(self.substitute(value, object.__new__(type(value))), own, 0)
        is_shared = callable(value) or isinstance(value, ModuleType) or not hasattr(value, "__dict__")
        if not is_shared and depth < _DEEPEST_OBJECT:
            with suppress(TypeError):  # An open file, say.
                if (clone := copy.copy(value)) is not value:
                    return self._fill(self.substitute(value, clone), vars(value), depth + 1)
        return value

    def _copy_container(self, value: Any, depth: int) -> Any:
        if isinstance(value, tuple):
            members = [self.copy(member, depth) for member in value]
            return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
        clone = self.substitute(value, copy.copy(value))
        clone.clear()
        if isinstance(value, dict):
            for key, member in value.items():
                clone[self.copy(key, depth)] = self.copy(member, depth)
        else:
            (clone.update if isinstance(value, set) else clone.extend)(self.copy(x, depth) for x in value)
        return clone

    def _fill(self, clone: T, attributes: dict[str, Any], depth: int) -> T:
        vars(clone).update({key: self.copy(value, depth) for key, value in attributes.items()})
        return clone


def small_copy(tensor: Tensor) -> Tensor:
    """A tensor's first few elements along each dimension. Zeros, if it has no values."""
    shape = [min(side, _SMALL_SIDE) for side in tensor.shape]
    if tensor.is_meta or tensor.layout != torch.strided:
        values = torch.zeros(shape, dtype=tensor.dtype, device="cpu")
    else:
        values = tensor.detach()[tuple(map(slice, shape))].clone(memory_format=torch.contiguous_format)
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def without_hooks(twin: Optimizer) -> Optimizer:
    for each in optimizers_in(twin):
        drop_optimizer_hooks(each)
    return twin


def fresh_twin(optimizer: Optimizer, groups: Sequence[tuple[int, dict[str, Any]]]) -> Optimizer:
    """A copy with no state and no hooks, on other groups. Each comes with the index of its original."""
    copier = Copier(small_copy)
    for _, group in groups:  # A step may write to a tensor or a list among the settings.
        group |= {key: copier.copy(value) for key, value in group.items() if key != "params"}
    for each in optimizers_in(optimizer):
        held = set(map(id, each.param_groups))
        kept = [group for number, group in groups if id(optimizer.param_groups[number]) in held]
        copier.substitute(each.param_groups, kept)
        copier.substitute(each.state, defaultdict(dict))
    twin = without_hooks(copier.copy(optimizer))
    for each in optimizers_in(twin):
        if isinstance(each, torch.optim.Adagrad):  # The only one that makes its state when it is built.
            start = each.defaults["initial_accumulator_value"]
            for group in each.param_groups:
                for parameter in group["params"]:
                    step = torch.zeros((), device=state_device(group, "step", parameter))
                    each.state[parameter] = {"step": step, "sum": torch.full_like(parameter, start)}
    set_mode(twin, training=True)
    return twin
