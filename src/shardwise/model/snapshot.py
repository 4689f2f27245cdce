"""`Snapshot`: what some modules' attributes hold at one moment, to compare with later or to put back."""

from collections import deque
from collections.abc import Iterable, Iterator
from operator import is_
from typing import Any

import torch
from torch import nn

from shardwise._torch_compat import MODULE_HOOKS, MODULE_REGISTRIES, NON_PERSISTENT_BUFFERS

_CONTAINERS = (list, dict, set, deque)
_PLAIN = (bool, int, float, complex, str, bytes, torch.device, torch.dtype)
_IGNORED = frozenset({"forward", "_call_impl", *MODULE_HOOKS})
"""Whoever overrides these, or registers a hook, also takes it back."""
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {NON_PERSISTENT_BUFFERS}
_ABSENT: Any = object()


class Snapshot:
    """The attributes of modules and their submodules, and the members of the containers among them.

    It holds references, and copies no tensor: a tensor that is written in place counts as unchanged.
    """

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        # It is taken in every step, so the loops run in C where they can, and names are found on demand.
        self._roots = tuple(roots)
        self._namespaces: list[dict[str, Any]] = []
        seen: set[int] = set()
        pending: list[Any] = list(self._roots)
        for module in pending:
            if module is not None and id(module) not in seen:
                seen.add(id(module))
                attributes = vars(module)
                self._namespaces.append(attributes)
                pending += attributes["_modules"].values()
        self._attributes = list(map(dict.copy, self._namespaces))
        self._containers = [each[name] for each in self._namespaces for name in MODULE_REGISTRIES]
        self._containers += [
            value
            for each in self._namespaces
            for name in each.keys() - _OF_EVERY_MODULE
            if isinstance(value := each[name], _CONTAINERS)
        ]
        self._members = [_members(each) if each else () for each in self._containers]

    def changed(self) -> list[str]:
        """The dotted names of the attributes that were rebound, added, deleted or mutated since.

        A name is relative to its root. A number or string that gave way to an equal one has not changed.
        """
        rebound = {id(namespace): keys for namespace, _, keys in self._rebound()}
        mutated = {id(container): members for container, members in self._mutated()}
        if not rebound and not mutated:
            return []
        names: list[str] = []
        for path, module in (each for root in self._roots for each in root.named_modules()):
            keys = list(rebound.get(id(vars(module)), ()))
            for key, value in vars(module).items():
                if id(value) in mutated:
                    keys += _differing(value, dict(mutated[id(value)])) if key in MODULE_REGISTRIES else [key]
            names += (f"{path}.{key}".lstrip(".") for key in keys)
        return list(dict.fromkeys(names))

    def restore(self) -> None:
        """Puts everything back, any number of times. A container stays the object that others refer to."""
        for namespace, before, keys in self._rebound():
            for key in keys:
                if key in before:
                    namespace[key] = before[key]
                else:
                    del namespace[key]
        for container, members in self._mutated():
            container.clear()
            if isinstance(container, dict):
                for key, value in dict(members).items():
                    container[key] = value
            elif isinstance(container, set):
                container.update(members)
            else:
                container.extend(members)

    def _rebound(self) -> Iterator[tuple[dict[str, Any], dict[str, Any], list[str]]]:
        for now, before in zip(self._namespaces, self._attributes, strict=True):
            if not _is_identical(now, before) and (
                keys := [key for key in _differing(now, before) if key not in _IGNORED]
            ):
                yield now, before, keys

    def _mutated(self) -> Iterator[tuple[Any, Any]]:
        for now, before in zip(self._containers, self._members, strict=True):
            if len(now) != len(before) or (before and not _holds(now, before)):
                yield now, before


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
