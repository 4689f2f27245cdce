"""Parsed JSON or TOML to typed records, by msgspec, with errors that name the key and what it must be."""

from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import inspect

from shardwise.errors import InputError

_Record = TypeVar("_Record")
_type_info: Callable[[type], inspect.Type] = cache(inspect.type_info)
_TYPE_NAMES = {
    inspect.BoolType: "true or false",
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.StrType: "text in quotes",
    inspect.VarTupleType: "a list",
}


class _Node(NamedTuple):
    """A value in the data, with the type that it should have."""

    value: Any
    expected: inspect.Type

    @property
    def fields(self) -> dict[str, inspect.Field]:
        """Empty unless the value is a table that stands for a record."""
        if isinstance(self.expected, inspect.StructType | inspect.DataclassType) and type(self.value) is dict:
            return {field.name: field for field in self.expected.fields}
        return {}


def decode(record: type[_Record], data: object, key: str = "") -> _Record:
    """Builds a dataclass or a `msgspec.Struct` from `data`, which lies under `key` in its file.

    A missing key takes its field's default. An unknown key is refused, and so is a negative or infinite
    number. A field's `msgspec.Meta(description=...)` says in an error what its value must be.
    """
    nodes = dict(_walk(_Node(data, _type_info(record)), key))
    for path, node in nodes.items():
        for name in node.value if (known := node.fields) else ():
            if name not in known:
                raise InputError(f"{_place(path)} has an unknown key {name!r:.60}. {nearest(name, known)}")
        if isinstance(node.expected, inspect.DataclassType):
            _fill_defaults(node)
    try:
        decoded = msgspec.convert(data, record)
    except msgspec.ValidationError as error:
        failed = key + str(error).partition(" - at `$")[2].removesuffix("`")
        path = max(filter(failed.startswith, nodes), key=len)
        raise InputError(_problem(_place(path), nodes[path], error.__cause__)) from None
    for path, node in nodes.items():
        if type(node.value) in (int, float) and not 0 <= node.value < 2**63:
            raise InputError(f"{_place(path)} cannot be {node.value!r:.60}: it must be from 0 to 2**63.")
    return decoded


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known words that are most like `word`, or else all of them."""
    by_folded = {name.casefold(): name for name in known}
    close = get_close_matches(word[:100].casefold(), by_folded, n=3, cutoff=0.5)
    if close:
        return f"Did you mean {' or '.join(by_folded[name] for name in close)}?"
    return f"Known: {', '.join(by_folded.values())}."


def _walk(node: _Node, path: str) -> Iterator[tuple[str, _Node]]:
    """The node and all within it, by their paths as msgspec writes them, such as `.stages[0].start`."""
    if isinstance(node.expected, inspect.UnionType) and len(types := _not_none(node.expected)) == 1:
        node = node._replace(expected=types[0])
    yield path, node
    for name, field in node.fields.items():
        if name in node.value:
            yield from _walk(_Node(node.value[name], field.type), f"{path}.{name}")
    if isinstance(node.expected, inspect.VarTupleType) and isinstance(node.value, list):
        for index, item in enumerate(node.value):
            yield from _walk(_Node(item, node.expected.item_type), f"{path}[{index}]")


def _fill_defaults(node: _Node) -> None:
    """Adds missing keys to the data. msgspec would leave them on the class, and so out of `vars(record)`."""
    for name, field in node.fields.items():
        if field.default is not msgspec.NODEFAULT:
            node.value.setdefault(name, field.default)


def _problem(place: str, node: _Node, cause: BaseException | None) -> str:
    if isinstance(cause, InputError):  # From the record's own `__post_init__`.
        return f"{place}: {cause}"
    for name, field in node.fields.items():
        if field.required and name not in node.value:
            return f"{place} lacks {name!r}. It must be {_describe(field.type)}."
    return f"{place} cannot be {node.value!r:.60}: it must be {_describe(node.expected)}."


def _describe(expected: inspect.Type) -> str:
    match expected:
        case inspect.Metadata(extra_json_schema={"description": str(description)}):
            return description
        case inspect.LiteralType(values=values):
            return " or ".join(f'"{value}"' for value in values)
        case inspect.TupleType(item_types=item_types):
            return f"a list of {len(item_types)}: {', '.join(map(_describe, item_types))}"
    return _TYPE_NAMES.get(type(expected), "a table of keys and values")


def _not_none(union: inspect.UnionType) -> list[inspect.Type]:
    return [each for each in union.types if not isinstance(each, inspect.NoneType)]


def _place(path: str) -> str:
    return path.removeprefix(".") or "the file"
