"""TRL's own metrics, as sums and means that the engine combines over a batch's slices.

TRL gathers tensors from all processes inside its loss, reduces them, and keeps `.item()` of that. Here the
gather gives a stand-in that notes the reduction. So the values are the whole batch's, and nothing is read
from the device, or decided by one slice's values.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn, Self

from torch import Tensor

from shardwise.integrations.transformers.trainer.versions import moved
from shardwise.model.patching import override
from shardwise.model.workload import Summed

PART_OF_THE_LOSS = True

_ONLY_LOG = frozenset({"trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"})
"""The modules that are known to use what they gather for nothing else. Any other gets the tensor itself."""
_TOKENS = "trl tokens"


class _StandIn:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def item(self) -> Self:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else _unknown(name)

    def __bool__(self) -> NoReturn:
        raise _unknown("a condition")


class _Gathered(_StandIn):
    def sum(self) -> "_Sum":
        return _Sum(self.tensor.detach().sum())

    def mean(self) -> _StandIn:
        return _StandIn(self.tensor.detach().mean())


class _Sum(_StandIn):
    def __truediv__(self, divisor: "_Sum") -> "_Quotient":
        return _Quotient(self.tensor, divisor.tensor)

    def __gt__(self, zero: int) -> bool:
        """TRL asks this of a divisor, and logs 0 otherwise. So does `replay`."""
        return True

    def __floordiv__(self, number: int) -> "_Sum":
        return _Sum(self.tensor // number)

    def __radd__(self, number: int) -> "_Sum":
        return _Sum(self.tensor + number)


class _Quotient(_StandIn):
    def __init__(self, tensor: Tensor, divisor: Tensor) -> None:
        super().__init__(tensor)
        self.divisor = divisor


def record(undo: ExitStack, host: Any) -> Callable[[], dict[str, Any]]:
    """Until `undo` is closed, the host's metrics are kept from it. The function gives them."""
    if not isinstance(getattr(host, "_metrics", None), dict):
        return dict
    by_mode: dict[str, dict[str, list[Any]]] = defaultdict(partial(defaultdict, list))
    override(undo, host, "_metrics", by_mode)
    if hasattr(host, "_total_train_tokens"):
        override(undo, host, "_total_train_tokens", 0, force=True)
    for name in ("gather", "gather_for_metrics"):
        override(undo, host.accelerator, name, _gather)

    def recorded() -> dict[str, Any]:
        found: dict[str, Any] = {}
        for mode, metrics in by_mode.items():
            for key, values in metrics.items():
                for number, value in enumerate(values):
                    found |= _as_metrics(f"{mode} {number} {key}", value)
        return found

    return recorded


def replay(host: Any, metrics: Mapping[str, float]) -> None:
    """Gives the host what its loss would have kept of the whole batch."""
    for name, value in metrics.items():
        kind, _, place = name.partition(":")
        if kind in ("trl", _TOKENS):
            mode, _, key = place.split(" ", 2)
            divisor = metrics.get(f"trl divisor:{place}", 1)
            if kind == _TOKENS:
                host._total_train_tokens += round(value)
                host._metrics[mode][key] = [host._total_train_tokens]
            else:
                host._metrics[mode][key].append(value / divisor if divisor else 0.0)


def _gather(tensor: Any, use_gather_object: bool = False) -> Any:
    return _Gathered(tensor) if sys._getframe(1).f_globals.get("__name__") in _ONLY_LOG else tensor


def _as_metrics(place: str, value: Any) -> dict[str, Any]:
    number = value.tensor if isinstance(value, _StandIn) else value
    if place.endswith(" num_tokens"):  # A running total, which `record` has started from 0.
        return {Summed(f"{_TOKENS}:{place}"): number}
    if isinstance(value, _Quotient):
        return {Summed(f"trl:{place}"): number, Summed(f"trl divisor:{place}"): value.divisor}
    return {(Summed if isinstance(value, _Sum) else str)(f"trl:{place}"): number}


def _unknown(use: str) -> Exception:
    return moved("trl", f"its loss uses what it gathers in {use}")
