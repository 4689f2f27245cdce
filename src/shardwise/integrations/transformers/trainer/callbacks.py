"""`Events`: callbacks that use the model get the plain, whole one."""

import dis
import inspect
import warnings
from functools import partial
from typing import Any

from transformers import TrainerCallback

from shardwise.distributed.world import world
from shardwise.errors import ShardwiseWarning
from shardwise.integrations.transformers.trainer.lifecycle import Lifecycle

_EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]
_AT_UPDATE = ("on_pre_optimizer_step", "on_optimizer_step")
_READ_NO_WEIGHTS = ("transformers.", "sentence_transformers.")
"""Their callbacks take only a model's name and configuration."""


class Events:
    def __init__(self, handler: Any, lifecycle: Lifecycle) -> None:
        self._handler, self._lifecycle = handler, lifecycle
        self._with_model: set[str] = set()
        self.precede_update = False
        """Some callback runs between backward and the optimizer's step."""
        handler.call_event = partial(self._call, handler.call_event)

    def agree(self) -> None:
        """Looks at the callbacks of all ranks, since a script may add one on rank 0 alone."""
        found = [
            (event, type(callback).__name__, _uses(method, "model"), _uses(method, "grad"))
            for callback in self._handler.callbacks
            for event in _EVENTS
            if not getattr(method := getattr(callback, event), "__module__", "").startswith(_READ_NO_WEIGHTS)
        ]
        found = [each for part in world().all_gather_object("train", found) for each in part]
        self._with_model = {event for event, _, uses_model, _ in found if uses_model}
        self.precede_update = any(event == _AT_UPDATE[0] for event, *_ in found)
        for event, name, _, uses_gradients in dict.fromkeys(found):
            if uses_gradients and event in (*_AT_UPDATE, "on_substep_end") and world().rank == 0:
                message = f"{name}.{event} will find no gradients: shardwise holds them, and logs their norm."
                warnings.warn(message, ShardwiseWarning, stacklevel=3)

    def _call(self, call_event: Any, event: str, *args: Any, **kwargs: Any) -> Any:
        # Before the first step the model may fit nowhere, so it stays where the script has it.
        if event not in self._with_model or self._lifecycle.trainer is None:
            return call_event(event, *args, **kwargs)
        with self._lifecycle.gathered_if_it_fits():
            return call_event(event, *args, **kwargs)


def _uses(method: Any, name: str) -> bool:
    """Whether its code has this name as a variable, an attribute or a key."""
    function = inspect.unwrap(method)
    return hasattr(function, "__code__") and _code_uses(function.__code__, name)


def _code_uses(code: Any, name: str) -> bool:
    values = (each.argval for each in dis.get_instructions(code))
    return any(
        _code_uses(x, name) if inspect.iscode(x) else name in (x if isinstance(x, tuple) else (x,))
        for x in values
    )
