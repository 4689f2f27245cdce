"""Finding what an optimizer keeps about its parameters outside its groups and its state.

A layout replaces or drops parameters in those two places alone, so any other table would go stale.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise.analysis.update.watch import Finding, Need
from shardwise.model.optimizer import optimized, optimizers_in

_DEEPEST = 8
"""In references from the optimizer: its helpers are searched, but not the whole script."""
_LONGEST_SETTING = 3
"""A sequence of numbers this short, such as `betas`, is not taken for a list by parameter."""


def find_table(optimizer: Optimizer) -> Finding | None:
    """Whether it can reach a list with an entry for each parameter, or else a parameter or its id."""
    ids = set(map(id, optimized(optimizer)))
    lengths = {len(ids), *(len(group["params"]) for group in optimizer.param_groups)} - {0, 1}
    finding = None
    for where, value in _reachable(optimizer):
        if isinstance(value, list | tuple) and len(value) in lengths and _is_per_parameter(value):
            return Finding(Need.WHOLE_MODEL, f"or may: `{where}` has a list with an entry for each")
        if finding is None and (value if type(value) is int else id(value)) in ids:
            finding = Finding(Need.UNFLATTENED, f"`{where}` holds some of them, or their ids")
    return finding


def _is_per_parameter(values: list[Any] | tuple[Any, ...]) -> bool:
    kinds = (Tensor, int, float, str, type(None)) if len(values) > _LONGEST_SETTING else (Tensor,)
    return all(isinstance(each, kinds) for each in values)


def _reachable(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """Each object once, with the name of the attribute or method that leads to it."""
    optimizers = optimizers_in(optimizer)
    seen = {id(x): x for each in optimizers for x in (each, each.state, *each.param_groups)}
    classes = (kind for each in optimizers for kind in type(each).__mro__ if not _is_torchs(kind))
    queue = deque((name, x, 1) for owner in (*optimizers, *classes) for name, x in vars(owner).items())
    while queue:
        where, value, depth = queue.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            yield where, value
            if depth < _DEEPEST:
                queue.extend((where, each, depth + 1) for each in _referents(value))


def _referents(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from (*value, *value.values())
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from value
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, partial):
        yield from (value.func, *value.args, value.keywords)
    elif isinstance(value, FunctionType):
        yield from (*(value.__defaults__ or ()), value.__kwdefaults__)
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # Not assigned yet.
                yield cell.cell_contents
        if not _is_torchs(value):
            yield from map(value.__globals__.get, _names_in(value.__code__))
    elif not isinstance(value, Tensor | type | ModuleType):
        with suppress(TypeError):  # It has no attributes of its own.
            yield from list(vars(value).values())


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_torchs(definition: type | FunctionType) -> bool:
    return str(definition.__module__).partition(".")[0] in ("torch", "builtins")
