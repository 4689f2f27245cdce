"""`LoopTimer`: the times of a script's own steps, with one of its models under a given plan."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from math import ceil, inf
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.distributed.world import world
from shardwise.errors import InputError
from shardwise.loop.start import Options
from shardwise.model.optimizer import optimized
from shardwise.setup.arguments import TrainerArguments
from shardwise.setup.planning import LAYOUT_VARIABLE
from shardwise.spec.plan import Plan
from shardwise.spec.quantities import counted
from shardwise.tools.loop_task import LoopTask, no_steps_error

WARM_UP_STEPS = 2
SAMPLE_SECONDS = 0.05
"""Quicker steps are timed several at once."""


class LoopTimes(NamedTuple):
    step_seconds: tuple[float, ...]
    is_as_planned: bool
    """Each step made one call of the model, and none of another, which is what a plan predicts."""


class LoopTimer(LoopTask):
    """A step runs from one update of the model to the next, and so includes all that the loop does."""

    def __init__(self, number: int, plan: Plan, samples: int) -> None:
        super().__init__()
        self._number, self._plan, self._samples = number, plan, samples
        self._ends: list[float] = []
        self._last_step = inf
        self._first_optimized: int | None = None
        self._timed_calls = 0

    def adopt(self, model: nn.Module, options: Options) -> Options:
        super().adopt(model, options)
        os.environ.pop(LAYOUT_VARIABLE, None)
        return replace(options, layout=self._plan) if self.number_of(model) == self._number else options

    @contextmanager
    def around_call(self, model: nn.Module) -> Iterator[None]:
        self._timed_calls += len(self._ends) >= WARM_UP_STEPS and torch.is_grad_enabled()
        with super().around_call(model):
            yield

    def _should_plan(self, arguments: TrainerArguments) -> bool:
        return True

    def _after_step(self, optimizer: Optimizer) -> None:
        if self._number not in map(self.number_of, self.trained_by(optimizer)):
            return
        self._first_optimized = self._first_optimized or id(next(optimized(optimizer)))
        if self._first_optimized != id(next(optimized(optimizer))):  # The model has several optimizers.
            return
        ranks = world()
        if ranks.device.type == "cuda":
            torch.cuda.synchronize()
        self._ends.append(time.perf_counter())
        if len(self._ends) == WARM_UP_STEPS:
            seconds = max(ranks.all_gather_object("compare", self._ends[-1] - self._ends[-2]))
            self._last_step = WARM_UP_STEPS + self._samples * ceil(SAMPLE_SECONDS / seconds)
            self._ends[-1] = time.perf_counter()
        if len(self._ends) >= self._last_step:
            self.finish()

    def _results(self) -> list[Any]:
        ends = self._ends[WARM_UP_STEPS - 1 :]
        if (steps := len(ends) - 1) < 1:
            if not self._ends:
                raise no_steps_error()
            raise InputError(
                f"The script ended after {counted(len(self._ends), 'step')}, and compare takes "
                f"{WARM_UP_STEPS} to warm up. Let it train for longer."
            )
        samples = min(self._samples, steps)
        bounds = [steps * sample // samples for sample in range(samples + 1)]
        seconds = tuple((ends[stop] - ends[start]) / (stop - start) for start, stop in pairwise(bounds))
        return [LoopTimes(seconds, self._timed_calls == steps)]
