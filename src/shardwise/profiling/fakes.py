"""Running a workload on weights that have shapes and no data.

Only the weights are fake, with whatever is computed from them. The batch and the buffers stay real, so
code that looks at a mask or draws a number to skip a layer takes the path that it takes in training.
"""

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.data.tree import tensors_in
from shardwise.model.placeholders import replace_weights
from shardwise.model.workload import Workload
from shardwise.torch_private import DispatchMode, fake_tensor_mode, is_fake

_LARGEST_REAL_BYTES = 16 * 2**20
_INDEXING = (torch.ops.aten.index.Tensor, torch.ops.aten.index_put.default, torch.ops.aten.index_put_.default)


@contextmanager
def faked(workload: Workload) -> Iterator[Workload]:
    """The workload to use inside. The user's modules get their own weights back at the end."""
    mode = fake_tensor_mode()
    roots = (workload.model, *workload.frozen)
    with workload.training_setup(), mode:
        fakes: dict[Tensor, nn.Parameter] = {
            weight: nn.Parameter(torch.empty(weight.shape, dtype=dtype), weight.requires_grad)
            for weight, dtype in _types(workload, roots)
        }
    optimizer = copy.copy(workload.optimizer)
    optimizer.param_groups = [
        group | {"params": [fakes[weight] for weight in group["params"]]} for group in optimizer.param_groups
    ]
    with ExitStack() as undo:
        for root in roots:
            undo.callback(replace_weights, root, {fake: weight for weight, fake in fakes.items()})
            replace_weights(root, fakes)
        # torch logs a traceback for an operator that it cannot fake. The real run that follows is no failure.
        logger = logging.getLogger(type(mode).__module__)
        undo.callback(setattr, logger, "disabled", logger.disabled)
        logger.disabled = True
        undo.enter_context(_Frugal(mode))
        yield replace(workload, optimizer=optimizer)


def _types(workload: Workload, roots: tuple[nn.Module, ...]) -> list[tuple[Tensor, torch.dtype]]:
    return [(weight, workload.policy.compute_dtype(weight)) for root in roots for weight in root.parameters()]


class _Frugal(DispatchMode):
    """Fakes any large tensor that real ones would make, such as the mask of a long sequence."""

    def __init__(self, mode: Any) -> None:
        super().__init__()
        self._mode = mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten._grouped_mm.default:
            return _grouped_product(*args, **kwargs)
        if func in _INDEXING and is_fake(args[0]):
            args = (args[0], _without_masks(args[1]), *args[2:])
        if not (types or func.is_view or func._schema.is_mutable):
            with suppress(Exception):  # It needs values, which it is about to get.
                with self._mode:
                    result = func(*args, **kwargs)
                made = [tensor for tensor in tensors_in(result) if is_fake(tensor)]
                if sum(tensor.nbytes for tensor in made) > _LARGEST_REAL_BYTES:
                    return result
        return func(*args, **kwargs)


def _without_masks(indices: list[Tensor | None]) -> list[Tensor | None]:
    """A real mask as the positions that it picks, whose number a fake operator would not know."""
    plain: list[Tensor | None] = []
    for index in indices:
        is_real_mask = index is not None and index.dtype == torch.bool and index.dim() and not is_fake(index)
        plain += index.nonzero().unbind(1) if index is not None and is_real_mask else [index]
    return plain


def _grouped_product(left: Tensor, right: Tensor, offs: Any = None, *_: Any, **__: Any) -> Tensor:
    """torch's own fake takes only bf16, though the kernel takes any type."""
    groups = [len(left if offs is None else offs)] if left.dim() == right.dim() else []
    return (right if is_fake(right) else left).new_empty([*groups, left.shape[-2], right.shape[-1]])
