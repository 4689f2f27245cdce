"""Telling which unit calls cost the same, so that one of each kind can stand for the rest."""

from typing import Any

import torch
from torch import Tensor, nn

from shardwise.data.tree import leaves, tensors_in
from shardwise.model.intercept import UnitCall
from shardwise.model.outline import Leaf, Outline
from shardwise.model.units import signature


class Repeats:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._signatures: dict[nn.Module, object] = {}
        self._kinds: dict[object, int] = {}
        self._outlines: dict[int, Outline] = {}

    def kind(self, call: UnitCall) -> int:
        if call.module not in self._signatures:
            self._signatures[call.module] = signature(call.module)
        inputs = tuple(
            (str(leaf.shape), leaf.dtype, leaf.requires_grad) if isinstance(leaf, Tensor) else type(leaf)
            for leaf in leaves(call.inputs)
        )
        key = self._signatures[call.module], inputs, torch.is_grad_enabled()
        return self._kinds.setdefault(key, len(self._kinds))

    def remember(self, kind: int, call: UnitCall, result: Any) -> bool:
        """Keeps the outline of a call's result, and tells whether it has one."""
        try:
            self._outlines[kind] = Outline.of(result, call.inputs)
        except Exception:  # Pickling an arbitrary object may raise anything.
            return False
        return True

    def knows(self, kind: int) -> bool:
        return kind in self._outlines

    def stand_in(self, kind: int, call: UnitCall) -> Any:
        """Zeros in the form of the remembered result."""
        arguments = tensors_in(call.inputs)

        def make(leaf: Leaf) -> Tensor:
            if leaf.argument is not None:
                return arguments[leaf.argument]
            zeros = leaf.spec.empty(leaf.spec.device(self._device)).zero_()
            return zeros.requires_grad_().clone() if leaf.spec.requires_grad else zeros

        return self._outlines[kind].build(make)
