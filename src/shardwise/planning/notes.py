"""What a user should know about a plan, beside why it was chosen."""

from collections.abc import Iterator

from shardwise.planning.compute import peak_flops
from shardwise.planning.pricing import Priced
from shardwise.planning.problem import Problem
from shardwise.spec.precision import POLICIES
from shardwise.spec.shares import split_rows
from shardwise.spec.sizes import counted, format_seconds

_SHOWN_SHARES = 8
_WORTH_A_NOTE = 1.1


def notes(problem: Problem, chosen: Priced, others: list[Priced]) -> Iterator[str]:
    profile, layout = problem.profile, chosen.layout
    for name in dict.fromkeys(
        each.name for each in problem.fleet.kinds if not peak_flops(each, profile.precision)
    ):
        half = POLICIES[profile.precision].half
        other = "fp16" if half == "bf16" else "fp32"
        yield f'{name} lacks {half}, so it is priced at its fp32 rate. Use precision="{other}".'
    yield from _rows(problem, chosen)
    yield from profile.notes
    if layout.tp > 1:
        yield from profile.tensor_split.notes
    if layout.zero and layout.dp == 1:
        yield "zero=1 has no effect without dp."
    if not layout.reshard and layout.fsdp == 1:
        yield "reshard=0 has no effect without fsdp."
    if layout.schedule != "1f1b" and layout.pp == 1:
        yield f"schedule={layout.schedule} has no effect without pp."
    if idle := len(problem.cluster.devices) - layout.devices:
        yield f"{idle:,} of {len(problem.cluster.devices):,} devices {'is' if idle == 1 else 'are'} idle."
    yield from _all_cores(problem, chosen, others)
    yield from problem.cluster.assumptions


def _rows(problem: Problem, chosen: Priced) -> Iterator[str]:
    layout, shares, batch_size = chosen.layout, chosen.candidate.placement.shares, problem.batch_size
    rows = split_rows(batch_size, shares, problem.min_rows)
    if problem.profile.structure.batch_norm and (layout.replicas > 1 or layout.microbatches > 1):
        fewest = min(each // problem.microbatches(each, layout.microbatches) for each in rows if each)
        yield (
            f"BatchNorm takes its statistics over {counted(fewest, 'row')} at a time, not over "
            f"the batch's {batch_size}, so the result differs from one device's."
        )
    if max(shares) > min(shares) * 1.01:
        listed = ", ".join(map(str, rows[:_SHOWN_SHARES])) + (", ..." if len(rows) > _SHOWN_SHARES else "")
        yield f"The devices differ in speed, so the replicas take uneven shares of the batch: {listed} rows."
    if empty := rows.count(0):
        yield f"A batch of {batch_size} leaves {empty} of the {layout.replicas} replicas without rows."
    if (used := problem.microbatches(max(rows), layout.microbatches)) < layout.microbatches:
        yield f"A replica's rows fill only {used} of the {layout.microbatches} microbatches."


def _all_cores(problem: Problem, chosen: Priced, others: list[Priced]) -> Iterator[str]:
    timings = problem.profile.timings
    single = next((each for each in (chosen, *others) if each.layout.devices == 1 and each.fits), None)
    if timings and single and len(problem.cluster.devices) > 1:
        control_seconds = problem.control_seconds(1)
        seconds = (single.seconds - control_seconds) / timings.all_cores_speedup + control_seconds
        if seconds * _WORTH_A_NOTE < chosen.seconds:
            yield (
                f"One process with all the cores would be faster still, at about {format_seconds(seconds)} "
                "a step. Run the script with plain python."
            )
