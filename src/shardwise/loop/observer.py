"""`Observer`: how `plan`, `verify` and `compare` take part in a script's own loop."""

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

from torch import nn

from shardwise.loop.start import Options
from shardwise.setup.arguments import TrainerArguments


class Observer:
    """Every rank has one, for all its parallelized models. This one changes nothing."""

    def adopt(self, model: nn.Module, options: Options) -> Options:
        """The options that a model is parallelized with, in place of the script's."""
        return options

    def should_plan(self, arguments: TrainerArguments) -> bool:
        """Asked at a first training call. With False, every rank runs the plain model on the whole batch."""
        return True

    def around_call(self, model: nn.Module) -> AbstractContextManager[None]:
        """Goes around each call of the model, but not around its set-up."""
        return nullcontext()


observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
