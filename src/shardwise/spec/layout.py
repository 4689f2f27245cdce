"""How a training step is spread over devices, and the strings that name it."""

from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from shardwise.errors import LayoutError

DEGREES = ("dp", "fsdp", "tp", "pp")
SCHEDULES = ("gpipe", "1f1b", "interleaved")
MAX_COUNT = 65_536
"""The largest degree or number of microbatches."""


@dataclass(frozen=True)
class Layout:
    dp: int = 1
    fsdp: int = 1
    tp: int = 1
    pp: int = 1
    zero: int = 0
    microbatches: int = 1
    schedule: str = "1f1b"
    recompute: float = 0.0
    reshard: int = 1

    def __post_init__(self) -> None:
        for key in KEYS:
            _check_value(key, getattr(self, key))

    @property
    def devices(self) -> int:
        return self.dp * self.fsdp * self.tp * self.pp

    @property
    def replicas(self) -> int:
        return self.dp * self.fsdp

    def __str__(self) -> str:
        parts = ["single"] if self.devices == 1 else []
        for key in fields(self):
            value = getattr(self, key.name)
            if value != key.default:
                parts.append(f"{key.name}={str(value).removesuffix('.0')}")
        return ",".join(parts)


KEYS = tuple(key.name for key in fields(Layout))


def recasts_weights(fsdp: int, pp: int) -> bool:
    """Whether backward casts the weights to 16 bits again, because kept copies would undo their split."""
    return fsdp > 1 or pp > 1


@dataclass(frozen=True)
class LayoutRequest:
    """What the user pinned. Every other key is the planner's to choose."""

    fixed: dict[str, Any] = field(default_factory=dict)
    """Holds either all four degrees or, under "auto", none."""

    @property
    def is_auto(self) -> bool:
        return "dp" not in self.fixed


def parse_layout(text: str) -> LayoutRequest:
    """Reads "auto", "single" or `key=value` pairs. The two words may be followed by pairs too."""
    parts = [part.strip() for part in text.lower().split(",")]
    word = parts.pop(0) if parts[0] in ("auto", "single") else None
    fixed: dict[str, Any] = {}
    for part in parts:
        key, value = _parse_pair(part, text)
        if key in fixed:
            raise LayoutError(f"The layout {text!r} names {key} twice. Keep one.")
        fixed[key] = value
    for key in DEGREES:
        if word and key in fixed and (word == "auto" or fixed[key] > 1):
            raise LayoutError(f"The layout {text!r} has both {word} and {key}={fixed[key]}. Keep one.")
    return LayoutRequest(fixed if word == "auto" else dict.fromkeys(DEGREES, 1) | fixed)


def _parse_pair(part: str, text: str) -> tuple[str, Any]:
    key, equals, written = (piece.strip() for piece in part.partition("="))
    if not equals or key not in KEYS:
        nearest = get_close_matches(key, [*KEYS, "auto", "single"], n=1, cutoff=0.5)
        found = f"the unknown key {key!r}" if equals else f"{part!r}, which is not key=value"
        hint = f" Did you mean {nearest[0]}?" if nearest and nearest[0] != key else ""
        raise LayoutError(
            f"The layout {text!r} has {found}.{hint} Write 'auto', 'single', or pairs such as 'dp=2' or "
            f"'pp=2,microbatches=4'. The keys are {', '.join(KEYS)}."
        )
    value: Any
    try:
        value = written if key == "schedule" else float(written) if key == "recompute" else int(written)
    except ValueError:
        value = written
    _check_value(key, value)
    return key, value


def _check_value(key: str, value: object) -> None:
    if key == "schedule":
        valid, wanted = value in SCHEDULES, f"one of {', '.join(SCHEDULES)}"
    elif key == "recompute":
        valid, wanted = isinstance(value, int | float) and 0 <= value <= 1, "a share from 0 to 1"
    elif key == "zero":
        valid = type(value) is int and value in (0, 1)
        wanted = "0 or 1. To shard gradients and weights too, use fsdp"
    elif key == "reshard":
        valid, wanted = type(value) is int and value in (0, 1), "0 or 1"
    else:
        valid = type(value) is int and 1 <= value <= MAX_COUNT
        wanted = f"a whole number from 1 to {MAX_COUNT}"
    if not valid or isinstance(value, bool):
        raise LayoutError(f"{key}={value} cannot be part of a layout: {key} must be {wanted}.")
