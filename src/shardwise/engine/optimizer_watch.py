"""Watching each step of an optimizer that is not torch's own, since set-up tried only its first few."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from shardwise.analysis.update.check import is_known
from shardwise.analysis.update.watch import Finding, Need, UpdateWatch
from shardwise.errors import LayoutError
from shardwise.parallel.context import ParallelContext


class _Stop(BaseException):
    """Ends a step before an operator that would be wrong, past any handler of the optimizer's."""


class _Outcome(NamedTuple):
    finding: Finding | None
    has_written: bool

    def merged(self, other: "_Outcome") -> "_Outcome":
        findings = (each.finding for each in (self, other) if each.finding)
        return _Outcome(max(findings, default=None), self.has_written or other.has_written)


class WatchedStep:
    """The optimizer's step. It stops, on all ranks, where this rank's shards would not be enough for it."""

    def __init__(self, optimizer: Optimizer, context: ParallelContext, parameters: Iterable[Tensor]) -> None:
        self._optimizer, self._context = optimizer, context
        layout = context.layout
        in_use = {key for key in Need.WHOLE_MODEL.rules_out if getattr(layout, key) > (key != "zero")}
        least = next((need for need in Need if in_use.intersection(need.rules_out)), None)
        self._watch = None if least is None else UpdateWatch(optimizer, self._stop, least, parameters)
        self._finding: Finding | None = None

    def __call__(self) -> None:
        context, watch = self._context, self._watch
        with context.in_collectives():
            if watch is None or is_known(self._optimizer):
                self._optimizer.step()
                return
            self._finding = None
            with suppress(_Stop), watch.watching():
                self._optimizer.step()
            own = _Outcome(self._finding, bool(watch.written))
            finding, has_written = context.world.all_reduce_object("optimizer.step", own, _Outcome.merged)
        if finding is not None:
            context.is_broken = has_written
            raise LayoutError(
                f"In this step, {finding.reason(self._optimizer)} under {context.layout}. It did not do so "
                "at set-up. "
                + (
                    "Its update was stopped midway, so resume from the last checkpoint"
                    if has_written
                    else "No parameter was changed, so you can save now and resume"
                )
                + f" with layout='dp={context.layout.devices},zero=0'."
            )

    def _stop(self, finding: Finding) -> None:
        self._finding = finding
        raise _Stop
