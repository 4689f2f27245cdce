"""`Entry`: a script's call of a parallelized model, in the form of a loss that set-up can analyse."""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from enum import Enum
from traceback import walk_stack
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise.data.tree import leaves, rebuilt, tensors_in
from shardwise.errors import InputError
from shardwise.model.outline import taken_apart
from shardwise.model.patching import override

Arguments = dict[int | str, Any]
"""A call's arguments, by position or keyword. It stands where a batch does for a loss."""


def arguments_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return dict([*enumerate(args), *kwargs.items()])


class TrainsItself(InputError):
    """A method is a part of the script's loop, and no forward."""


class Entry:
    """The call of a submodule, or of a method of the model, through which a script enters it.

    The script's own loss is out of sight. In its place stands a sum that reads every result.
    """

    def __init__(self, path: str = "", method: str = "__call__") -> None:
        self.path, self.method = path, method
        self._receive: Callable[[Any], None] | None = None

    def __str__(self) -> str:
        return ".".join(filter(None, ("model", self.path, self.method.replace("__call__", ""))))

    def run(self, model: nn.Module, arguments: Arguments) -> Any:
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
        with nullcontext() if self.method in ("__call__", "forward") else self._training_refused():
            return getattr(model.get_submodule(self.path), self.method)(*args, **kwargs)

    def __call__(self, model: nn.Module, arguments: Arguments) -> Tensor:
        if self._receive is not None:
            self._receive(self.run(model, arguments))
            return torch.zeros(())
        tensors = tensors_of(self.run(model, rebuilt(arguments)))  # It may fill a list of the example's.
        has_loss = any(each.requires_grad and not each.ndim for each in tensors)
        terms = (each.detach() if has_loss and each.ndim else each for each in tensors)
        return sum((each.sum().real.float() / max(each.numel(), 1) for each in terms), torch.zeros(()))

    @contextmanager
    def results_to(self, receive: Callable[[Any], None]) -> Iterator[None]:
        """Inside, a run hands over its result, and computes no sum."""
        self._receive = receive
        try:
            yield
        finally:
            self._receive = None

    @contextmanager
    def _training_refused(self) -> Iterator[None]:
        def refuse(*_: Any) -> NoReturn:
            raise TrainsItself(
                f"{self} now runs a backward or an optimizer's step, which it did not when it was planned "
                "for as a forward. Do that outside the method."
            )

        def backward(*args: Any, **kwargs: Any) -> None:
            """Set-up times each unit's backward from within the forward."""
            frames = (
                x for x, _ in walk_stack(sys._getframe(1)) if not x.f_code.co_name.startswith("__torch_")
            )
            packages = (each.f_globals.get("__name__", "").partition(".")[0] for each in frames)
            if next(each for each in packages if each != "torch") != "shardwise":
                refuse()
            plain(*args, **kwargs)

        plain = torch.autograd.backward
        with ExitStack() as undo:
            override(undo, torch.autograd, "backward", backward)
            undo.enter_context(register_optimizer_step_pre_hook(refuse))
            yield


def tensors_of(result: Any) -> list[Tensor]:
    """Also those inside other objects, such as a distribution."""
    try:
        return taken_apart(result)[1]
    except (pickle.PicklingError, TypeError):
        return tensors_in(result)


def has_objects(arguments: Arguments) -> bool:
    """Whether any holds state that a forward may change out of sight, as a key/value cache does."""
    return any(
        hasattr(each, "__dict__") and not (isinstance(each, Tensor | Enum) or callable(each))
        for each in leaves(arguments)
    )
