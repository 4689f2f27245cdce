"""Sizes, counts and durations as people write them."""

import math
import re

from shardwise.errors import InputError

_SIZE = re.compile(r"\s*(\d{1,20}\.?\d{0,20}(?:e\+?\d\d?)?|\.\d{1,20})\s*(?:([kmgt])(i?))?b?\s*", re.I)


def parse_bytes(size: int | float | str) -> int:
    """Reads a number of bytes, "2GiB" (powers of 1,024) or "24GB" (powers of 1,000)."""
    count = 0.0
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size):
            number, prefix, binary = match.groups()
            power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
            count = float(number) * (1024 if binary else 1000) ** power
    elif isinstance(size, int | float) and not isinstance(size, bool):
        count = size
    if not 1 <= count < math.inf:
        raise InputError(f"{size!r} is not a size. Give a positive number of bytes, or text such as '2GiB'.")
    return int(count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(count) >= 1024**power:
            return f"{_three_digits(count / 1024**power)} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 0.9995 or seconds == 0:
        return f"{_three_digits(seconds)} s"
    if seconds >= 0.0001:
        return f"{_three_digits(seconds * 1e3)} ms"
    return f"{_three_digits(seconds * 1e6)} us"


def _three_digits(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
