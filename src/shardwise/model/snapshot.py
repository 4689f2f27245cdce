"""`Snapshot`: what some modules' attributes hold at one moment, to compare with later or to put back."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from operator import is_
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch_compat import MODULE_HOOKS, MODULE_REGISTRIES, NON_PERSISTENT_BUFFERS

_CONTAINERS = (list, dict, set, deque)
_PLAIN = (bool, int, float, complex, str, bytes, torch.device, torch.dtype)
_ATOMS = frozenset({*_PLAIN, type(None)})
_HOOKS = frozenset({"forward", "_call_impl", "_compiled_call_impl", *MODULE_HOOKS})
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_ABSENT: Any = object()


class Snapshot:
    """The attributes of modules and their submodules, with the containers and helper objects below them.

    A helper is a dataclass, or an object from the script or from the package that a module is from.
    It holds references, and copies no tensor: a tensor that is written in place counts as unchanged.
    """

    def __init__(self, roots: Iterable[nn.Module], *, with_hooks: bool = False) -> None:
        """`with_hooks`: `restore` covers hooks too. They never count as changed, nor does a new `forward`."""
        # It may be taken in every step, so the loops run in C where they can, and names are found on demand.
        self._roots = tuple(roots)
        self._namespaces: list[dict[str, Any]] = []
        self._packages = {"__main__"}
        seen: set[int] = set()
        pending: list[Any] = list(self._roots)
        for module in pending:
            if module is not None and id(module) not in seen:
                seen.add(id(module))
                attributes = vars(module)
                self._namespaces.append(attributes)
                self._packages.add(_package(module))
                pending += attributes["_modules"].values()
        self._packages.discard("torch")
        self._attributes = list(map(dict.copy, self._namespaces))
        registries = (*MODULE_REGISTRIES, NON_PERSISTENT_BUFFERS, *(MODULE_HOOKS if with_hooks else ()))
        self._containers = [
            value
            for each in self._namespaces
            for name in registries
            if isinstance(value := each.get(name), _CONTAINERS)
        ]
        values = (each[name] for each in self._namespaces for name in each.keys() - _OF_EVERY_MODULE - _HOOKS)
        below = list(self._below(values))
        self._containers += [each for each in below if isinstance(each, _CONTAINERS)]
        self._members = [_members(each) if each else () for each in self._containers]
        self.held = [each for each in below if isinstance(each, Tensor)]
        """The buffers, and the tensors that plain attributes led to."""
        self.held += [x for each in self._namespaces for x in each["_buffers"].values() if x is not None]
        self._generators = {each: each.get_state() for each in below if isinstance(each, torch.Generator)}

    def changed(self) -> list[str]:
        """The dotted names of the attributes that were rebound, added, deleted or mutated since.

        Roots are named as in `named_parameters`. A number or string replaced by an equal one is unchanged.
        """
        return list(dict.fromkeys(name for name, _, _ in self.changes()))

    def changes(self) -> Iterator[tuple[str, nn.Module, str]]:
        """Each of `changed`, with its module and its name there."""
        rebound = {id(namespace): keys for namespace, _, keys in self._rebound()}
        mutated = {id(container): members for container, members in self._mutated()}
        mutated |= {id(x): () for x, state in self._generators.items() if not x.get_state().equal(state)}
        if not rebound and not mutated:
            return
        for path, module in self._named_modules():
            keys = list(rebound.get(id(vars(module)), ()))
            for key, value in vars(module).items() if mutated else ():
                if key in MODULE_REGISTRIES and id(value) in mutated:
                    keys += _differing(value, dict(mutated[id(value)]))
                elif key not in _OF_EVERY_MODULE and any(id(x) in mutated for x in self._below([value])):
                    keys.append(key)
            yield from ((f"{path}.{key}".lstrip("."), module, key) for key in dict.fromkeys(keys))

    def tensors(self) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
        """The tensors that buffers and plain attributes lead to now, named as in `changes`."""
        for path, module in self._named_modules():
            own = vars(module)
            for key, value in (own["_buffers"] | {x: own[x] for x in own.keys() - _OF_EVERY_MODULE}).items():
                tensors = (each for each in self._below([value]) if isinstance(each, Tensor))
                yield from ((f"{path}.{key}".lstrip("."), module, key, each) for each in tensors)

    def contents(self, value: Any) -> list[Any]:
        """The numbers, strings and tensors in an attribute's value, and the lengths of its containers."""
        found: list[Any] = [value] if isinstance(value, _PLAIN) else []
        for each in self._below([value]):
            if isinstance(each, torch.Generator | Tensor):
                found.append(each if isinstance(each, Tensor) else each.get_state())
            else:
                members = each.values() if isinstance(each, dict) else each
                found += [len(each), *(member for member in members if isinstance(member, _PLAIN))]
        return found

    def restore(self) -> None:
        """Puts everything back, any number of times. A container stays the object that others refer to."""
        for namespace, before, keys in self._rebound():
            for key in keys:
                if key in before:
                    namespace[key] = before[key]
                else:
                    del namespace[key]
        for container, members in self._mutated():
            refill(container, members)
        for generator, state in self._generators.items():
            generator.set_state(state)

    def _named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        return (each for prefix, root in _prefixed(self._roots) for each in root.named_modules(prefix=prefix))

    def _below(self, values: Iterable[Any]) -> Iterator[Any]:
        """The containers, tuples, tensors and generators that `values` lead to. A helper is its `vars`."""
        seen: set[int] = set()
        pending = [value for value in values if type(value) not in _ATOMS]
        for value in pending:
            value = vars(value) if self._is_helper(value) else value
            if id(value) not in seen and isinstance(value, (*_CONTAINERS, tuple, Tensor, torch.Generator)):
                seen.add(id(value))
                yield value
                if isinstance(value, (*_CONTAINERS, tuple)):
                    members = value.values() if isinstance(value, dict) else value
                    pending += [member for member in members if type(member) not in _ATOMS]

    def _is_helper(self, value: Any) -> bool:
        if isinstance(value, (*_CONTAINERS, tuple, Tensor, nn.Module, type)) or not hasattr(
            value, "__dict__"
        ):
            return False
        return isinstance(value, SimpleNamespace) or is_dataclass(value) or _package(value) in self._packages

    def _rebound(self) -> Iterator[tuple[dict[str, Any], dict[str, Any], list[str]]]:
        for now, before in zip(self._namespaces, self._attributes, strict=True):
            if not _is_identical(now, before) and (
                keys := [key for key in _differing(now, before) if key not in _HOOKS]
            ):
                yield now, before, keys

    def _mutated(self) -> Iterator[tuple[Any, Any]]:
        for now, before in zip(self._containers, self._members, strict=True):
            if len(now) != len(before) or (before and not _holds(now, before)):
                yield now, before


def named_parameters(roots: Iterable[nn.Module]) -> dict[str, nn.Parameter]:
    """Those of the first root, the model, by its names. The others are the `frozen` modules."""
    return dict(each for prefix, root in _prefixed(roots) for each in root.named_parameters(prefix))


def _prefixed(roots: Iterable[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    return ((f"frozen.{index - 1}" if index else "", root) for index, root in enumerate(roots))


def refill(container: Any, members: Any) -> None:
    """Makes a list, deque, set or dict hold `members` and nothing else."""
    container.clear()
    if isinstance(container, dict):
        for key, value in dict(members).items():
            container[key] = value
    elif isinstance(container, set):
        container.update(members)
    else:
        container.extend(members)


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _members(container: Any) -> Any:
    if isinstance(container, dict):
        return dict(container)
    return set(container) if isinstance(container, set) else list(container)


def _holds(container: Any, members: Any) -> bool:
    if isinstance(container, dict):
        return _is_identical(container, members) or not _differing(container, members)
    if isinstance(container, set):
        return bool(container == members)
    return all(map(is_, container, members)) or all(map(_is_same, container, members))


def _is_identical(now: dict[Any, Any], before: dict[Any, Any]) -> bool:
    return (
        len(now) == len(before)
        and all(map(is_, now.values(), before.values()))
        and all(map(is_, now, before))
    )


def _differing(now: dict[Any, Any], before: dict[Any, Any]) -> list[Any]:
    return [key for key in {**before, **now} if not _is_same(now.get(key, _ABSENT), before.get(key, _ABSENT))]


def _is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return isinstance(one, _PLAIN) and one == other
