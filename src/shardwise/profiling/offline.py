"""A profile that is counted, for devices that are not at hand."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.data.random_state import random_state_kept
from shardwise.errors import InputError, ShardwiseError
from shardwise.model.optimizers import optimizer_refusals
from shardwise.model.pairs import find_splits
from shardwise.model.splits import Splits
from shardwise.model.survey import Survey, survey
from shardwise.model.workload import Count, Loss, Workload
from shardwise.profiling.as_on_gpu import AsOnGpu
from shardwise.profiling.assembly import Costs, assemble
from shardwise.profiling.capacity import free_bytes
from shardwise.profiling.fakes import faked
from shardwise.profiling.piecewise import Piecewise
from shardwise.profiling.segments import count_segments
from shardwise.profiling.update import Update
from shardwise.spec.precision import Precision
from shardwise.spec.profile import Profile, Segment
from shardwise.spec.sizes import format_bytes

_HOST = torch.device("cpu")
_UNCHECKED = (
    "The model was only counted. A Trainer also checks, on real values, that slices of a batch add up to "
    "the whole, and keeps the batch whole if they do not."
)


def profile(
    model: nn.Module,
    optimizer: Optimizer,
    loss: Loss,
    example: Any,
    *,
    precision: Precision = "fp32",
    frozen: nn.Module | Sequence[nn.Module] = (),
    count: Count = None,
    compile: bool = False,
) -> Profile:
    """Counts what a GPU would do in one training step, for `shardwise.plan`.

    The arguments are the `Trainer`'s. It needs no GPU, no process group and no weights, so a large model
    can be built under `empty_weights()`. One profile serves any cluster, batch size and layout; only the
    shape of the example's rows matters. The model, the optimizer and the random state are left as they were.
    """
    workload = Workload.of(
        model, optimizer, loss, example, device=_HOST, precision=precision, frozen=frozen, count=count
    )
    with torch.device(_HOST):  # Whatever the script's default device is.
        return replace(_counted(workload), compiled=compile)


def _counted(workload: Workload) -> Profile:
    notes = [_UNCHECKED]
    try:
        with faked(workload) as fake_workload:
            surveyed, splits, segments = _count(fake_workload)
    except ShardwiseError:
        raise
    except Exception as error:
        _check_room(workload, error)
        surveyed = None
    if surveyed is None:  # Outside the handler, so that a fault in the user's code is shown once.
        surveyed, splits, segments = _count(workload)
        notes.append(
            "The model's code looks at values, so other data may cost more or less than the example."
        )
    with random_state_kept(_HOST):
        update = Update(workload, foreach=True)
        costs = Costs(segments, update.cost(), update.note)
        refusals = optimizer_refusals(workload.optimizer, _HOST)
    surveyed = replace(surveyed, refusals=surveyed.refusals | refusals, notes=(*surveyed.notes, *notes))
    return assemble(workload, surveyed, splits, costs)


def _count(workload: Workload) -> tuple[Survey, Splits, tuple[Segment, ...]]:
    with AsOnGpu():
        surveyed = survey(workload, values=False)
        assert surveyed.trace is not None
        splits = find_splits(workload, surveyed.trace, check_degree=None)
        with workload.probing():
            segments = count_segments(Piecewise(workload, surveyed.structure), surveyed.structure, splits)
    return surveyed, splits, segments


def _check_room(workload: Workload, error: Exception) -> None:
    """Real values need a unit's weights with their gradients and 16-bit copies, and as much again beside."""
    unit_bytes = (sum(weight.nbytes for weight in unit.parameters()) for unit in workload.units.values())
    needed_bytes, room_bytes = 5 * max(unit_bytes), free_bytes(_HOST, 1)
    if needed_bytes > room_bytes:
        raise InputError(
            f"The model does not run on tensors without data ({type(error).__name__}: {error}). Running it "
            f"on real ones takes about {format_bytes(needed_bytes)}, and {format_bytes(room_bytes)} is free. "
            "Profile it on a machine with more memory, or keep values from steering its code."
        ) from error
