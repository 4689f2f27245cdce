"""Playing a pipeline's stages one after another on one rank, to see that they give the plain loss."""

from collections.abc import Sequence
from math import isclose, isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.model.intercept import UnitCall, intercepted
from shardwise.model.randomness import steady_draws
from shardwise.model.tracer import forward_only
from shardwise.model.workload import Workload
from shardwise.spec.plan import Stage
from shardwise.spec.structure import Structure
from shardwise.transforms.boundary import Manifest
from shardwise.transforms.call_order import CallOrder
from shardwise.transforms.replay import Replay, StageCalls, StageEnd

_ROWS = 2
_TOLERANCE = {None: 1e-3, "bf16": 3e-2, "fp16": 3e-2}
"""A stage that lacks something gives NaN or raises. A small difference is only another kernel's rounding."""


class Failure(NamedTuple):
    call: int
    why: str


def failed_cut(workload: Workload, structure: Structure, stages: Sequence[Stage]) -> Failure | None:
    starts = [stage.start for stage in stages[1:]]
    if not starts:
        return None
    with workload.probing(), steady_draws():
        plain = _loss(workload, structure, [])
        if not isfinite(plain) or not _fault(workload, structure, starts, plain):
            return None
        # The first cut that fails together with those before it.
        faults = ((x, _fault(workload, structure, starts[: starts.index(x) + 1], plain)) for x in starts)
        return next(Failure(start, fault) for start, fault in faults if fault)


def _fault(workload: Workload, structure: Structure, starts: list[int], plain: float) -> str | None:
    try:
        loss = _loss(workload, structure, starts)
    except Exception as error:
        return f"a trial run with a cut there failed ({type(error).__name__}: {error!s:.200})"
    if isclose(loss, plain, rel_tol=_TOLERANCE[workload.policy.rules.half], abs_tol=1e-6):
        return None
    return f"a trial run with a cut there gave the loss {loss:.6g}, not {plain:.6g}"


def _loss(workload: Workload, structure: Structure, starts: list[int]) -> float:
    message: tuple[Manifest, list[Tensor]] = Manifest(), []
    loss = None
    for start, stop in zip([0, *starts], [*starts, len(structure.calls)], strict=True):
        replay = Replay(StageCalls(structure, start, stop), workload.device, *message)
        loss = _run_stage(workload, replay, CallOrder(structure))
        manifest, tensors = replay.hand_on(stopped=loss is None) if stop < len(structure.calls) else message
        message = manifest, [each.detach().clone().requires_grad_(each.requires_grad) for each in tensors]
    return torch.nan if loss is None else loss


def _run_stage(workload: Workload, replay: Replay, order: CallOrder) -> float | None:
    def around(call: UnitCall) -> Any:
        return replay.around(call, order.next(call.name), UnitCall.run)

    batch = workload.sample(_ROWS)
    try:
        with forward_only(workload), steady_draws(), intercepted(workload.units, around):
            return float(workload.run(batch)[0].detach())
    except StageEnd:
        return None
