"""`LoopRecorder`: the losses, gradients and updates of a script's first steps, for `verify`."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import wraps
from math import isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._torch_compat import BatchNorm
from shardwise.analysis.full_precision import exact_matmuls
from shardwise.data.rng_state import rng_state_kept
from shardwise.distributed.world import process_state, world
from shardwise.errors import NoFitError
from shardwise.loop.sharded import Sharded
from shardwise.loop.start import Options
from shardwise.model.optimizer import optimized
from shardwise.model.out_of_memory import is_out_of_memory
from shardwise.model.patching import modes_kept, override
from shardwise.model.precision import PrecisionPolicy
from shardwise.model.rng import fixed_randomness, seed_everything
from shardwise.setup.arguments import TrainerArguments
from shardwise.setup.planning import LAYOUT_VARIABLE
from shardwise.spec.plan import Plan
from shardwise.spec.precision import POLICIES, Precision
from shardwise.tools.loop_task import MOST_WAITED_STEPS, LoopTask, is_in_call, no_steps_error
from shardwise.tools.reference import disturb, give_running_statistics


@dataclass
class ModelRecord:
    """What one parallelized model did. Only rank 0's has tensors."""

    name: str
    plan: Plan | None = None
    """None for the plain model."""
    steps: int = 0
    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    """Each parameter's, as its optimizer first found it."""
    norms: dict[str, float] = field(default_factory=dict)
    start: dict[str, Tensor] = field(default_factory=dict)
    state: dict[str, Tensor] = field(default_factory=dict)
    """After its last step."""
    dtypes: set[torch.dtype] = field(default_factory=set)
    """Those that it computes in."""
    has_batch_norm: bool = False
    """BatchNorm would have taken the statistics of slices."""


class Recording(NamedTuple):
    models: list[ModelRecord]
    losses: dict[str, float]


class LoopRecorder(LoopTask):
    """Inside the models, and in backward, randomness is fixed. The script's own draws stay as they are.

    Args:
        steps: It stops once every optimizer has made as many, or one has made more and each has made one.
        precision: In place of the script's.
        is_reference: Each rank is one device, with plain models.
        host_seed: What numpy and `random` start from in each call.
        noise: For each model, the size of a random error to add to each element of its gradients.
    """

    def __init__(
        self,
        steps: int,
        precision: Precision | None = None,
        *,
        is_reference: bool = False,
        host_seed: int = 0,
        noise: Mapping[int, Mapping[str, Tensor]] = {},
    ) -> None:
        super().__init__()
        self._wanted_steps, self._precision, self._is_reference = steps, precision, is_reference
        self._host_seed, self._noise = host_seed, noise
        self._records: dict[int, ModelRecord] = {}
        self._options: dict[int, Options] = {}
        self._losses: dict[str, float] = {}
        self._steps_by_parameter = Counter[int]()
        self._is_fixed = self._has_gradients = False

    def adopt(self, model: nn.Module, options: Options) -> Options:
        super().adopt(model, options)
        options = replace(options, precision=self._precision or options.precision)
        if self._is_reference:
            os.environ.pop(LAYOUT_VARIABLE, None)
            options = replace(
                options, layout="single,microbatches=1,recompute=0", compile=False, memory_limit=None
            )
        self._options[id(model)] = options
        self._records.setdefault(id(model), ModelRecord(type(model).__name__))
        return options

    @contextmanager
    def around_call(self, model: nn.Module) -> Iterator[None]:
        record, kind = self._record_of(model), world().device.type
        record.has_batch_norm |= any(x.training or x.running_mean is None for x in self._sliced_norms(model))
        if torch.is_autocast_enabled(kind):
            record.dtypes.add(torch.get_autocast_dtype(kind))
        with super().around_call(model), self._comparable():
            yield

    def _should_plan(self, arguments: TrainerArguments) -> bool:
        """Only a plan fills empty parameters, casts them, and runs torch's `SyncBatchNorm` on one device."""
        model, record = arguments.model, self._record_of(arguments.model)
        record.dtypes |= {each.dtype for each in model.parameters() if each.is_floating_point()}
        record.dtypes.add(PrecisionPolicy(arguments.precision, ()).half_dtype or torch.float32)
        return bool(
            not self._is_reference
            or any(each.is_meta for each in model.parameters())
            or POLICIES[arguments.precision].casts_parameters
            or _has_sync_batch_norm(model)
        )

    def _install(self, undo: ExitStack) -> None:
        for name in ("backward", "grad"):
            override(undo, torch.autograd, name, self._comparably(getattr(torch.autograd, name)))

    def _comparably(self, differentiate: Callable[..., Any]) -> Callable[..., Any]:
        """A backward may run a forward again."""

        @wraps(differentiate)
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._is_fixed or is_in_call():
                return differentiate(*args, **kwargs)
            losses, root = self._losses, next(iter(args), None)
            if differentiate.__name__ == "backward" and type(root) is Tensor and root.numel() == 1:
                losses[f"the loss of backward {len(losses) + 1}"] = float(root.detach())
            with self._comparable():
                return differentiate(*args, **kwargs)

        return run

    @contextmanager
    def _comparable(self) -> Iterator[None]:
        device, was_fixed = world().device, self._is_fixed
        norms = [norm for model in self.models for norm in self._sliced_norms(model)]
        with rng_state_kept(device), fixed_randomness(), exact_matmuls(), modes_kept(*norms):
            seed_everything(device, self._host_seed, even_if_fixed=True)
            for model in self.models:
                for norm in self._sliced_norms(model):
                    give_running_statistics(norm, model)
                    norm.eval()
            self._is_fixed = True
            try:
                yield
            except Exception as error:
                if self._is_reference and (isinstance(error, NoFitError) or is_out_of_memory(error)):
                    self.finish(NoFitError(_TOO_LARGE))
                raise
            finally:
                self._is_fixed = was_fixed

    def _sliced_norms(self, model: nn.Module) -> list[BatchNorm]:
        if self._options[id(model)].sync_batch_norm or _has_sync_batch_norm(model):
            return []
        return [each for each in model.modules() if isinstance(each, BatchNorm)]

    def _before_update(self, optimizer: Optimizer) -> None:
        own = set(map(id, optimized(optimizer)))
        trained = self.trained_by(optimizer) if self.has_begun else []
        for model in trained:
            parameters = {name: x for name, x in model.named_parameters() if id(x) in own}
            if not self._has_gradients:
                self._record_gradients(model, parameters)
            if noise := self._noise.get(self.number_of(model)):
                disturb(parameters, noise, torch.Generator().manual_seed(self.steps))
        self._has_gradients = bool(trained)

    def _record_gradients(self, model: nn.Module, parameters: dict[str, nn.Parameter]) -> None:
        record, squares = self._record_of(model), 0.0
        first: dict[str, Tensor | None] = {}
        for name, parameter in parameters.items():
            gradient = None if parameter.grad is None else _on_host(parameter.grad)
            squares += 0 if gradient is None else float(gradient.abs().double().square().sum())
            if name not in record.gradients and not world().rank:
                first[name] = gradient
        record.norms[f"the gradient norm of step {record.steps + 1}"] = squares**0.5
        if isfinite(squares):  # A loss scale may still be too large.
            record.gradients |= first
        if not record.steps:
            record.start = _state_of(model)

    def _after_step(self, optimizer: Optimizer) -> None:
        self._has_gradients = False
        plans = {id(runtime.model): runtime.plan for runtime in process_state.parallelized}
        for model in self.trained_by(optimizer):
            record = self._record_of(model)
            record.steps, record.state, record.plan = record.steps + 1, _state_of(model), plans.get(id(model))
        norms = (next(reversed(self._record_of(x).norms.values()), 0) for x in self.trained_by(optimizer))
        counts = self._steps_by_parameter
        counts.update(map(id, optimized(optimizer)) if all(map(isfinite, norms)) else ())
        made = [counts[id(x)] for x in self._parameters() if counts[id(x)] or self.is_optimized(x)] or [0]
        is_enough = min(made) >= self._wanted_steps or (min(made) and max(made) > self._wanted_steps)
        if is_enough or self.steps >= MOST_WAITED_STEPS + self._wanted_steps:
            self.finish()

    def _results(self) -> list[Any]:
        if not self.steps:
            raise no_steps_error()
        return [Recording(list(map(self._record_of, self.models)), self._losses)]

    def _record_of(self, model: nn.Module) -> ModelRecord:
        return self._records[id(model)]


_TOO_LARGE = (
    "verify runs the whole model on one device, and it does not fit there. Give the script a smaller batch, "
    "or verify the same model with fewer layers."
)


def _has_sync_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(each, nn.SyncBatchNorm) for each in model.modules())


def _state_of(model: nn.Module) -> dict[str, Tensor]:
    """All ranks call it. A tied parameter appears once."""
    names, state = dict((*model.named_parameters(), *model.named_buffers())), model.state_dict()
    found = {
        k: _on_host(x) for k, x in state.items() if k in names and (x.is_floating_point() or x.is_complex())
    }
    return {} if world().rank else found


def _on_host(tensor: Tensor) -> Tensor:
    whole = tensor.whole() if isinstance(tensor, Sharded) else tensor
    return whole.detach().to("cpu", copy=True).to_dense()
