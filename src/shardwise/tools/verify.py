"""`verify`: comparing a layout's gradients with those of plain PyTorch on one device."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import inf, isfinite, sqrt

import torch
from torch import Tensor, nn

from shardwise._torch_compat import BatchNorm
from shardwise.analysis.full_precision import exact_matmuls
from shardwise.data.batch import count_rows, slice_rows
from shardwise.distributed.world import world
from shardwise.errors import InputError, NoFitError
from shardwise.model.out_of_memory import is_out_of_memory
from shardwise.model.patching import set_data
from shardwise.model.rng import fixed_randomness, seed_everything
from shardwise.model.workload import Workload
from shardwise.setup.arguments import TrainerArguments
from shardwise.spec.plan import Plan
from shardwise.spec.precision import Precision
from shardwise.tools.script_profile import example_batch, workload_of
from shardwise.trainer import Trainer

Gradients = Mapping[str, Tensor | None]
_FP16_LOSS_SCALE = 1024.0


@dataclass(frozen=True)
class GradientError:
    """How far one parameter's gradient is from one device's."""

    name: str
    relative_error: float
    """Infinite if only one side has a gradient, or if it is not finite."""
    norm: float | None
    reference_norm: float | None


def tolerance_for(dtype: torch.dtype) -> float:
    """The largest relative error that counts as rounding, for arithmetic in `dtype`.

    Rounding alone gives about 1e-6 in fp32, but a ReLU or a maximum that it tips over gives far more.
    """
    return max(1e-3, 16 * torch.finfo(dtype).eps)


def gradient_errors(found: Gradients, reference: Gradients, dtype: torch.dtype) -> list[GradientError]:
    """Each parameter's error, worst first.

    A gradient that should be zero, such as that of a key's bias, is all rounding. So no error is taken
    relative to less than a small fraction of the largest gradient, by root mean square.
    """
    sizes = [
        _norm(each) / sqrt(each.numel()) for each in reference.values() if each is not None and each.numel()
    ]
    floor = max(sizes, default=0.0) * (0.05 if dtype.itemsize == 2 else 0.01)
    errors = [_error(name, found.get(name), expected, floor) for name, expected in reference.items()]
    return sorted(errors, key=lambda error: -error.relative_error)


def _error(name: str, found: Tensor | None, expected: Tensor | None, floor: float) -> GradientError:
    norm, reference_norm = (None if each is None else _norm(each) for each in (found, expected))
    if found is None or expected is None or found.shape != expected.shape:
        return GradientError(name, 0.0 if found is expected else inf, norm, reference_norm)
    distance = _norm(_dense(found).to(expected.device) - _dense(expected))
    scale = max(_norm(expected), floor * sqrt(expected.numel()), torch.finfo(torch.float32).tiny)
    return GradientError(name, distance / scale if isfinite(distance) else inf, norm, reference_norm)


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense().to(torch.promote_types(gradient.dtype, torch.float32))


def _norm(gradient: Tensor) -> float:
    return float(torch.linalg.vector_norm(_dense(gradient)))


@dataclass(frozen=True)
class VerifyResult:
    """What `verify` found."""

    plan: Plan
    errors: tuple[GradientError, ...]
    """For every parameter, worst first."""
    tolerance: float
    notes: tuple[str, ...]

    @property
    def mismatches(self) -> int:
        return sum(error.relative_error > self.tolerance for error in self.errors)


def verify(
    arguments: TrainerArguments, *, precision: Precision | None = None, rows: int | None = None
) -> Iterator[VerifyResult]:
    """Compares the gradients on the example's first `rows` rows. All ranks call it, and get one result."""
    batch = example_batch(arguments)
    if rows is not None and rows < count_rows(batch):
        batch = slice_rows(batch, 0, rows)
    arguments = replace(arguments, precision=precision or arguments.precision)
    norms = [each for each in arguments.model.modules() if isinstance(each, BatchNorm)]
    notes = ["Dropout was off, and every row drew the same random numbers, on both sides."]
    if any(norm.training or norm.running_mean is None for norm in norms):
        notes.append("BatchNorm used running statistics. In training, it uses those of each device's rows.")
    for norm in norms:
        _give_running_statistics(norm, arguments.model)

    trainer = Trainer(**vars(arguments))  # Planned in training mode, so that the layout is that of a run.
    for norm in norms:
        norm.eval()
    with fixed_randomness(), exact_matmuls():
        found = trainer.gradients(batch)
    with _explaining_out_of_memory():
        trainer.close()
    workload = workload_of(replace(arguments, example=batch))
    dtype = _coarsest_dtype(workload)
    if dtype.itemsize == 2:
        notes.append("16-bit rounding hides small faults. For a sharper check, pass --precision fp32.")

    def compare_with_reference() -> list[GradientError]:
        errors = gradient_errors(found, _reference(workload), dtype)
        if errors[0].relative_error > tolerance_for(dtype):
            _check_repeatable(workload, dtype)
        return errors

    errors = world().run_on_rank0("verify", compare_with_reference)
    yield VerifyResult(
        plan=trainer.plan, errors=tuple(errors), tolerance=tolerance_for(dtype), notes=tuple(notes)
    )


def _reference(workload: Workload, host_seed: int = 0) -> Gradients:
    """One forward and one backward of the whole batch, on the plain model."""
    policy, roots = workload.policy, nn.ModuleList([workload.model, *workload.frozen])
    scale = _FP16_LOSS_SCALE if policy.rules.scales_loss else 1.0
    with (
        _explaining_out_of_memory(),
        workload.training_setup(),
        policy.casts([roots]),
        fixed_randomness(),
        exact_matmuls(),
    ):
        roots.zero_grad()
        for parameter in roots.parameters():
            set_data(parameter, parameter.data.to(policy.compute_dtype(parameter)))
        roots.to(workload.device)
        seed_everything(workload.device, host_seed, even_if_fixed=True)
        loss, _ = workload.run(workload.sample(count_rows(workload.example)))
        (loss * scale).backward()
    gradients: dict[str, Tensor | None] = {}
    for name, parameter in workload.parameters.items():
        gradients[name] = None if parameter.grad is None else parameter.grad.to_dense().cpu() / scale
        if parameter.grad is not None and not isfinite(
            parameter.grad.to_dense().abs().sum(dtype=torch.float64)
        ):
            raise InputError(
                f"On one device, the gradient of {name} is not finite, so there is nothing to compare with. "
                "Give an example that the model trains on."
            )
    return gradients


def _check_repeatable(workload: Workload, dtype: torch.dtype) -> None:
    worst = gradient_errors(_reference(workload), _reference(workload, host_seed=1), dtype)[0]
    if worst.relative_error > tolerance_for(dtype):
        raise InputError(
            f"Two runs on one device give different gradients for {worst.name}, so a layout cannot be "
            "checked against them. The loss or the model draws from numpy or `random` (SpecAugment does), or "
            "keeps state between calls. Turn that off, or call model.eval(), while you verify."
        )


def _give_running_statistics(norm: BatchNorm, model: nn.Module) -> None:
    """Adds running statistics if it has none: without them, eval mode too uses those of the rows."""
    if norm.running_mean is None:
        dtype = next(model.parameters()).dtype
        norm.running_mean = torch.zeros(norm.num_features, dtype=dtype)
        norm.running_var = torch.ones(norm.num_features, dtype=dtype)


def _coarsest_dtype(workload: Workload) -> torch.dtype:
    used = {parameter.dtype for parameter in workload.model.parameters() if parameter.is_floating_point()}
    return max(used | {workload.policy.half_dtype or torch.float32}, key=lambda dtype: torch.finfo(dtype).eps)


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (isinstance(error, NoFitError) or is_out_of_memory(error)):
            raise
        raise NoFitError(
            "verify runs the whole model on one device, and it does not fit there. Pass --rows to take "
            "fewer rows, or verify the same model with fewer layers."
        ) from None
