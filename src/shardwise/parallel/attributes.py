"""Sending the values of modules' attributes and parameters from one rank to the others."""

import io
import pickle
import warnings
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn

from shardwise.errors import ShardwiseWarning
from shardwise.model.placeholders import is_placeholder
from shardwise.model.snapshot import refill


class Address(NamedTuple):
    """An attribute, in terms that hold on every rank."""

    module: int
    """Among all the roots' modules."""
    key: str


class Attributes:
    """Packs attributes on one rank, and sets them on another."""

    def __init__(self, roots: Sequence[nn.Module], device: torch.device) -> None:
        self._device = device
        self._modules = list(nn.ModuleList(roots).modules())[1:]
        self._shared: list[Any] = [*self._modules, *nn.ModuleList(roots).parameters()]
        """Every rank has its own of these, so a value that refers to one sends only its index."""
        self._indices = {id(each): index for index, each in enumerate(self._shared)}

    def addresses(self, places: Iterable[tuple[nn.Module, str]]) -> set[Address]:
        return {Address(self._indices[id(x)], key) for x, key in places if id(x) in self._indices}

    def pack(self, rebound: set[Address], in_place: set[Address]) -> dict[Address, bytes | Tensor]:
        """A tensor or a parameter that is `in_place` will be copied into the other rank's."""
        packed: dict[Address, bytes | Tensor] = {}
        for address in rebound | in_place:
            module = self._modules[address.module]
            value = getattr(module, address.key, None)
            if isinstance(value, Tensor) and address not in rebound:
                packed[address] = value.detach().to("cpu", copy=True)
            elif hasattr(module, address.key):
                try:
                    packed[address] = self._dump(value)
                except (pickle.PicklingError, TypeError) as error:
                    what = f"{type(module).__name__}.{address.key}"
                    message = f"The forward changes {what}, which the other ranks will not see: {error}."
                    warnings.warn(message, ShardwiseWarning, stacklevel=2)
        return packed

    def unpack(self, packed: Mapping[Address, bytes | Tensor]) -> None:
        for (index, key), sent in packed.items():
            module = self._modules[index]
            own = getattr(module, key, None)
            if not isinstance(sent, Tensor):
                _assign(module, key, own, self._load(sent))
            elif isinstance(own, Tensor) and own.shape == sent.shape:
                if not is_placeholder(own):  # Otherwise it belongs to another stage.
                    own.detach().copy_(sent)
            else:
                setattr(module, key, sent.to(self._device))

    def _dump(self, value: Any) -> bytes:
        indices = self._indices

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, each: Any) -> Any:
                if isinstance(each, Tensor) and id(each) not in indices:
                    return pickle.dumps(each.detach().to("cpu", copy=True)), each.is_cpu
                return indices.get(id(each))

        stream = io.BytesIO()
        Pickler(stream).dump(value)
        return stream.getvalue()

    def _load(self, data: bytes) -> Any:
        shared, device = self._shared, self._device

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: Any) -> Any:
                if isinstance(name, int):
                    return shared[name]
                return pickle.loads(name[0]).to("cpu" if name[1] else device)

        return Unpickler(io.BytesIO(data)).load()


def _assign(module: nn.Module, key: str, own: Any, value: Any) -> None:
    """A container or a helper object stays the one that others refer to."""
    if type(own) is not type(value) or own is value or isinstance(own, Tensor | nn.Module) or callable(own):
        setattr(module, key, value)
    elif isinstance(own, list | dict | set | deque):
        refill(own, value)
    elif hasattr(own, "__dict__") and not isinstance(own, Enum):
        refill(vars(own), vars(value))
    else:
        setattr(module, key, value)
