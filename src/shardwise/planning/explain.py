"""Why a layout was chosen, with the deciding figures, and what else a user should know of it."""

from collections.abc import Iterator

import numpy as np

from shardwise.planning.cost.communication import Route
from shardwise.planning.cost.compute import peak_flops
from shardwise.planning.cost.parameters import ParameterBytes
from shardwise.planning.estimates import TIE_MARGIN
from shardwise.planning.pricing import Priced
from shardwise.planning.problem import Problem
from shardwise.spec.precision import POLICIES
from shardwise.spec.quantities import counted, format_bytes, format_seconds
from shardwise.spec.rows import split_rows

_RATE_BYTES = 2.0**28
_SHOWN_SHARES = 8
_WORTH_A_NOTE = 1.1


def reasons(problem: Problem, chosen: Priced, others: list[Priced]) -> Iterator[str]:
    """Compares with the runner-up, with plain data parallelism and with one device."""
    fitting = [each for each in others if each.fits and _degrees(each) != _degrees(chosen)]
    data_parallel = [each for each in others if each.layout.dp == each.layout.devices > 1]
    widest = max(data_parallel, key=lambda each: (each.layout.dp, each.fits, -each.layout.zero), default=None)
    single = next((each for each in others if each.layout.devices == 1), None)
    if chosen.layout.devices == 1 and fitting:
        best = fitting[0]
        if best.seconds > chosen.seconds:
            yield (
                f"One device is faster: a whole step takes {format_seconds(chosen.seconds)} there, and "
                f"{format_seconds(best.seconds)} under the best split, {best.layout}, "
                f"which {_losses(problem, best)}."
            )
            fitting = []
    for rival in dict.fromkeys(each for each in (*fitting[:1], widest, single) if each):
        yield _comparison(problem, chosen, rival)
    if len(problem.cluster.devices) == 1:
        yield "There is one device, so there is nothing to split over."
    yield from settings(problem, chosen)


def settings(problem: Problem, chosen: Priced) -> Iterator[str]:
    """What the layout's own figures say, with nothing to compare them to."""
    layout = chosen.layout
    if layout.devices > 1:
        computing = format_seconds(chosen.time.compute_seconds)
        yield f"In a step, {layout} computes for {computing}, {_losses(problem, chosen)}."
    if not chosen.fits:
        yield f"{layout} does not fit: it {_need(chosen)}."
    elif chosen.candidate.recomputed:
        recomputed = f"{len(chosen.candidate.recomputed)} of {len(problem.blocks)} blocks"
        yield f"Recomputing {recomputed} trades time for memory: the layout {_need(chosen)}."
    if chosen.fits and layout.fsdp > 1 and not layout.reshard:
        yield f"reshard=0 gathers the weights once a step, and keeps them: the layout {_need(chosen)}."


def _comparison(problem: Problem, chosen: Priced, rival: Priced) -> str:
    name = "one device" if rival.layout.devices == 1 else str(rival.layout)
    if not rival.fits:
        subject = "The model does not fit one device" if rival.layout.devices == 1 else f"{name} does not fit"
        return f"{subject}: at best it {_need(rival)}."
    times = f"{format_seconds(chosen.seconds)} a step against {format_seconds(rival.seconds)}"
    ratio = rival.seconds / chosen.seconds
    if ratio * (1 + TIE_MARGIN) < 1:
        return f"{chosen.layout} is slower than {name} ({times}), but gives BatchNorm more rows at a time."
    if ratio < 1:
        return f"{chosen.layout} is as fast as {name}, within the error ({times}), and simpler."
    lead = f"{ratio:.2f}x faster than" if ratio >= 1.01 else "as fast as"
    if rival.layout.devices == 1:
        return f"{chosen.layout} is {lead} {name}: {times}."
    return f"{chosen.layout} is {lead} {name} ({times}), which {_losses(problem, rival)}."


def _losses(problem: Problem, priced: Priced) -> str:
    time = priced.time
    sent = sorted(_traffic(problem, priced), key=lambda each: -each[0])
    found = f"waits {format_seconds(time.communication_seconds)} for communication"
    if sent and sent[0][0] > 0:
        size, what, route = sent[0]
        found += f" (each device sends {format_bytes(size)} of {what} a step{_over(route)})"
    if priced.layout.pp > 1:
        found += f", idles {format_seconds(time.bubble_seconds)} in the pipeline's bubble"
    return f"{found} and updates for {format_seconds(time.update_seconds)}"


def _traffic(problem: Problem, priced: Priced) -> Iterator[tuple[float, str, Route]]:
    """What the busiest device sends in a step along each axis."""
    layout, placement = priced.layout, priced.candidate.placement
    count = problem.microbatches(placement.most_rows, layout.microbatches)
    held = ParameterBytes._make(column.reshape(-1, layout.pp).sum(axis=0).max() for column in priced.held)
    gradients = held.trainable_bytes
    if layout.dp > 1:
        yield float(placement.dp.wire_bytes("all_reduce", gradients / layout.fsdp)), "gradients", placement.dp
    if layout.fsdp > 1:
        holdings = problem.holdings(layout.tp)
        gathers = count * (1 + (holdings.backward_gathers & ~holdings.kept))
        gathered = (holdings.unit_bytes * gathers).sum() / layout.pp + held.loose_bytes
        scattered = count * holdings.unit_trainable_bytes.sum() / layout.pp + held.loose_trainable_bytes
        moved = (gathered if layout.reshard else held.gathered_bytes) + scattered
        yield float(placement.fsdp.wire_bytes("all_gather", moved)), "weights and gradients", placement.fsdp
    if layout.tp > 1:
        each = problem.sizes.exchange_wire_bytes(placement.tp, placement.most_rows / count)
        yield count * each / layout.pp, "activations", placement.tp
    if layout.pp > 1:
        rows, bounds = placement.most_rows / count, np.array(priced.bounds)
        sent = problem.sizes.entry.at(rows)[bounds[1:]] + problem.sizes.entry_gradient.at(rows)[bounds[:-1]]
        yield count * float(sent.reshape(-1, layout.pp).sum(axis=0).max()), "activations", placement.hops[1]
        yield float(held.tied_bytes) / layout.fsdp, "tied weights' gradients", placement.ends


def _over(route: Route) -> str:
    seconds = float(route.seconds("send", np.array(_RATE_BYTES)))
    return f" at {format_bytes(_RATE_BYTES / seconds)}/s" if seconds else ""


def _need(priced: Priced) -> str:
    fullest = max(priced.memory, key=lambda device: device.peak_bytes / device.limit_bytes)
    return f"needs {format_bytes(fullest.peak_bytes)} a device, of {format_bytes(fullest.limit_bytes)}"


def _degrees(priced: Priced) -> tuple[int, ...]:
    return priced.candidate.placement.degrees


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
