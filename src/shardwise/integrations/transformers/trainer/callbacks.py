"""`Events`: callbacks that use the model get the plain, whole one."""

import dis
import inspect
import warnings
from collections.abc import Iterator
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
            (event, type(callback).__name__, "model" in names, "grad" in names)
            for callback in self._handler.callbacks
            for event in _EVENTS
            if not getattr(method := getattr(callback, event), "__module__", "").startswith(_READ_NO_WEIGHTS)
            for names in [_names_in(method, callback)]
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


def warn_of_gradients_in_step(host: Any) -> None:
    """Adversarial training skips the parameters without a gradient, and so would do nothing."""
    for cls in type(host).__mro__:
        step = vars(cls).get("training_step")
        is_own = step is not None and not cls.__module__.startswith(("shardwise.", "transformers.", "trl."))
        if is_own and "grad" in _names_in(step, host) and world().rank == 0:
            message = f"{cls.__name__}.training_step will find no gradients: shardwise holds them."
            warnings.warn(message, ShardwiseWarning, stacklevel=3)


def _names_in(method: Any, owner: Any) -> set[str]:
    """The variables, attributes and keys in its code, and in that of its module's functions that it names."""
    names: set[str] = set()
    pending, seen = [method], set()
    while pending:
        function = inspect.unwrap(pending.pop())
        if (code := getattr(function, "__code__", None)) is None or code in seen:
            continue
        seen.add(code)
        for name in set(_code_names(code)) - {code.co_name}:  # That would be a call of super().
            names.add(name)
            called = getattr(type(owner), name, None), function.__globals__.get(name)
            modules = function.__module__, type(owner).__module__
            pending += [x for x in called if inspect.isfunction(x) and x.__module__ in modules]
    return names


def _code_names(code: Any) -> Iterator[str]:
    for value in (each.argval for each in dis.get_instructions(code)):
        if inspect.iscode(value):
            yield from _code_names(value)
        else:
            yield from (x for x in (value if isinstance(value, tuple) else (value,)) if isinstance(x, str))
