"""Numerical trials on a module, with the arguments that a real forward hands it.

Noise needs none of the model's parameters, and is not blinded by parameters that start at zero.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwise._torch_compat import checkpoints_diverted
from shardwise.analysis.device_asserts import asserts_on_host
from shardwise.analysis.trace import Trace
from shardwise.data.tree import tensors_in
from shardwise.model.out_of_memory import unless_out_of_memory
from shardwise.model.patching import wrap_forward
from shardwise.model.probe import probing
from shardwise.model.rng import fixed_randomness
from shardwise.model.workload import Workload
from shardwise.spec.precision import POLICIES, Precision

_POOL_NUMEL = 16381  # A prime, so that the noise repeats in step with no tensor's shape.


class Noise:
    """Fixed, irregular numbers. Reading them is no random operator, so `fixed_randomness` spares them."""

    def __init__(self, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        self._pool = torch.randn(_POOL_NUMEL, generator=generator, device="cpu").to(device)

    def make(self, shape: tuple[int, ...], key: int) -> Tensor:
        numel = prod(shape)
        noise = self._pool.roll(997 * key).repeat(-(-numel // _POOL_NUMEL))[:numel].view(shape)
        # Shards of even noise have the statistics of the full tensor, and would hide a norm across them.
        return noise * torch.linspace(0.5, 1.5, shape[-1], device=noise.device) if shape else noise


def tolerance_for(tensors: list[Tensor], precision: Precision) -> float:
    """The relative error to allow. Both sides see the same numbers, so only the order of sums differs."""
    coarsest = max(torch.finfo(tensor.dtype).eps for tensor in tensors)
    return max(2 * coarsest, {None: 1e-4, "fp16": 2e-3, "bf16": 1.6e-2}[POLICIES[precision].half])


def agree(found: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    for one, other in zip(found, expected, strict=True):
        if one.shape != other.shape:
            return False
        # Masks hold infinities, and a row that is all masked may give NaN.
        one, other = (x.detach().float().nan_to_num(0, 0, 0).clamp(-1e9, 1e9) for x in (one, other))
        if (one - other).norm() > tolerance * other.norm():
            return False
    return True


@dataclass
class HostCall:
    """One call of a module, which can be made again and again."""

    workload: Workload
    forward: Callable[..., Any]
    inputs: tuple[tuple[Any, ...], dict[str, Any]]

    def run(self, copy_of: Callable[[Tensor], Tensor] = lambda tensor: tensor.detach().clone()) -> Any:
        """Runs on copies of the arguments, since a cache grows and a residual is added in place."""
        copies: dict[int, Any] = {id(module): module for module in self.workload.model.modules()}
        copies |= {id(tensor): copy_of(tensor) for tensor in dict.fromkeys(tensors_in(self.inputs))}
        args, kwargs = copy.deepcopy(self.inputs, copies)
        return self.forward(*args, **kwargs)


class Trial(Protocol):
    """A check that runs inside one module, its host."""

    @property
    def host(self) -> str: ...

    def attempt(self, call: HostCall, noise: Noise, degree: int) -> None: ...


class _Done(BaseException):
    """Leaves a forward that has shown all that is needed."""


def run_trials(workload: Workload, trace: Trace, trials: Sequence[Trial], degree: int) -> None:
    """Runs the loss once, and each trial on the arguments that its host first receives.

    A trial that runs out of memory has not passed, which leaves its layers in the form that is always right.
    """
    unless_out_of_memory(partial(_run_trials, workload, trace, trials, degree))


def _run_trials(workload: Workload, trace: Trace, trials: Sequence[Trial], degree: int) -> None:
    model, noise = workload.model, Noise(workload.device)
    waiting: dict[str, list[Trial]] = defaultdict(list)
    for trial in trials:
        waiting[trial.host].append(trial)
    # The loss stands in for the model itself, and for a host that is never called, such as a list.
    by_loss = waiting.pop("", [])
    busy = False

    def run_loss() -> Any:
        return workload.run(workload.sample(trace.rows))

    def enter(host: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal busy
        if not busy and host in waiting:
            busy = True
            for trial in waiting.pop(host):
                trial.attempt(HostCall(workload, forward, (args, kwargs)), noise, degree)
            busy = False
            if not waiting:
                raise _Done
        return forward(*args, **kwargs)

    with _repeatable(workload, trace):
        if waiting:
            with ExitStack() as undo, suppress(_Done):
                for name in waiting:
                    wrap_forward(undo, model.get_submodule(name), partial(enter, name))
                run_loss()
        for trial in by_loss + [trial for own in waiting.values() for trial in own]:
            trial.attempt(HostCall(workload, run_loss, ((), {})), noise, degree)


@contextmanager
def _repeatable(workload: Workload, trace: Trace) -> Iterator[None]:
    """Makes every run take the path that training takes, with randomness left out."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            probing(workload) as probe,
            probe.trial(),
            asserts_on_host(workload.device),
            probe.fetched_on_demand(),
            fixed_randomness() if any(node.random for node in trace.nodes) else nullcontext(),
            checkpoints_diverted(unless=lambda: False),
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
