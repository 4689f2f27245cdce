"""Python numbers that were read from rows, as by `.item()`. Logging one is harmless, and using it is not.

In the run with labels, such a read gives another value than the true one. If that comes back into torch, the
operator differs from the first run's. If Python compares it, the number says so itself.
"""

import operator
import weakref
from collections.abc import Callable
from typing import Any

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_DECISIONS = ("lt", "le", "gt", "ge", "eq", "ne", "bool")
_CONVERSIONS = ("int", "float", "round", "trunc", "floor", "ceil")
"""They give a plain number, whose use goes unseen."""


class Read:
    """One read. It lives for as long as any number that came from it."""

    def __init__(self, on_decision: Callable[..., None], alive: "weakref.WeakSet[Read]") -> None:
        self.on_decision = on_decision
        alive.add(self)

    def disturbed(self, value: Any) -> Any:
        """`value` is a number, or nested lists of them."""
        if isinstance(value, list):
            return [self.disturbed(each) for each in value]
        return self.marked(1.37 * value + 0.11 if isinstance(value, float) else value + 1)

    def marked(self, value: Any) -> Any:
        if type(value) not in (int, float):
            return value
        number = (_Float if isinstance(value, float) else _Int)(value)
        number.read = self
        return number


class _Float(float):
    read: Read


class _Int(int):
    read: Read


def _plain(value: Any) -> Any:
    return (
        float.__float__(value)
        if type(value) is _Float
        else int.__int__(value)
        if type(value) is _Int
        else value
    )


def _define(kind: Any, base: Any) -> None:
    def computing(name: str, *, is_reflected: bool) -> Callable[[Any, Any], Any]:
        def method(self: Any, other: Any) -> Any:
            operands = [_plain(self), _plain(other)]
            return self.read.marked(getattr(operator, name)(*operands[:: -1 if is_reflected else 1]))

        return method

    def deciding(name: str) -> Callable[..., Any]:
        def method(self: Any, *others: Any) -> Any:
            self.read.on_decision(lasting=name in _DECISIONS)
            return getattr(base, f"__{name}__")(self, *others)

        return method

    for name in _ARITHMETIC:
        setattr(kind, f"__{name}__", computing(name, is_reflected=False))
        setattr(kind, f"__r{name}__", computing(name, is_reflected=True))
    for name in (*_DECISIONS, *_CONVERSIONS):
        setattr(kind, f"__{name}__", deciding(name))
    kind.__neg__ = lambda self: self.read.marked(-_plain(self))
    kind.__abs__ = lambda self: self.read.marked(abs(_plain(self)))
    kind.__reduce_ex__ = lambda self, _: (base, (_plain(self),))


_define(_Float, float)
_define(_Int, int)
