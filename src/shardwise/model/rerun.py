"""`FirstRun`: the state in which a unit's call ran, to run it again in that state during backward."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from shardwise._torch_compat import RunningNorm, checkpoints_diverted, own_buffers, version
from shardwise.data.rng_state import RNGState, rng_state_kept
from shardwise.data.tree import with_new_containers
from shardwise.errors import LayoutError
from shardwise.model.intercept import UnitCall
from shardwise.model.snapshot import Snapshot


class FirstRun:
    """Made just before a call. It keeps the unit's attributes and hooks, the arguments and the RNG state."""

    def __init__(self, call: UnitCall, device: torch.device) -> None:
        self._call = replace(call, inputs=with_new_containers(call.inputs))
        self._device = device
        self._attributes = Snapshot([call.module], with_hooks=True)
        # Switching adapters also freezes and unfreezes them.
        self._requires_grad = [(each, each.requires_grad) for each in call.module.parameters()]
        skipped = statistics_of(call.module)
        held = (each for each in self._attributes.held if not (id(each) in skipped or each.is_inference()))
        self._versions = [(tensor, version(tensor)) for tensor in held]
        # torch would keep only its own generators' state, and a block may draw from Python's or numpy's.
        self._rng = RNGState(device)
        if device.type == "cuda":
            self._rng.restore()  # Makes cuDNN's RNNs restart their own dropout state here, in both runs.

    @contextmanager
    def again(self) -> Iterator[UnitCall]:
        """Inside, the call can run as it first did. What it changes this time is put back."""
        for tensor, count in self._versions:
            if version(tensor) != count:
                raise LayoutError(
                    f"{self._name_of(tensor)} was written in place after {self._call.name} had begun to run, "
                    "unlike at set-up, so backward cannot recompute that block. Use recompute=0."
                )
        with ExitStack() as undo:
            undo.enter_context(rng_state_kept(self._device))
            undo.enter_context(checkpoints_diverted(lambda: True))
            undo.callback(Snapshot([self._call.module], with_hooks=True).restore)
            self._rng.restore()
            self._attributes.restore()
            for parameter, requires_grad in self._requires_grad:
                if parameter.requires_grad != requires_grad:
                    undo.callback(parameter.requires_grad_, not requires_grad)
                    parameter.requires_grad_(requires_grad)
            undo.enter_context(statistics_kept(self._call.module))
            yield replace(self._call, inputs=with_new_containers(self._call.inputs))

    def release(self) -> None:
        """Lets go of the attributes' old values, once no backward will need them."""
        self._attributes, self._versions = Snapshot([]), []

    def _name_of(self, tensor: Tensor) -> str:
        names = (name for name, _, _, each in self._attributes.tensors() if each is tensor)
        return next((f"{self._call.name}.{name}" for name in names), "A tensor")


def statistics_of(root: nn.Module) -> set[int]:
    """The `id` of each of its norms' running statistics."""
    return {
        id(buffer) for norm in _norms(root) for buffer in own_buffers(norm).values() if buffer is not None
    }


@contextmanager
def statistics_kept(root: nn.Module) -> Iterator[None]:
    """Shields the running statistics from a run that does not count."""
    with ExitStack() as undo:
        for norm in _norms(root):
            for name, buffer in list(norm.named_buffers(recurse=False)):
                undo.callback(setattr, norm, name, buffer)
                setattr(norm, name, buffer.clone())
        yield


def _norms(root: nn.Module) -> list[nn.Module]:
    return [module for module in root.modules() if isinstance(module, RunningNorm)]
