"""Standing between a model's glue and its units for the length of one forward."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from shardwise._torch_compat import checkpoints_diverted


@dataclass
class UnitCall:
    name: str
    module: nn.Module
    forward: Callable[..., Any]
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    """The positional and the keyword arguments."""
    checkpointed: bool
    """The glue asked for this call to be recomputed, and it is up to the interceptor to do so."""

    def run(self) -> Any:
        return self.forward(*self.inputs[0], **self.inputs[1])


@contextmanager
def intercepted(units: Mapping[str, nn.Module], around: Callable[[UnitCall], Any]) -> Iterator[None]:
    """Hands every call that glue makes of a unit to `around`. A unit's hooks count as glue.

    Gradient checkpointing in the glue is turned into `UnitCall.checkpointed`. Left alone, it would run
    glue and units again during backward, when other stages' results and other ranks' shards are gone.
    """
    inside_unit = False

    def call(name: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal inside_unit
        if inside_unit:
            return forward(*args, **kwargs)
        inside_unit = True
        try:
            return around(UnitCall(name, module, forward, (args, kwargs), in_checkpoint()))
        finally:
            inside_unit = False

    own_forwards = {module: vars(module).get("forward") for module in units.values()}
    with checkpoints_diverted(unless=lambda: inside_unit) as in_checkpoint:
        for name, module in units.items():
            stand_in = partial(call, name, module, module.forward)
            vars(stand_in)["__wrapped__"] = module.forward  # Some models inspect a layer's signature.
            vars(module)["forward"] = stand_in
        try:
            yield
        finally:
            for module, forward in own_forwards.items():
                if forward is None:
                    del vars(module)["forward"]
                else:
                    vars(module)["forward"] = forward
