"""Changing attributes of the user's modules in a way that can be taken back."""

import copy
from contextlib import ExitStack

from torch import nn

from shardwise.model.tensor_parallel_plan import Pair

_ABSENT = object()


def override(undo: ExitStack, holder: object, name: str, value: object) -> None:
    """Sets an attribute on one instance, until `undo` is closed. One that others set meanwhile stays."""
    attributes = vars(holder)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value

    @undo.callback
    def take_back() -> None:
        if attributes.get(name, _ABSENT) is not value:
            return
        if before is _ABSENT:
            del attributes[name]
        else:
            attributes[name] = before


def divide_counts(undo: ExitStack, model: nn.Module, pair: Pair, degree: int, index: int) -> None:
    """Makes a pair's head counts and sizes describe one rank's share."""
    for count in pair.counts:
        module, share = model.get_submodule(count.module), count.division.size(degree, index)
        if len(count.path) == 1:
            override(undo, module, count.path[0], share)
        else:  # The settings object is shared with the rest of the model, so this module gets its own.
            settings = copy.copy(getattr(module, count.path[0]))
            setattr(settings, count.path[1], share)
            override(undo, module, count.path[0], settings)
