"""The options that say how long a race goes on. They become a `race.Effort` on the ranks."""

import argparse
from collections.abc import Callable
from typing import Any

_NAMES = ("seconds", "margin", "rounds")


def add_effort_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=_above(0, float), help="the budget of each race. Default: 120")
    parser.add_argument(
        "--margin", type=_above(0, float), help="end at intervals this narrow. Default: 0.015"
    )
    parser.add_argument("--rounds", type=_above(0, int), help="the most in a repeat, in twos. Default: 200")


def effort_of(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _NAMES if (value := getattr(options, name)) is not None}


def _above(least: float, kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) > least:
            raise argparse.ArgumentTypeError(f"must be more than {least}")
        return kind(text)

    return number
