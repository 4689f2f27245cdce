"""Running a model's own initialisers for one weight at a time."""

import inspect
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.data.rng_state import rng_state_kept, seed_host
from shardwise.errors import InputError
from shardwise.integrations import peft
from shardwise.model.empty import RESETS, Writes, replay, was_made_by


class Initialisers:
    """Works on a copy of the modules that has only meta tensors, so the model may change meanwhile."""

    def __init__(self, model: nn.Module, seed: int, writes: dict[str, Writes]) -> None:
        self._model = _skeleton(model, {})
        self._seed = seed
        self._writes = writes
        # A tied weight starts as the module that made it starts it, or else its first owner.
        homes: dict[Tensor, str] = {}
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name, parameter in parameters.items():
            if parameter not in homes or was_made_by(parameter, model.get_submodule(name.rpartition(".")[0])):
                homes[parameter] = name
        self._homes = {name: homes[parameter] for name, parameter in parameters.items()}

    def make(self, name: str) -> Tensor | None:
        """The weight's start, which only its name and the seed decide. None if no initialiser sets it."""
        with rng_state_kept(), torch.no_grad(), torch.device("cpu"):
            seed_host(self._seed, name)
            value = replay(self._writes[name], self._blank(name)) if self._writes.get(name) else None
            return self._from_modules(name) if value is None else value

    def _blank(self, name: str) -> Tensor:
        """NaN shows whether anything sets it."""
        empty = self._model.get_parameter(name)
        dtype = empty.dtype if empty.is_floating_point() or empty.is_complex() else torch.float32
        return torch.full(empty.shape, torch.nan, dtype=dtype, device="cpu")

    def _from_modules(self, name: str) -> Tensor | None:
        path, _, leaf = self._homes[name].rpartition(".")
        parameters = self._model.get_submodule(path)._parameters
        empty = self._model.get_parameter(self._homes[name])
        parameters[leaf] = nn.Parameter(self._blank(name))  # Only this weight has memory.
        try:
            is_known = self._initialise(self._homes[name])
            value = self._model.get_parameter(self._homes[name]).detach()  # It may have been replaced.
        except RuntimeError as error:
            raise InputError(
                f"The initialiser of {name} cannot run while other weights are empty ({error}). "
                "Give init_from, or build that module outside empty_weights()."
            ) from error
        finally:
            parameters[leaf] = empty
        return value if is_known and not value.isnan().any() else None

    def _initialise(self, name: str) -> bool:
        """Inner modules go first and outer ones overrule them, as when the model is built."""
        paths = accumulate(name.split(".")[:-1], lambda path, child: f"{path}.{child}")
        outwards = [self._model.get_submodule(path) for path in ("", *paths)][::-1]
        if peft.is_peft_model(self._model) and peft.base_name(self._model, name) is None:
            _reset(outwards[0])
            return any(peft.restart_lora(self._model, layer) for layer in outwards)
        for module in outwards:
            _reset(module)
        for depth, module in enumerate(outwards):
            # transformers' convention, which many hand-written models share.
            owner: Any = next(
                (outer for outer in outwards[depth:] if _takes(outer, "_init_weights", 1)), None
            )
            if owner is not None:
                owner._init_weights(module)
        return True


def _reset(module: nn.Module) -> None:
    for reset in RESETS:
        if _takes(module, reset, 0):
            getattr(module, reset)()


def _takes(module: nn.Module, method: str, arguments: int) -> bool:
    """Whether the module's own class has a method that can be called with that many arguments."""
    if not callable(getattr(type(module), method, None)):
        return False
    try:
        inspect.signature(getattr(module, method)).bind(*range(arguments))
    except TypeError:
        return False
    return True


def _skeleton(module: nn.Module, copies: dict[Any, Any]) -> nn.Module:
    def empty(tensor: Tensor | None) -> Any:
        if tensor is not None and tensor not in copies:
            outline = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            copies[tensor] = nn.Parameter(outline, False) if isinstance(tensor, nn.Parameter) else outline
        return copies.get(tensor)

    if id(module) not in copies:
        copy = copies[id(module)] = object.__new__(type(module))
        vars(copy).update(
            vars(module),
            _parameters={name: empty(parameter) for name, parameter in module._parameters.items()},
            _buffers={name: empty(buffer) for name, buffer in module._buffers.items()},
            _modules={
                name: None if child is None else _skeleton(child, copies)
                for name, child in module._modules.items()
            },
        )
    skeleton: nn.Module = copies[id(module)]
    return skeleton
