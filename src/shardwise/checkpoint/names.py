"""The names of a model's tensors: ties, wrappers, and lists of them in messages."""

import re
from collections.abc import Collection, Iterable
from itertools import chain, islice

from torch import Tensor, nn

from shardwise.model.buffers import persistent_buffers

_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_LISTED = 6


def plain_name(name: str) -> str:
    """The name without the prefixes that `torch.compile` and torch's other wrappers add, at any depth."""
    return _WRAPPER.sub("", name)


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers. A tied one appears under each of its names."""
    buffers = persistent_buffers(model, remove_duplicate=False).items()
    return dict(chain(model.named_parameters(remove_duplicate=False), buffers))


def first_names(tensors: dict[str, Tensor]) -> dict[str, str]:
    """For each name, the first name of the same tensor."""
    firsts: dict[Tensor, str] = {}
    return {name: firsts.setdefault(tensor, name) for name, tensor in tensors.items()}


def listing(names: Collection[str]) -> str:
    """For a message: the first few names, and how many more there are."""
    shown = ", ".join(islice(names, _LISTED))
    return shown if len(names) <= _LISTED else f"{shown} and {len(names) - _LISTED} more"


def differences(missing: Collection[str], extra: Collection[str], misshapen: Collection[str]) -> str:
    """One sentence for each kind of mismatch between stored tensors and a model. Empty if there is none."""
    kinds: Iterable[tuple[str, Collection[str]]] = (
        ("Missing from it", missing),
        ("Not in the model", extra),
        ("Of another shape", misshapen),
    )
    return " ".join(f"{kind}: {listing(names)}." for kind, names in kinds if names)


def shape_difference(name: str, stored: Iterable[int], wanted: Iterable[int]) -> str:
    return f"{name} ({list(stored)} stored, {list(wanted)} in the model)"
