"""Recomputation in backward: of a unit's activations, and of autocast's 16-bit copies of parameters.

Autograd would keep those copies until backward: half of the full model's bytes for each live microbatch,
however `fsdp` shards the parameters.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from shardwise._torch_compat import RunningNorm, cast_source, checkpoints_diverted, version
from shardwise.data.rng_state import RNGState, rng_state_kept
from shardwise.model.intercept import UnitCall
from shardwise.parallel.context import ParallelContext
from shardwise.spec.layout import recasts_parameters
from shardwise.spec.structure import Structure


class Recompute:
    """Runs a unit's call plainly, or under activation checkpointing where the plan or the model asks."""

    def __init__(self, structure: Structure, context: ParallelContext, *, drops_casts: bool) -> None:
        self._calls = structure.calls
        self._device = context.device
        self._recomputed = frozenset(context.plan.recomputed)
        self._drops_casts = drops_casts and recasts_parameters(context.layout.fsdp, context.layout.pp)

    def run(self, call: UnitCall, call_index: int | None) -> Any:
        if call_index is not None and torch.is_grad_enabled():
            traced = self._calls[call_index]
            is_asked = call.checkpointed and (traced.checkpointed or traced.recomputable)
            if call_index in self._recomputed or is_asked:
                return _run_checkpointed(call, self._device)
        with casts_dropped() if self._drops_casts else nullcontext():
            return call.run()


def _run_checkpointed(call: UnitCall, device: torch.device) -> Any:
    # torch would keep only its own generators' state, and a block may draw from Python's or numpy's.
    first_state = RNGState(device)
    if device.type == "cuda":
        first_state.restore()  # Makes cuDNN's RNNs restart their own dropout state here, in both runs.
    has_run = False

    def run(_anchor: torch.Tensor) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return call.run()
        with rng_state_kept(device), _statistics_kept(call.module), checkpoints_diverted(lambda: True):
            first_state.restore()
            return call.run()

    anchor = torch.empty(0, device=device)  # Tells torch whose autocast state to bring back.
    return checkpoint(run, anchor, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def _statistics_kept(unit: nn.Module) -> Iterator[None]:
    """Shields the running statistics from a second run, as the first has already moved them."""
    with ExitStack() as undo:
        for norm in (module for module in unit.modules() if isinstance(module, RunningNorm)):
            for name, buffer in list(norm.named_buffers(recurse=False)):
                undo.callback(setattr, norm, name, buffer)
                setattr(norm, name, buffer.clone())
        yield


def casts_dropped() -> AbstractContextManager[None]:
    """Inside, autograd saves a parameter in place of its 16-bit copy, and casts it again in backward."""
    return saved_tensors_hooks(_pack, lambda restore: restore())


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    parameter = cast_source(tensor)
    if not isinstance(parameter, nn.Parameter):
        return _unchanged(tensor.detach())
    source, dtype = _unchanged(parameter), tensor.dtype
    view = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: source().detach().to(dtype).as_strided(*view)


def _unchanged(tensor: Tensor) -> Callable[[], Tensor]:
    """Autograd leaves this check to whoever hooks its saved tensors."""
    saved_version = version(tensor)

    def restore() -> Tensor:
        if version(tensor) != saved_version:
            raise RuntimeError(
                f"A tensor of shape {tuple(tensor.shape)} that backward needs was modified by an inplace "
                "operation after the forward had used it."
            )
        return tensor

    return restore
