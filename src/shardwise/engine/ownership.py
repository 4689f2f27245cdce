"""Turning a script's direct use of a model, whose parameters may be anywhere, into a clear error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwise.distributed.world import process_state
from shardwise.errors import InputError
from shardwise.model.workload import Workload


def check_unowned(*roots: nn.Module) -> None:
    if any(module in process_state.owned_modules for root in roots for module in root.modules()):
        raise InputError("This model belongs to another Trainer. Call that one's close() first.")


class Ownership:
    """Hooks that refuse to call, save or load the model outside the trainer."""

    def __init__(self, workload: Workload, *, is_replicated: bool) -> None:
        """`is_replicated`: every rank holds every parameter, so that reading them is harmless."""
        self._modules = list(dict.fromkeys([workload.model, *workload.units.values()]))
        self._is_replicated = is_replicated
        self._is_inside = False
        self._hooks: list[RemovableHandle] = []
        process_state.owned_modules.update(self._modules)
        self._guard()

    @contextmanager
    def inside(self) -> Iterator[None]:
        """For the trainer's own use of the model."""
        before, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = before

    @contextmanager
    def released(self) -> Iterator[None]:
        """Leaves no hook, so that the script can copy or pickle the model."""
        self._unguard()
        try:
            yield
        finally:
            self._guard()

    def close(self) -> None:
        self._unguard()
        process_state.owned_modules.difference_update(self._modules)

    def _guard(self) -> None:
        # torch marks some hooks with attributes, which a bound method cannot take.
        def refuse_call(*_: Any) -> None:
            self._refuse("called", "trainer.predict(batch, fn)")

        def refuse_state(*_: Any) -> None:
            self._refuse("saved or loaded", "trainer.state_dict(), export() and load()")

        for module in self._modules:
            self._hooks.append(module.register_forward_pre_hook(refuse_call))
            if not self._is_replicated:
                self._hooks.append(module.register_state_dict_pre_hook(refuse_state))
                self._hooks.append(module.register_load_state_dict_pre_hook(refuse_state))

    def _unguard(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _refuse(self, use: str, remedy: str) -> None:
        if not self._is_inside:
            raise InputError(
                f"The model was {use} directly, but a Trainer owns it, and its parameters may be on other "
                f"devices. Use {remedy}, or `with trainer.gathered() as model:`, or close the trainer."
            )
