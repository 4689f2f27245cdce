"""`Networks`: which parts of a LightningModule get a plan, for the length of one `fit`, `test` or the like.

A plan serves one call. So where the steps call several trained networks, as a GAN's do, each gets its own.
"""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.optim import Optimizer

from shardwise._torch_compat import is_in_backward
from shardwise.integrations.lightning.calls import Stage, StepRuntime
from shardwise.loop.start import Options
from shardwise.model.optimizer import optimized
from shardwise.model.patching import override
from shardwise.model.units import is_composite, unwrap
from shardwise.planning.planner import read_layout
from shardwise.spec.plan import Plan

_LOOSE_SHARE = 0.1
"""Up to this share of the parameters may lie outside the networks. Every rank computes all of their work."""


class Networks:
    def __init__(
        self, module: LightningModule, options: Options, optimizers: Sequence[Optimizer], stage: Stage
    ) -> None:
        self._module, self._options, self._stage = module, options, stage
        self._undo = ExitStack()
        self._runtimes = {"": StepRuntime(module, options, stage)}
        self._has_optimizers = len(optimizers) > 1
        is_for_all = options.init_from or isinstance(read_layout(options.layout), Plan)
        self._apart = {} if is_for_all or not stage.is_fitting else separate_networks(module, optimizers)
        self._runtimes[""].takes_over = self._take_apart
        for each in module.modules():
            if getattr(each, "_trainer", None) is not None and isinstance(each, LightningModule):
                # Set-up saves and restores all that a module's attributes lead to, but follows no proxy.
                override(self._undo, each, "_trainer", weakref.proxy(each._trainer))
        for name, each in (("", module), *module.named_children()):
            if _has_forward(each) and (not name or is_composite(each)):
                override(self._undo, each, "forward", _Forward(self, name, each))

    @property
    def plans(self) -> dict[str, Plan]:
        return {name: each.plan for name, each in self._runtimes.items() if each.plan is not None}

    def forward(self, name: str, plain: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`self.forward(x)` passes by the gates, which are on `__call__`."""
        runtime, path = (
            (self._runtimes[name], "") if name in self._runtimes else (self._runtimes.get(""), name)
        )
        if runtime is None or runtime.gates.are_open or is_in_backward():
            return plain(*args, **kwargs)
        return runtime.call(path, "forward", args, kwargs)

    def close(self) -> None:
        """All ranks call it. Shards are joined on the host, where Lightning leaves a model anyway."""
        for runtime in self._runtimes.values():
            runtime.close(torch.device("cpu"))
        self._undo.close()

    def abandon(self) -> None:
        for runtime in self._runtimes.values():
            runtime.abandon()
        self._undo.close()

    def _take_apart(self, path: str) -> bool:
        """With one optimizer, a module's own `forward` is taken to reach all its networks."""
        if not self._apart or not (path or self._has_optimizers):
            is_partial = _numel(self._module.get_submodule(path)) < (1 - _LOOSE_SHARE) * _numel(self._module)
            self._runtimes[""].has_other_calls = is_partial or self._has_optimizers
            return False
        self._runtimes.pop("").close()
        for name, network in self._apart.items():
            self._runtimes[name] = StepRuntime(network, self._options, self._stage)
        return True


class _Forward:
    """Stands in a module's `forward` attribute. A copy of the module gets the plain method."""

    def __init__(self, networks: Networks, name: str, module: nn.Module) -> None:
        self._networks, self._name, self._module = networks, name, module
        self.__wrapped__, self._is_method = module.forward, "forward" not in vars(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._networks.forward(self._name, self.__wrapped__, args, kwargs)

    def __reduce__(self) -> Any:
        if self._is_method:
            return partial, (type(self._module).forward, self._module)
        return partial, (self.__wrapped__,)


def separate_networks(module: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, nn.Module]:
    """The trained children by name, if there are several, which hold nearly all and share nothing."""
    trained = {each for optimizer in optimizers for each in optimized(optimizer) if each.requires_grad}
    networks = {
        name: child
        for name, child in module.named_children()
        if _has_forward(child) and is_composite(child) and not trained.isdisjoint(child.parameters())
    }
    others = (child for name, child in module.named_children() if name not in networks)
    loose = {*module.parameters(recurse=False), *(each for child in others for each in child.parameters())}
    parts = [loose, *(set(each.parameters()) for each in networks.values())]
    everything = list(module.parameters())
    if len(networks) < 2 or sum(map(len, parts)) > len(everything) or any(each.is_meta for each in loose):
        return {}
    if any(map(nn.parameter.is_lazy, everything)):
        return {}
    is_covered = sum(each.numel() for each in loose) <= _LOOSE_SHARE * _numel(module)
    return networks if is_covered else {}


def _numel(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def _has_forward(module: nn.Module) -> bool:
    """One that was written for it, and that no wrapper such as `torch.compile` stands before."""
    is_own = type(module).forward not in (nn.Module.forward, LightningModule.forward)
    return is_own and unwrap(module) is module
