"""`StepRuntime`: a runtime that knows Lightning's steps from its other hooks, and `self.log` in a forward."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Number
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from shardwise.errors import LayoutError, NoFitError, RankError, ShardwiseWarning
from shardwise.loop.module import checked
from shardwise.loop.replicated import ReplicatedRunner
from shardwise.loop.runtime import Runtime
from shardwise.loop.start import Options
from shardwise.model.entry import Arguments, Entry
from shardwise.model.patching import override

_NO_LIMIT_BYTES = 1 << 60
"""A plan counts training's memory, which an evaluation does not need."""
_Logged = tuple[str, str, Any, tuple[Any, ...], dict[str, Any]]
"""The path of a module, and the name, value and other arguments with which it called `log`."""


@dataclass
class Stage:
    """Where Lightning's loop is."""

    is_fitting: bool
    is_in_step: bool = False
    """All ranks are in the same `*_step`. In any other hook, one may call the model alone."""


class LoggingEntry(Entry):
    """A forward may run several times, and on slices. As results, the values that it logs are the batch's."""

    def __init__(self, path: str, method: str, loggers: tuple[str, ...]) -> None:
        super().__init__(path, method)
        self._loggers = loggers

    def run(self, model: nn.Module, arguments: Arguments) -> tuple[Any, list[_Logged]]:
        logged: list[_Logged] = []
        with ExitStack() as undo:
            for path in self._loggers:
                override(undo, model.get_submodule(path), "log", partial(_note, logged, path))
            return super().run(model, arguments), logged


class StepRuntime(Runtime):
    def __init__(self, model: nn.Module, options: Options, stage: Stage) -> None:
        super().__init__(checked(model, options), options)
        self._stage = stage
        modules = self.model.named_modules()
        self._loggers = tuple(path for path, each in modules if isinstance(each, LightningModule))
        self.takes_over: Callable[[str], bool] = lambda _: False
        """Asked with the path of each call that may be planned. True if others have taken its place."""
        self.has_other_calls = False
        """The steps call much that the first call does not reach, and only plain `dp` splits that too."""

    def call(self, path: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.plan is None and self._may_plan(path) and self.takes_over(path):
            return getattr(self.model.get_submodule(path), method)(*args, **kwargs)
        result, logged = super().call(path, method, args, kwargs)
        for logger, name, value, others, options in logged:
            self.model.get_submodule(logger).log(name, value, *others, **options)  # type: ignore[operator]
        return result

    def abandon(self) -> None:
        """After an error, which the other ranks may not have had. Sharded parameters stay so."""
        if self._started is not None:
            self._started.runner.model.context.is_broken = True
            if not isinstance(self._started.runner, ReplicatedRunner):
                self._started = None  # Joining the shards would need all ranks.
                self._undo.pop_all()
        self.close()

    def _new_entry(self, path: str, method: str) -> Entry:
        return LoggingEntry(path, method, self._loggers)

    def _may_plan(self, path: str) -> bool:
        is_trained = any(each.requires_grad for each in self.model.get_submodule(path).parameters())
        return self._stage.is_in_step and (not self._fits or (is_trained and torch.is_grad_enabled()))

    def _is_first_training(self, entry: Entry) -> bool:
        if not self._stage.is_in_step:
            return False
        # Without a plan nothing is split, and an evaluation makes no training call to wait for.
        is_evaluation = not self._stage.is_fitting and self.world.size > 1
        with torch.set_grad_enabled(is_evaluation or torch.is_grad_enabled()):
            return super()._is_first_training(entry)

    def _start(self, entry: Entry, arguments: Arguments) -> None:
        options = self._options
        if not self._stage.is_fitting and self._can_run_whole():
            self._start_evaluation(entry, arguments)
            return
        if self.has_other_calls and options.layout == "auto" and self.world.size > 1:
            self._options = replace(options, layout=self._replicas())
            with suppress(LayoutError, NoFitError):
                super()._start(entry, arguments)
            self._options = options
        if self.plan is None and entry not in self._passed_over:
            super()._start(entry, arguments)

    def _start_evaluation(self, entry: Entry, arguments: Arguments) -> None:
        self._options = replace(self._options, layout=self._replicas())
        try:
            try:
                super()._start(entry, arguments)
            except NoFitError:
                self._options = replace(self._options, memory_limit=_NO_LIMIT_BYTES)
                super()._start(entry, arguments)
        except RankError:
            raise
        except Exception as error:  # Set-up also tries a training forward, which may need other arguments.
            self._passed_over.add(entry)
            if self.world.rank == 0:
                warnings.warn(
                    f"{entry} could not be planned, so every rank computes all of it. {error}",
                    ShardwiseWarning,
                    stacklevel=2,
                )

    def _replicas(self) -> str:
        return f"dp={self.world.size},zero=0,microbatches=1"

    def _can_run_whole(self) -> bool:
        return all(each.device == self.world.device for each in self.model.parameters())

    def _route(self, entry: Entry, arguments: Arguments) -> Any:
        if self._stage.is_in_step:
            return super()._route(entry, arguments)
        return self._run_whole(entry, arguments)


def _note(logged: list[_Logged], path: str, /, name: str, value: Any, *others: Any, **options: Any) -> None:
    if isinstance(value, Number):
        value = torch.tensor(value, dtype=torch.float32)  # So that analysis sees a use of `.item()`.
    if isinstance(value, Tensor) and not options.get("enable_graph"):
        value = value.detach()
    logged.append((path, name, value, others, options))
