"""Finding modules that hold both matrices of a pair themselves, as a stack of experts does.

Their code is left as it is. It is only asked whether its results on shards add up to the full result.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import pairwise, product
from math import gcd

import torch
from torch import Tensor

from shardwise.analysis.tensor.layers import Layers, within
from shardwise.analysis.tensor.reductions import Reductions
from shardwise.analysis.tensor.regions import hides_dropout
from shardwise.analysis.tensor.trials import HostCall, Noise, agree, tolerance_for
from shardwise.analysis.trace import Node, Trace, Value
from shardwise.data.tree import tensors_in
from shardwise.model.patching import override
from shardwise.model.tensor_parallel_plan import Division, Experts, SplitParameter

_ALIGNED_NUMEL = 8
"""Grouped products need rows of a multiple of 16 bytes."""


@dataclass(eq=False)
class ExpertStack:
    """Such a module as the trace shows it."""

    name: str
    forms: list[Experts]
    entering: list[Value]
    """Tensors from outside that need a gradient."""
    result: Value
    interior: set[Node]
    kind: object


def find_stacks(layers: Layers, trace: Trace) -> Iterator[ExpertStack]:
    for name in list(layers.nodes):
        module, parameters = layers.modules[name], layers.own_parameters(name)
        read = sorted(
            (attribute for attribute, parameter in parameters.items() if layers.readers[parameter]),
            key=lambda attribute: min(node.index for node in layers.readers[parameters[attribute]]),
        )
        shapes = {attribute: tuple(layers.parameters[parameters[attribute]].shape) for attribute in read}
        forms = list(_forms(name, shapes)) if name and len(read) == len(list(module.parameters())) else []
        if not forms or not layers.is_private(name) or any(map(hides_dropout, module.modules())):
            continue
        nodes = {node: None for node in trace.nodes if within(node.module, name)}
        inputs = dict.fromkeys(value for node in nodes for value in node.inputs)
        entering = [x for x in inputs if x.requires_grad and x.producer not in nodes]
        entering = [x for x in entering if x.parameter not in parameters.values()]
        outputs = (value for node in nodes for value in node.outputs)
        leaving = [x for x in outputs if any(later not in nodes for later in x.consumers)]
        changes_state = any(within(buffer, name) for buffer in trace.changed_buffers)
        if len(leaving) == 1 and not changes_state and not any(node.random for node in nodes):
            up, down = (parameters[part.name] for part in forms[0].parts[:2])
            kind = type(module), tuple(shapes.items()), frozenset(node.operator for node in nodes)
            yield ExpertStack(name, forms, entering, leaving[0], _between(list(nodes), up, down), kind)


def _forms(module: str, shapes: dict[str, tuple[int, ...]]) -> Iterator[Experts]:
    """The ways to shard a module's parameters, whose `shapes` are in the order of their first use."""
    most_dims = max(map(len, shapes.values()), default=0)
    matrices = [name for name, shape in shapes.items() if len(shape) == most_dims]
    biases = [name for name, shape in shapes.items() if len(shape) == most_dims - 1]
    if most_dims not in (2, 3) or len(matrices) != 2 or len(matrices) + len(biases) != len(shapes):
        return
    up, down = matrices
    for up_dim, down_dim in ((-2, -1), (-1, -2)):
        outputs, width = shapes[up][up_dim], shapes[down][down_dim]
        if outputs not in (width, 2 * width) or shapes[up][down_dim] != shapes[down][up_dim]:
            continue
        grains = width // gcd(width, _ALIGNED_NUMEL)
        rowwise = SplitParameter(down, most_dims + down_dim, Division((width,), grains))
        choices = [(True, False) if shapes[name][-1] == outputs else (False,) for name in biases]
        layouts = dict.fromkeys([(width,) * (outputs // width), (outputs,)]) if grains > 1 else {}
        for sections, is_sharded in product(layouts, product(*choices)):
            division = Division(sections, grains)
            inner = [name for name, chosen in zip(biases, is_sharded, strict=True) if chosen]
            parts = SplitParameter(up, most_dims + up_dim, division), rowwise
            parts_of_biases = (SplitParameter(name, most_dims - 2, division) for name in inner)
            yield Experts(module, (*parts, *parts_of_biases), tuple(x for x in biases if x not in inner))


def _between(nodes: list[Node], up: str, down: str) -> set[Node]:
    """The two products, and the operators from one to the other."""
    interior: set[Node] = set()
    narrow: set[Value] = set()
    of_down: set[Value] = set()  # Its casts, and their views.
    for node in nodes:
        reads_down = [value.parameter == down or value in of_down for value in node.inputs]
        if any(reads_down) or any(value.parameter == up or value in narrow for value in node.inputs):
            interior.add(node)
            narrow.update(() if any(reads_down) else node.outputs)
            of_down.update(node.outputs if all(reads_down) else ())
    return interior


@dataclass(eq=False)
class ExpertsTrial:
    """Finds the form in which a stack's shards add up to its full result."""

    stack: ExpertStack
    forms: list[Experts]
    passed: Experts | None = None
    """The first of `forms` that is right."""

    @property
    def host(self) -> str:
        return self.stack.name

    def assume(self) -> None:
        self.passed = self.forms[0]

    def attempt(self, call: HostCall, noise: Noise, degree: int) -> None:
        arguments = Counter(tuple(tensor.shape) for tensor in set(tensors_in(call.inputs)))
        if Counter(value.shape for value in self.stack.entering) <= arguments:
            self.passed = next((form for form in self.forms if _is_right(form, call, noise, degree)), None)


def _is_right(form: Experts, call: HostCall, noise: Noise, degree: int) -> bool:
    grains = form.parts[0].division.grains
    degree = min(degree, grains)
    even = [grains * index // degree for index in range(degree + 1)]
    with suppress(Exception):  # A wrong form usually fails on a shape, in the model's own code.
        whole, sharded = Reductions(), Reductions()
        full = _run(form, call, noise, whole, 0, grains)
        # The finest shard, beside the rest, vouches for other degrees that the planner may choose.
        for stops in (even, [0, 1, grains]):
            shards = [_run(form, call, noise, sharded, *span) for span in pairwise(stops)]
            totals = [torch.stack(each).float().sum(0) for each in zip(*shards, strict=True)]
            if not agree(totals, full, tolerance_for(full, call.workload.precision)):
                return False
        # The second product sums over the split features by design.
        if any(name != "matmul" for name, _ in sharded.extents - whole.extents):
            return False
        return bool(full[0].any() and full[0].isfinite().all())
    return False


def _run(
    form: Experts, call: HostCall, noise: Noise, reductions: Reductions, first: int, last: int
) -> list[Tensor]:
    """The result on these grains of noise, and its arguments' gradients."""
    module = call.workload.model.get_submodule(form.module)
    is_stacked = module.get_parameter(form.parts[0].name).dim() == 3
    parts = {part.name: part for part in form.parts}
    leaves: list[Tensor] = []

    def copy_of(tensor: Tensor) -> Tensor:
        # A leaf refuses to be written in place, which no rank could do for the others.
        copy = tensor.detach().clone()
        leaves.extend([copy.requires_grad_()] if copy.is_floating_point() else [])
        return copy

    with ExitStack() as undo, torch.enable_grad():
        for key, (name, parameter) in enumerate(module.named_parameters()):
            # One expert stands for all, which keeps the check small beside the stack.
            shape = (1, *parameter.shape[1:]) if is_stacked else tuple(parameter.shape)
            values = noise.make(shape, key).to(parameter.dtype) / shape[-1] ** 0.5
            if (part := parts.get(name)) is not None:
                spans = part.division.spans(first, last)
                values = torch.cat([values.narrow(part.dim, a, b - a) for a, b in spans], part.dim)
            elif first > 0:
                values = values * 0
            values = values.expand(len(parameter), *values.shape[1:]) if is_stacked else values
            override(undo, module, name, values)
        with reductions:
            result = call.run(copy_of)
        incoming = noise.make(tuple(result.shape), -1).to(result.dtype)
        return [result, *torch.autograd.grad(result, leaves, incoming, materialize_grads=True)]
