"""Checking numerically that a region, run as one rank would, computes its shard of the full result."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from shardwise.analysis.tensor.layers import Linear
from shardwise.analysis.tensor.regions import Region
from shardwise.analysis.tensor.trials import HostCall, Noise, agree, tolerance_for
from shardwise.data.tree import tensors_in
from shardwise.model.patching import override
from shardwise.model.tensor_parallel_plan import Division, Pair
from shardwise.spec.precision import Precision


@dataclass
class Seen:
    row_inputs: list[Tensor] = field(default_factory=list)
    surroundings: list[Tensor] = field(default_factory=list)
    """What the columns received, which no share may change."""
    results: list[Tensor] = field(default_factory=list)


class Rehearsal:
    def __init__(self, region: Region, inner_weights: set[str], call: HostCall, noise: Noise) -> None:
        self._model, self._region, self._call, self._noise = call.workload.model, region, call, noise
        self._made: dict[tuple[str, int], Tensor] = {}
        self._parameters = {}
        for place, name in enumerate(sorted(inner_weights)):
            parameter = call.workload.model.get_parameter(name)
            values = 1 + noise.make(tuple(parameter.shape), -place) / 4
            self._parameters[name] = values.to(parameter.dtype).requires_grad_()

    def run(self, form: Pair, degree: int, index: int) -> Seen:
        seen, parts = Seen(), {part.name: part for part in form.parts}

        def column(layer: Linear, division: Division | None, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
            (x,) = (*args, *kwargs.values())
            seen.surroundings.append(x.detach().clone())
            whole = self._fixed("column", len(seen.surroundings), (*x.shape[:-1], layer.outputs))
            whole = whole.requires_grad_().to(_result_dtype(x), copy=True)
            return whole if division is None else division.shard(whole, degree, index)

        def row(layer: Linear, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
            (x,) = (*args, *kwargs.values())
            seen.row_inputs.append(x.clone())
            result = self._fixed("row", len(seen.row_inputs), (*x.shape[:-1], layer.outputs))
            return result.to(_result_dtype(x), copy=True)

        with ExitStack() as undo, torch.enable_grad():
            for matrix, layer in zip(form.colwise, self._region.columns, strict=True):
                self._replace(undo, f"{layer.name}.forward", partial(column, layer, matrix.division))
            for layer in self._region.rows:
                self._replace(undo, f"{layer.name}.forward", partial(row, layer))
            for name, values in self._parameters.items():
                if (part := parts.get(name)) is not None:
                    values = part.division.shard(values.movedim(part.dim, -1), degree, index)
                    values = values.movedim(-1, part.dim).contiguous()
                self._replace(undo, name, values)
            form.set_local_sizes(undo, self._model, degree, index)
            seen.results = tensors_in(self._call.run())
        return seen

    def gradients(self, seen: Seen, division: Division, degree: int, index: int) -> list[Tensor]:
        """What one rank's rows send back to the columns' whole outputs, and to the inner weights."""
        columns = [made for (role, _), made in self._made.items() if role == "column"]
        leaves = [*columns, *self._parameters.values()]
        outputs, incoming = [], []
        for place, x in enumerate(seen.row_inputs):
            if x.requires_grad:
                whole = self._fixed("gradient", place, (*x.shape[:-1], sum(division.sections)))
                outputs.append(x)
                incoming.append(division.shard(whole, degree, index).to(x.dtype))
        if not outputs:
            return []
        return list(torch.autograd.grad(outputs, leaves, incoming, materialize_grads=True))

    def _fixed(self, role: str, place: int, shape: tuple[int, ...]) -> Tensor:
        """The same noise in every run. The first run, of the whole, sets its shape."""
        if (role, place) not in self._made:
            self._made[role, place] = self._noise.make(shape, len(self._made) + 1)
        return self._made[role, place]

    def _replace(self, undo: ExitStack, path: str, value: object) -> None:
        owner, _, attribute = path.rpartition(".")
        override(undo, self._model.get_submodule(owner), attribute, value)


def _result_dtype(x: Tensor) -> torch.dtype:
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


@dataclass(eq=False)
class PairTrial:
    region: Region
    forms: list[Pair]
    inner_weights: set[str]
    passed: Pair | None = None
    """The first of `forms` that is right."""

    @property
    def host(self) -> str:
        return self.region.host

    def assume(self) -> None:
        self.passed = self.forms[0]

    def attempt(self, call: HostCall, noise: Noise, degree: int) -> None:
        rehearsal = Rehearsal(self.region, self.inner_weights, call, noise)
        self.passed = _first_right_form(rehearsal, self.forms, degree, call.workload.precision)


def _first_right_form(
    rehearsal: Rehearsal, forms: list[Pair], degree: int, precision: Precision
) -> Pair | None:
    division = forms[0].rowwise[0].division
    assert division is not None
    finest = division.grains
    if finest % degree:
        degree = min(degree, finest) if finest == sum(division.sections) else _smallest_factor(finest)

    def run_share(form: Pair, parts: int, index: int) -> Seen | None:
        seen = rehearsal.run(form, parts, index)
        shares = [division.shard(x, parts, index) for x in whole.row_inputs]
        is_share = agree(seen.row_inputs, shares, tolerance) and _is_undisturbed(seen, whole, tolerance)
        return seen if is_share else None

    def is_right(form: Pair) -> bool:
        totals = [torch.zeros_like(gradient) for gradient in whole_gradients]
        for index in range(degree):
            if (seen := run_share(form, degree, index)) is None:
                return False
            for total, gradient in zip(
                totals, rehearsal.gradients(seen, division, degree, index), strict=True
            ):
                total += gradient
        # The finest share vouches for the degrees in between, which the planner may also choose.
        is_fine = degree == finest or run_share(form, finest, finest - 1) is not None
        return is_fine and agree(totals, whole_gradients, tolerance)

    try:
        whole = rehearsal.run(forms[0], 1, 0)
        whole_gradients = rehearsal.gradients(whole, division, 1, 0)
    except Exception:  # The model's code does not accept noise.
        return None
    if not whole.row_inputs or not all(x.nan_to_num(0, 0, 0).any() for x in whole.row_inputs):
        return None
    tolerance = tolerance_for(whole.row_inputs, precision)
    for form in forms:
        with suppress(Exception):  # A wrong form usually fails on a shape, in the model's own code.
            if is_right(form):
                return form
    return None


def _is_undisturbed(seen: Seen, whole: Seen, tolerance: float) -> bool:
    """Whether the divided counts left the rest of the host alone.

    A result of another shape is an inner one, such as attention weights. The trace shows that those
    are not used.
    """
    alike = [pair for pair in zip(seen.results, whole.results, strict=True) if pair[0].shape == pair[1].shape]
    found, expected = [pair[0] for pair in alike], [pair[1] for pair in alike]
    return agree(seen.surroundings + found, whole.surroundings + expected, tolerance)


def _smallest_factor(number: int) -> int:
    return next(factor for factor in range(2, number + 1) if number % factor == 0)
