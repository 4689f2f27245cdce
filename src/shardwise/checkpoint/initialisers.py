"""Running a model's own initialisers for one parameter at a time."""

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
    """Makes a parameter's initial value, by replaying its constructor's writes or by its modules' methods.

    It works on a copy of the modules that has only meta tensors, so the model may change meanwhile.
    """

    def __init__(self, model: nn.Module, seed: int, writes: dict[str, Writes]) -> None:
        self._model = _meta_copy(model, {})
        self._seed = seed
        self._writes = writes
        # A tied parameter is initialised by the module that created it, or else by its first owner.
        owners: dict[Tensor, str] = {}
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name, parameter in parameters.items():
            if parameter not in owners or was_made_by(
                parameter, model.get_submodule(name.rpartition(".")[0])
            ):
                owners[parameter] = name
        self._owners = {name: owners[parameter] for name, parameter in parameters.items()}

    def make(self, name: str) -> Tensor | None:
        """The initial value, which depends only on the name and the seed. None if no initialiser sets it."""
        with rng_state_kept(), torch.no_grad(), torch.device("cpu"):
            seed_host(self._seed, name)
            value = replay(self._writes[name], self._nan_like(name)) if self._writes.get(name) else None
            return self._from_modules(name) if value is None else value

    def _nan_like(self, name: str) -> Tensor:
        """A tensor of the parameter's shape, full of NaN, which shows whether anything sets it."""
        empty = self._model.get_parameter(name)
        dtype = empty.dtype if empty.is_floating_point() or empty.is_complex() else torch.float32
        return torch.full(empty.shape, torch.nan, dtype=dtype, device="cpu")

    def _from_modules(self, name: str) -> Tensor | None:
        path, _, leaf = self._owners[name].rpartition(".")
        parameters = self._model.get_submodule(path)._parameters
        empty = self._model.get_parameter(self._owners[name])
        parameters[leaf] = nn.Parameter(self._nan_like(name))  # Only this one has memory.
        try:
            is_known = self._initialise(self._owners[name])
            value = self._model.get_parameter(self._owners[name]).detach()  # It may have been replaced.
        except RuntimeError as error:
            raise InputError(
                f"The initialiser of {name} cannot run while other parameters are empty ({error}). "
                "Give init_from, or build that module outside empty_weights()."
            ) from error
        finally:
            parameters[leaf] = empty
        return value if is_known and not value.isnan().any() else None

    def _initialise(self, name: str) -> bool:
        """Runs the initialisers around a parameter. False for an adapter whose initialiser is unknown.

        Inner modules go first and outer ones overrule them, as when the model is built.
        """
        paths = accumulate(name.split(".")[:-1], lambda path, child: f"{path}.{child}")
        outwards = [self._model.get_submodule(path) for path in ("", *paths)][::-1]
        if peft.is_peft_model(self._model) and peft.base_name(self._model, name) is None:
            _reset(outwards[0])
            return any(peft.reset_lora(self._model, layer) for layer in outwards)
        for module in outwards:
            _reset(module)
        for depth, module in enumerate(outwards):
            # transformers' convention, which many hand-written models share.
            owner: Any = next(
                (outer for outer in outwards[depth:] if _has_method(outer, "_init_weights", 1)), None
            )
            if owner is not None:
                owner._init_weights(module)
        return True


def _reset(module: nn.Module) -> None:
    for reset in RESETS:
        if _has_method(module, reset, 0):
            getattr(module, reset)()


def _has_method(module: nn.Module, method: str, arguments: int) -> bool:
    """Whether the module's own class has a method that can be called with that many arguments."""
    if not callable(getattr(type(module), method, None)):
        return False
    try:
        inspect.signature(getattr(module, method)).bind(*range(arguments))
    except TypeError:
        return False
    return True


def _meta_copy(module: nn.Module, copies: dict[Any, Any]) -> nn.Module:
    """A copy of the module tree with meta tensors, in which shared modules and tensors stay shared."""

    def empty(tensor: Tensor | None) -> Any:
        if tensor is not None and tensor not in copies:
            meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            copies[tensor] = (
                nn.Parameter(meta, requires_grad=False) if isinstance(tensor, nn.Parameter) else meta
            )
        return copies.get(tensor)

    if id(module) not in copies:
        copy = copies[id(module)] = object.__new__(type(module))
        vars(copy).update(
            vars(module),
            _parameters={name: empty(parameter) for name, parameter in module._parameters.items()},
            _buffers={name: empty(buffer) for name, buffer in module._buffers.items()},
            _modules={
                name: None if child is None else _meta_copy(child, copies)
                for name, child in module._modules.items()
            },
        )
    meta_copy: nn.Module = copies[id(module)]
    return meta_copy
