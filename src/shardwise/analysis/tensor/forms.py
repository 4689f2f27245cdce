"""The ways in which a region might run on a rank's own share, likeliest first."""

import inspect
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import combinations, islice, product
from typing import Any

from torch import nn

from shardwise.analysis.tensor.layers import Layers, Linear, within
from shardwise.analysis.tensor.regions import Locality, Region
from shardwise.model.tensor_parallel_plan import Division, Pair, SizeAttribute, SplitLinear, SplitParameter

_MOST_FORMS = 96
_MOST_PARTS = 4


def gathered_form(region: Region) -> Pair:
    """Both matrices are divided, and the interior runs whole. This is right for any interior."""
    columns = _columns(region, {column.outputs: Division.plain(column.outputs) for column in region.columns})
    rows = tuple(SplitLinear(row.name, row.transposed, Division.plain(row.inputs)) for row in region.rows)
    return Pair(columns, rows, local=False)


def local_forms(region: Region, layers: Layers, locality: Locality) -> list[Pair]:
    grains = region.heads.grains if region.heads else region.width
    widths = sorted({column.outputs for column in region.columns})
    layouts = list(product(*(_layouts(width, region, grains) for width in widths)))
    rows = tuple(
        SplitLinear(row.name, row.transposed, Division((row.inputs,), grains)) for row in region.rows
    )
    inner = sorted(locality.inner_weights)
    forms = (
        Pair(columns, rows, True, counts, locality.draws, tuple(part for part in parts if part))
        for counts in _count_choices(region, layers, grains)
        for columns in (_columns(region, dict(zip(widths, layout, strict=True))) for layout in layouts)
        for parts in islice(product(*(_parts(name, columns, region, layers) for name in inner)), _MOST_PARTS)
    )
    return list(islice(forms, _MOST_FORMS)) if layouts else []


def read_count(module: nn.Module, path: tuple[str, ...]) -> Any:
    found: Any = module
    try:
        for name in path:
            found = getattr(found, name)
    except Exception:  # A settings object's properties may raise anything.
        return None
    return found


def _columns(region: Region, divisions: Mapping[int, Division | None]) -> tuple[SplitLinear, ...]:
    def group(column: Linear) -> int:
        source = column.uses[0].source
        sharers = [
            other
            for other in region.columns
            if other.uses[0].source is source and other.first.call == column.first.call
        ]
        return region.columns.index(sharers[0])

    return tuple(
        SplitLinear(column.name, column.transposed, divisions[column.outputs], group(column))
        for column in region.columns
    )


def _layouts(width: int, region: Region, grains: int) -> list[Division | None]:
    """How a column of this width may be made up of fused matrices."""
    heads = region.heads
    choices: list[tuple[int, ...]] = [(width,)]
    choices += [(width // parts,) * parts for parts in (3, 2, 4) if width % parts == 0]
    if heads is not None:
        shared = heads.key_value * heads.size
        if heads.key_value == 1 and width in (shared, 2 * shared) and width < region.width:
            return [None]
        if width == region.width + 2 * shared:
            choices.insert(0, (region.width, shared, shared))
    if width <= region.width and (heads is None or width != 2 * heads.key_value * heads.size):
        choices = choices[:1]
    possible = (sections for sections in choices if all(size % grains == 0 for size in sections))
    return [Division(sections, grains) for sections in dict.fromkeys(possible)]


def _parts(
    name: str, columns: tuple[SplitLinear, ...], region: Region, layers: Layers
) -> list[SplitParameter | None]:
    """How a weight of the interior may be dealt out. None keeps it whole on every rank."""
    heads, shape = region.heads, layers.parameters[name].shape
    divisions = [column.division for column in columns if column.division is not None]
    counts = (heads.query, heads.key_value) if heads else ()
    grains = heads.grains if heads else region.width
    divisions += [Division((size,), grains) for size in (region.width, *counts) if size % grains == 0]
    by_size = {sum(division.sections): division for division in reversed(divisions)}
    is_private = all(within(reader, region.host) for reader in layers.shape_readers.get(name, ()))
    parts = [SplitParameter(name, dim, by_size[size]) for dim, size in enumerate(shape) if size in by_size]
    if not (is_private and within(name, region.host)):
        return [None]
    return [None, *parts] if heads and shape == (heads.size,) else [*parts, None]


def _count_choices(region: Region, layers: Layers, grains: int) -> Iterator[tuple[SizeAttribute, ...]]:
    """Sets of attributes to divide: those named like head counts, then ever more changes to that guess."""
    candidates = list(_candidates(region, layers, grains))
    guess = {count for count in candidates if _is_named_like_heads(count, region)}
    for changes in range(len(candidates) + 1):
        for changed in combinations(candidates, changes):
            yield tuple(count for count in candidates if (count in guess) != (count in changed))


def _candidates(region: Region, layers: Layers, grains: int) -> Iterator[SizeAttribute]:
    sizes = {region.width} | {column.outputs for column in region.columns}
    if heads := region.heads:
        sizes |= {heads.query, heads.key_value, heads.key_value * heads.size}
    runners = {node.module for node in region.interior} - {layer.name for layer in region.layers}
    host = region.host
    for name, module in layers.modules[host].named_modules(prefix=host):
        if any(within(runner, name) for runner in runners):
            mentioned = _names_in_code(type(module))  # type: ignore[arg-type]
            for path in _attribute_paths(module, mentioned):
                value = read_count(module, path)
                if type(value) is int and value in sizes and value % grains == 0:
                    count = SizeAttribute(name, path, Division((value,), grains))
                    if path[-1] in mentioned or _is_named_like_heads(count, region):
                        yield count


def _attribute_paths(module: nn.Module, mentioned: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for name, value in vars(module).items():
        yield (name,)
        if name in mentioned and hasattr(value, "__dict__") and not callable(value):
            yield from ((name, inner) for inner in mentioned if not inner.startswith("_"))


def _is_named_like_heads(count: SizeAttribute, region: Region) -> bool:
    """Only orders the search. A count that the check's batch never reads is then divided all the same."""
    name, value, heads = count.path[-1].lower(), count.division.sections[0], region.heads
    if heads is None or "dim" in name or "size" in name:
        return False
    if "group" in name:
        return heads.key_value == 1 and value == heads.query
    return "head" in name and value in (heads.query, heads.key_value)


@cache
def _names_in_code(kind: type) -> tuple[str, ...]:
    """The attribute names that a class's methods mention, apart from its constructor."""
    names: set[str] = set()
    for base in set(kind.__mro__) - set(nn.Module.__mro__):
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and name != "__init__":
                codes = [inspect.unwrap(function).__code__]
                for code in codes:
                    names.update(code.co_names)
                    codes += filter(inspect.iscode, code.co_consts)
    return tuple(sorted(names))
