"""The gradient that the end of a loss sends into the model.

Slices' losses can add up while their gradients do not, as when a loss is divided by its own detached value.
A whole backward may not fit yet, but the code after the last few units does.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from shardwise.data.tree import tensors_in
from shardwise.model.intercept import UnitCall
from shardwise.model.out_of_memory import is_out_of_memory

_UNITS = 3
"""Enough for a model with several heads."""
_MOST_BYTES = 256 * 2**20

Gradients = dict[tuple[str, int], Tensor]
"""For each output of a unit, one number for each of its vectors."""


class Tail:
    """The autograd graph of one forward, from the last few units' outputs to the loss."""

    def __init__(self) -> None:
        self._stretches: deque[list[Tensor]] = deque()
        self._edges: deque[dict[tuple[str, int], GradientEdge]] = deque(maxlen=_UNITS)
        self._is_keeping = False

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Keeps what backward needs of the code between the latest units, and nothing else."""

        def pack(tensor: Tensor) -> tuple[list[Tensor], int]:
            if not self._is_keeping:
                return [], 0
            self._stretches[-1].append(tensor.detach())
            return self._stretches[-1], len(self._stretches[-1]) - 1

        try:
            with saved_tensors_hooks(pack, lambda packed: packed[0][packed[1]]):
                yield
        finally:
            self._edges.clear()  # The graph refers back to them, in a cycle that Python cannot see.

    def run(self, call: UnitCall) -> Any:
        self._is_keeping = False
        result = call.run()
        outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
        self._edges.append({(call.name, at): get_gradient_edge(each) for at, each in enumerate(outputs)})
        self._stretches.append([])
        if len(self._stretches) > _UNITS:
            self._stretches.popleft().clear()
        self._is_keeping = sum(tensor.nbytes for tensor in outputs) <= _MOST_BYTES
        return result

    def gradients(self, loss: Tensor, scale: float) -> Gradients:
        """The gradients of `loss` at the last units' outputs. Backward runs on `scale` times as much."""
        edges = {key: edge for of_unit in self._edges for key, edge in of_unit.items()}
        inner = graph_below(following for edge in edges.values() for following, _ in edge.node.next_functions)
        edges = {key: edge for key, edge in edges.items() if edge.node not in inner}
        try:
            found = torch.autograd.grad(
                loss, list(edges.values()), torch.full_like(loss, scale), allow_unused=True
            )
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return {}  # The way there leads through something that was not kept.
        return {key: _projected(x) / scale for key, x in zip(edges, found, strict=True) if x is not None}


def gradients_add_up(
    whole: Gradients, parts: Sequence[Gradients], factors: Sequence[float], tolerance: float
) -> bool:
    """Whether the slices' gradients, times their factors, are the whole's.

    They are compared sorted, which spares us from knowing which dimension holds the rows.
    """
    for key, gradient in whole.items():
        if all(key in part for part in parts):
            scaled = (part[key] * factor for part, factor in zip(parts, factors, strict=True))
            found, expected = torch.cat(list(scaled)).nan_to_num(0, 0, 0), gradient.nan_to_num(0, 0, 0)
            if found.shape == expected.shape:
                gap = found.sort().values - expected.sort().values
                if gap.norm() > tolerance * expected.norm():
                    return False
    return True


def graph_below(roots: Iterable[Any]) -> set[Any]:
    """The autograd nodes that a backward from `roots` would reach."""
    seen: set[Any] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return seen


def _projected(gradient: Tensor) -> Tensor:
    gradient = gradient.real.float()
    if gradient.ndim > 1:
        gradient = gradient @ torch.arange(1.0, gradient.shape[-1] + 1).to(gradient).square().sin()
    return gradient.flatten().double().cpu()
