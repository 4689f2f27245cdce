"""Typed look-ups in a table that a person wrote, with errors that name the place and the fix."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any

from shardwise.errors import InputError


def nearest(word: str, known: Iterable[str]) -> str:
    """The known words that are most like `word`, or else all of them, as a sentence."""
    by_folded = {name.casefold(): name for name in known}
    close = get_close_matches(word[:100].casefold(), by_folded, n=3, cutoff=0.5)
    if close:
        return f"Did you mean {' or '.join(by_folded[name] for name in close)}?"
    return f"Known: {', '.join(by_folded.values())}."


class CheckedTable:
    def __init__(self, values: object, place: str, keys: Collection[str] | None = None) -> None:
        """`keys` are the allowed ones; None allows any."""
        if not isinstance(values, dict):
            raise InputError(f"{place} must be a table of keys and values, not {values!r:.60}.")
        self.values: dict[str, Any] = values
        self.place = place
        for key in values:
            if keys is not None and key not in keys:
                raise InputError(f"{place} has an unknown key {key!r:.60}. {nearest(key, keys)}")

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def wrong(self, key: str, wanted: str) -> InputError:
        if key not in self:
            return InputError(f"{self.place} lacks {key!r}. Add it: {wanted}.")
        return InputError(f"{self.place}: {key} is {self.values[key]!r:.60}, but must be {wanted}.")

    def table(self, key: str, keys: Collection[str] | None = None) -> "CheckedTable":
        return CheckedTable(self.values[key] if key in self else {}, f"{self.place}, {key:.60}", keys)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.values[key] if key in self else default
        if not isinstance(value, str):
            raise self.wrong(key, "text in quotes")
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        """A list of texts. One text counts as a list of one, and a missing key as an empty list."""
        value = self.values[key] if key in self else []
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise self.wrong(key, "a list of texts in quotes")
        return tuple(items)

    def flag(self, key: str) -> bool:
        value = self.values.get(key, False)
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number, or the default, which may be zero."""
        value = self.values[key] if key in self else default
        if value is None or not (_is_positive(value) or value == default):
            raise self.wrong(key, "a positive number")
        return float(value)

    def numbers(self, key: str) -> tuple[float, ...]:
        value = self.values.get(key)
        if not isinstance(value, list) or not value or not all(map(_is_positive, value)):
            raise self.wrong(key, "a list of positive numbers")
        return tuple(map(float, value))


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e30
