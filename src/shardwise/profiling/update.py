"""The memory and the time of an optimizer step, found by running a copy of the user's optimizer."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from math import prod
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.model.optimizer import fused, state_bytes
from shardwise.model.optimizer_copy import fresh_twin
from shardwise.model.out_of_memory import is_out_of_memory
from shardwise.model.workload import Workload
from shardwise.profiling.clock import seconds_of
from shardwise.profiling.memory_tracker import MemoryTracker, OperatorObserver, bytes_in_use
from shardwise.spec.profile import OptimizerCost

_SAMPLES = 4
_TIMED_STEPS = 3
_SMALL_SIDE = 64
_TINY_PARAMETERS = 16


class OptimizerProfiler:
    """Steps the user's optimizer class, with its settings, on a few dummy parameters."""

    def __init__(self, workload: Workload, **defaults: Any) -> None:
        """`defaults` replace settings that the user left at None."""
        self._device = workload.device
        self._optimizer = workload.optimizer
        self._defaults = defaults
        with fused(workload.optimizer, workload.policy.master_dtype):
            self._groups = [dict(group) for group in workload.optimizer.param_groups]
        # Groups may differ, so each sample stands for an equal part of the trainable bytes.
        trained = [
            (number, parameter.shape, workload.policy.master_dtype(parameter))
            for number, group in enumerate(self._groups)
            for parameter in group["params"]
            if parameter.requires_grad
        ]
        trained.sort(key=lambda each: prod(each[1]))
        ends = list(accumulate(prod(shape) * dtype.itemsize for _, shape, dtype in trained))
        quantiles = ((index + 0.5) / _SAMPLES * ends[-1] for index in range(_SAMPLES))
        self._samples = [trained[bisect_left(ends, at)] for at in quantiles]
        self.note: str | None = None
        try:
            twin = self._twin(self._small_shapes())
            for _ in range(1 + _TIMED_STEPS):  # A wrapper may miss its state only after a few.
                twin.step()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.note = (
                f"{type(workload.optimizer).__name__} could not be tried on its own ({error}), so its "
                "time and memory are taken to be AdamW's."
            )
            self._optimizer = torch.optim.AdamW([torch.zeros(1)])
            self._groups = self._optimizer.param_groups
            self._samples = [(0, shape, dtype) for _, shape, dtype in self._samples]
        self._name = type(workload.optimizer).__name__

    def cost(self) -> OptimizerCost:
        """The sizes of the optimizer's state and of its temporaries, relative to the parameters."""
        shapes = [
            (_SMALL_SIDE,) * 2 if len(shape) > 1 else (_SMALL_SIDE**2,) for _, shape, _ in self._samples
        ]
        twin = self._twin(shapes, copies=2)
        parameters = [parameter for group in twin.param_groups for parameter in group["params"]]
        few_bytes, more_bytes = _scratch_bytes(twin), _scratch_bytes(self._twin(shapes, copies=4))
        parameter_bytes = sum(parameter.nbytes for parameter in parameters)
        all_at_once = more_bytes > 1.5 * few_bytes > 0
        at_once = 2 if all_at_once else 1  # One group's parameters.
        return OptimizerCost(
            self._name,
            state_ratio=state_bytes(twin) / parameter_bytes,
            scratch_ratio=round(few_bytes / (at_once * max(parameter.nbytes for parameter in parameters)), 1),
            updates_all_at_once=all_at_once,
        )

    def seconds(self, room_bytes: int) -> tuple[float, float]:
        """A step's seconds for each byte of parameters, and for each tensor. Samples fit in `room_bytes`."""
        copies = _TINY_PARAMETERS // _SAMPLES
        per_tensor = self._step_seconds(self._twin(self._small_shapes(), copies)) / _TINY_PARAMETERS
        shapes = [
            _truncated(shape, room_bytes // _SAMPLES // dtype.itemsize) for _, shape, dtype in self._samples
        ]
        twin = self._twin(shapes)
        parameter_bytes = sum(group["params"][0].nbytes for group in twin.param_groups)
        seconds = self._step_seconds(twin)
        # On small parameters the difference is mostly noise, and must not come out as nothing.
        return max(seconds - _SAMPLES * per_tensor, seconds / 10) / max(parameter_bytes, 1), per_tensor

    def _step_seconds(self, twin: Optimizer) -> float:
        twin.step()
        return median(seconds_of(twin.step, self._device) for _ in range(_TIMED_STEPS))

    def _small_shapes(self) -> list[tuple[int, ...]]:
        return [(2,) * len(shape) for _, shape, _ in self._samples]

    def _twin(self, shapes: Sequence[Sequence[int]], copies: int = 1) -> Optimizer:
        """The user's class and settings on new parameters that have gradients, with none of its hooks."""
        groups = []
        for (number, _, dtype), shape in zip(self._samples, shapes, strict=True):
            group = self._groups[number]
            settings = {key: self._defaults.get(key) if group[key] is None else group[key] for key in group}
            settings.pop("param_names", None)
            settings["params"] = [self._parameter(shape, dtype) for _ in range(copies)]
            groups.append((number, settings))
        return fresh_twin(self._optimizer, groups)

    def _parameter(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        parameter = nn.Parameter(torch.full(tuple(shape), 0.1, dtype=dtype, device=self._device))
        parameter.grad = torch.full_like(parameter, 0.01)
        return parameter


def _scratch_bytes(twin: Optimizer) -> int:
    twin.step()  # The first makes the state.
    tracker = MemoryTracker()
    with OperatorObserver(lambda _, args, kwargs, result: tracker.add_results((args, kwargs), result)):
        twin.step()
    return max(bytes_in_use(tracker.events), default=0)


def _truncated(shape: Sequence[int], max_numel: int) -> tuple[int, ...]:
    if prod(shape) <= max(max_numel, 1):
        return tuple(shape)
    return max(1, max_numel // prod(shape[1:])), *shape[1:]
