"""What a forward changes in the model, and which layouts would change it otherwise than one device does.

State is *carried* if a forward leaves, or computes, something else for having run before: a counter, or a
momentum teacher. A cache is not, nor is a clamp of the weights. Carried state needs one forward a step.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from math import isclose
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.analysis.trace import Trace
from shardwise.analysis.tracer import forward_only
from shardwise.data.batch import resize_rows, to_device
from shardwise.data.rng_state import rng_state_kept
from shardwise.data.tree import map_tensors
from shardwise.model.patching import swap_data
from shardwise.model.probe import Probe
from shardwise.model.rng import seed_everything
from shardwise.model.trial import OUTSIDE
from shardwise.spec.layout import BATCH_AXES, axes_except
from shardwise.spec.structure import Structure

_UNKNOWN = "some state"


@dataclass(frozen=True)
class ForwardState:
    """What a training forward changes, by the names of parameters, buffers and attributes."""

    written_parameters: frozenset[str] = frozenset()
    changed: tuple[str, ...] = ()
    carried: tuple[str, ...] = ()
    drawn: tuple[str, ...] = ()
    """The parameters and carried state that depend on random numbers."""
    refusals: dict[str, str] = field(default_factory=dict)


class _Outcome(NamedTuple):
    loss: float
    state: dict[str, list[Any]]


def find_state(probe: Probe, traced: Trace, *, values: bool) -> ForwardState:
    """With `values=False` nothing runs, and only what the trace shows is found."""
    written = frozenset(traced.written_parameters)
    if not (traced.changes_state and values):
        return ForwardState(written, changed=tuple(sorted(written)))
    workload, rows = probe.workload, traced.rows
    batches = [resize_rows(each, rows, workload.batch_format) for each in islice(workload.examples(1), 2)]
    batch, earlier = batches[0], batches[-1]
    run = partial(_run, probe, written)
    try:
        alone, after_another, reseeded = run([batch], 0), run([earlier, batch], 0), run([batch], 1)
    except Exception:  # Memory is short, or the disturbed parameters are out of range.
        return ForwardState(written, changed=tuple(sorted(written)), carried=(*sorted(written), _UNKNOWN))
    carried = _differing(alone, after_another)
    half = workload.policy.half_dtype or (torch.bfloat16 if probe.has_16_bit_parameters else None)
    if not carried and not _is_close(alone.loss, after_another.loss, torch.finfo(half).eps if half else 1e-5):
        carried = [_UNKNOWN]
    parameters = {name for root in workload.roots for name, _ in root.named_parameters()}
    drawn = [name for name in _differing(alone, reseeded) if name in parameters]
    return ForwardState(
        written, changed=tuple(after_another.state), carried=tuple(carried), drawn=tuple(drawn)
    )


def state_refusals(
    state: ForwardState, traced: Trace, structure: Structure, *, has_microbatches: bool
) -> dict[str, str]:
    """The layout keys that forward's changes rule out. `has_microbatches`: nothing else rules out those."""
    refusals: dict[str, str] = {}
    specs = {each.name: each for each in structure.parameters}
    for name, calls in traced.written_parameters.items():
        refusals.setdefault("fsdp", f"the forward gives {name} new values, which fsdp would lose")
        if None in calls or len({structure.calls[x].unit for x in specs[name].segments}) > 1:
            refusals.setdefault("pp", f"the forward writes {name} from outside the one layer that uses it")
        elif name in traced.versioned_writes and has_microbatches and not state.carried:
            refusals.setdefault(
                "pp", f"the forward writes {name} while another microbatch's backward needs it"
            )
    for name in state.carried:
        why = f"each forward carries on {name} from the last"
        refusals.setdefault("microbatches", f"{why}, which would happen several times in a step")
        # Buffers close only the cuts that they must, and a parameter's own layer runs once on one stage.
        if name not in traced.changed_buffers and name not in traced.written_parameters:
            refusals.setdefault("pp", f"{why}, and no stage of a pipeline runs all of the forward")
    for name in state.drawn[:1]:
        why = f"the forward writes random numbers to {name}, and each replica would draw its own"
        refusals |= dict.fromkeys((*BATCH_AXES, "microbatches"), why)
    return refusals


def own_backward_refusals(probe: Probe, traced: Trace) -> dict[str, str]:
    """What is ruled out by an `autograd.Function` that runs modules, as its backward will run them again."""
    units = probe.workload.units
    with_grad = {call.unit for call in traced.calls if call.has_grad}
    unseen = [name for name, call in traced.run_by_functions.items() if call is None]
    if traced.has_function_in_glue:
        without = (call.unit for call in traced.calls if call.unit not in with_grad)
        unseen += [name for name in without if any(x.requires_grad for x in units[name].parameters())]
    for name in (*unseen, *traced.run_by_functions):
        why = f"an autograd.Function computes the gradients of {name} itself, and needs its parameters whole"
        return dict.fromkeys((*axes_except("dp"), "recompute") if unseen else ("tp",), why)
    return {}


def _run(probe: Probe, written: frozenset[str], batches: list[Any], seed: int) -> _Outcome:
    """Runs forwards one after another. The last starts from `seed`, and the others from other seeds."""
    workload = probe.workload
    with ExitStack() as stack:
        stack.enter_context(rng_state_kept(workload.device))
        stack.enter_context(probe.materialized(written))
        generator = torch.Generator().manual_seed(0)
        for parameter in map(workload.model.get_parameter, sorted(written)):
            if (
                parameter.is_floating_point()
            ):  # A teacher starts equal to its student, and a clamp starts idle.
                noise = torch.rand(parameter.shape, generator=generator, device="cpu").to(parameter)
                swap_data(stack, parameter, parameter.data * (1 + 30 * noise) + noise)
        trial = stack.enter_context(forward_only(probe))
        for number, batch in enumerate(batches, start=1 - len(batches)):
            seed_everything(workload.device, seed - 2 * number)
            loss, _ = workload.run(to_device(map_tensors(Tensor.clone, batch), workload.device))
        state = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), trial.state())
        return _Outcome(float(loss.detach()), state)


def _differing(one: _Outcome, other: _Outcome) -> list[str]:
    names = sorted({**one.state, **other.state}, key=lambda name: name == OUTSIDE)
    return [name for name in names if not _is_alike(one.state.get(name), other.state.get(name))]


def _is_alike(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_alike, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return _is_close(one, other, 1e-6)
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return type(one) is type(other) and one == other
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    one, other = one.to_dense(), other.to_dense()
    if not one.is_floating_point():
        return torch.equal(one, other)
    allowed = 4 * torch.finfo(one.dtype).eps  # A projection may move its own result by a rounding.
    one, other = (each.double().nan_to_num(0, 0, 0) for each in (one, other))
    return bool((one - other).norm() <= allowed * other.norm())


def _is_close(one: float, other: float, tolerance: float) -> bool:
    return repr(one) == repr(other) or isclose(one, other, rel_tol=tolerance)
