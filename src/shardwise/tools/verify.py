"""Compares a layout's gradients with those of plain PyTorch on one device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import isfinite

import torch
from torch import Tensor, nn

from shardwise.comm.world import world
from shardwise.data.batch import count_rows, slice_rows
from shardwise.errors import InputError, NoFitError
from shardwise.model.exact import exact_matmuls
from shardwise.model.out_of_memory import is_out_of_memory
from shardwise.model.randomness import seed_everything, steady_draws
from shardwise.model.workload import Workload
from shardwise.setup.arguments import TrainerArguments
from shardwise.spec.plan import Plan
from shardwise.spec.precision import Precision
from shardwise.tools.gradient_errors import GradientError, Gradients, gradient_errors, tolerance_for
from shardwise.tools.script_job import example_batch, workload_of
from shardwise.torch_private import BatchNorm
from shardwise.trainer import Trainer

_FP16_LOSS_SCALE = 1024.0


@dataclass(frozen=True)
class Verdict:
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
) -> Iterator[Verdict]:
    """All ranks call it, and get one verdict on the example's first `rows` rows."""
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
    with steady_draws(), exact_matmuls():
        found = trainer.gradients(batch)
    with _shortage_explained():
        trainer.close()
    workload = workload_of(replace(arguments, example=batch))
    dtype = _coarsest_type(workload)
    if dtype.itemsize == 2:
        notes.append("16-bit rounding hides small faults. For a sharper check, pass --precision fp32.")

    def judge() -> list[GradientError]:
        errors = gradient_errors(found, _reference(workload), dtype)
        if errors[0].relative_error > tolerance_for(dtype):
            _check_repeatable(workload, dtype)
        return errors

    errors = world().from_main("verify", judge)
    yield Verdict(trainer.plan, tuple(errors), tolerance_for(dtype), tuple(notes))


def _reference(workload: Workload, host_seed: int = 0) -> Gradients:
    """One forward and one backward of the whole batch, on the plain model."""
    policy, roots = workload.policy, nn.ModuleList([workload.model, *workload.frozen])
    scale = _FP16_LOSS_SCALE if policy.rules.scales_loss else 1.0
    with (
        _shortage_explained(),
        workload.training_setup(),
        policy.casts([roots]),
        steady_draws(),
        exact_matmuls(),
    ):
        roots.zero_grad()
        for weight in roots.parameters():
            weight.data = weight.data.to(policy.compute_dtype(weight))
        roots.to(workload.device)
        seed_everything(workload.device, host_seed, even_if_steady=True)
        loss, _ = workload.run(workload.sample(count_rows(workload.example)))
        (loss * scale).backward()
    gradients: dict[str, Tensor | None] = {}
    for name, weight in workload.weights.items():
        gradients[name] = None if weight.grad is None else weight.grad.to_dense().cpu() / scale
        if weight.grad is not None and not isfinite(weight.grad.to_dense().abs().sum(dtype=torch.float64)):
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
    """Without them, BatchNorm takes the statistics of its rows in eval mode too."""
    if norm.running_mean is None:
        dtype = next(model.parameters()).dtype
        norm.running_mean = torch.zeros(norm.num_features, dtype=dtype)
        norm.running_var = torch.ones(norm.num_features, dtype=dtype)


def _coarsest_type(workload: Workload) -> torch.dtype:
    used = {weight.dtype for weight in workload.model.parameters() if weight.is_floating_point()}
    return max(used | {workload.policy.half_dtype or torch.float32}, key=lambda dtype: torch.finfo(dtype).eps)


@contextmanager
def _shortage_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (isinstance(error, NoFitError) or is_out_of_memory(error)):
            raise
        raise NoFitError(
            "verify runs the whole model on one device, and it does not fit there. Pass --rows to take "
            "fewer rows, or verify the same model with fewer layers."
        ) from None
