"""Parameters that require a gradient and are not in the trainer's optimizer, and who would read it."""

import gc
from itertools import compress
from typing import NamedTuple, Self, TypeVar

from torch import nn
from torch.optim import Optimizer

from shardwise.model.optimizer import optimized

T = TypeVar("T")


class Unoptimized(NamedTuple):
    """Their names."""

    with_gradient: tuple[str, ...] = ()
    """Clipping counts them, or another optimizer holds them."""
    stepped: tuple[str, ...] = ()
    """Of those, the ones that another optimizer holds."""
    unread: tuple[str, ...] = ()
    """The rest. They are frozen, and a use of their `.grad` raises."""

    @classmethod
    def of(cls, model: nn.Module, optimizer: Optimizer, *, clips: bool) -> Self:
        own = set(optimized(optimizer))
        found = {name: x for name, x in model.named_parameters() if x.requires_grad and x not in own}
        if not found:
            return cls()
        gc.collect()
        others = (set(optimized(each)) for each in live_objects(Optimizer) if hasattr(each, "param_groups"))
        # One that shares parameters with the trainer's is inside it, or left from an earlier phase.
        held = set().union(*(each for each in others if each.isdisjoint(own)))
        stepped = tuple(name for name, parameter in found.items() if parameter in held)
        if clips:
            return cls(tuple(found), stepped)
        return cls(
            stepped, stepped, tuple(name for name, parameter in found.items() if parameter not in held)
        )


def live_objects(kind: type[T]) -> list[T]:
    """All that the process holds. Nothing else leads to the script's other optimizers and tensors."""
    kinds = [kind]
    for each in kinds:
        kinds += type.__subclasses__(each)
    objects = gc.get_objects()  # There may be millions, so the loop over them runs in C.
    return list(compress(objects, map(set(kinds).__contains__, map(type, objects))))
