"""Estimating how much of a step the replicas can divide, for a batch whose rows are unknown."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from shardwise._torch_compat import DispatchMode
from shardwise.analysis.tracer import forward_only
from shardwise.model.patching import wrap_call
from shardwise.model.probe import Probe
from shardwise.model.watch import SPLIT
from shardwise.profiling.kernels import kernel_of
from shardwise.whole_batch.splitter import Splits, call_site, splittable_modules

_FLOPS_PER_BYTE = 20
"""A device does about so many in the time that it moves a byte: fewer on a CPU, and more on a GPU."""


def split_fraction(probe: Probe, splits: Splits) -> float:
    """The part of a forward's work on the example, as `flops + 20 * bytes`, that split modules do."""
    workload, meter = probe.workload, _WorkMeter(splits)
    modules, batch = splittable_modules(workload), workload.sample(workload.example_rows)
    with forward_only(probe), ExitStack() as undo:
        for name in {site.scope.removeprefix(SPLIT) for site, rule in splits.items() if rule}:
            wrap_call(undo, modules[name], partial(meter.call, name))
        with meter:
            workload.run(batch)
    return meter.split_work / max(meter.work, 1.0)


class _WorkMeter(DispatchMode):
    def __init__(self, splits: Splits) -> None:
        super().__init__()
        self.work = self.split_work = 0.0
        self._splits, self._is_inside = splits, False

    def call(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        was_inside = self._is_inside
        self._is_inside = was_inside or self._splits.get(call_site(name, (args, kwargs))) is not None
        try:
            return forward(*args, **kwargs)
        finally:
            self._is_inside = was_inside

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if kernel := kernel_of(func, args, kwargs or {}, result):
            work = kernel.flops + _FLOPS_PER_BYTE * kernel.moved_bytes
            self.work += work
            self.split_work += work * self._is_inside
        return result
