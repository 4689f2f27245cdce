"""Putting a `Profile` together from what was surveyed, counted and timed."""

from dataclasses import dataclass

from shardwise.data.batch import batch_bytes, count_rows, resize_rows
from shardwise.model.splits import Splits
from shardwise.model.survey import Survey
from shardwise.model.workload import Workload
from shardwise.profiling.segments import line
from shardwise.spec.profile import OptimizerCost, Profile, Segment, Timings


@dataclass(frozen=True)
class Costs:
    """The part of a profile that takes time to find."""

    segments: tuple[Segment, ...]
    optimizer: OptimizerCost
    optimizer_note: str | None
    timings: Timings | None = None


def assemble(workload: Workload, survey: Survey, splits: Splits, costs: Costs) -> Profile:
    rows = count_rows(workload.example)
    one_row_bytes = batch_bytes(resize_rows(workload.example, 1))
    buffers = {buffer for module in (workload.model, *workload.frozen) for buffer in module.buffers()}
    frozen = {weight for module in workload.frozen for weight in module.parameters()}
    frozen -= set(workload.model.parameters())
    with workload.training_setup():
        frozen_bytes = sum(each.numel() * workload.policy.compute_dtype(each).itemsize for each in frozen)
    return Profile(
        model=type(workload.model).__name__,
        structure=survey.structure,
        segments=costs.segments,
        optimizer=costs.optimizer,
        precision=workload.precision,
        example_rows=rows,
        batch_bytes=line(1, one_row_bytes, rows, batch_bytes(workload.example)),
        constant_bytes=frozen_bytes + sum(buffer.numel() * buffer.element_size() for buffer in buffers),
        tensor_split=splits.summary,
        refusals=survey.refusals,
        notes=(*survey.notes, *filter(None, [costs.optimizer_note])),
        timings=costs.timings,
    )
