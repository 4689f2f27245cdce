"""How far a layout's gradients and updates are from one device's, and how much of that rounding explains."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import inf, isfinite, sqrt

import torch
from torch import Tensor

Gradients = Mapping[str, Tensor | None]
_ONE_OUTLIER_IN = 256
_FEWEST_FOR_OUTLIERS = 16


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
    floor = _floor(reference.values(), dtype)
    errors = [_error(name, found.get(name), expected, floor) for name, expected in reference.items()]
    return sorted(errors, key=lambda error: -error.relative_error)


def update_errors(
    found: Mapping[str, Tensor],
    reference: Mapping[str, Tensor],
    start: Mapping[str, Tensor],
    dtype: torch.dtype,
) -> dict[str, float]:
    """The relative error in the change of each tensor that changed on either side.

    Adam and Lion go by a gradient's sign, so rounding now and then sends one element the other way. The worst
    of each few hundred changed elements is left out.
    """
    floor = _floor((_dense(reference[name]) - _dense(start[name]) for name in reference), dtype)
    errors = {}
    for name, expected in reference.items():
        ours, theirs, first = (_dense(each[name]).flatten() for each in (found, reference, start))
        kept = (each.isclose(first, rtol=0, atol=0, equal_nan=True) for each in (ours, theirs))
        changed = int((~torch.logical_and(*kept)).sum())
        if not changed:
            continue
        # An update is read as the difference of two weights, and so carries their rounding.
        rounding = 2 * torch.finfo(expected.dtype).eps * theirs.abs()
        gaps = ((ours - theirs).abs() - rounding).clamp(min=0).masked_fill_(ours == theirs, 0)
        if changed >= _FEWEST_FOR_OUTLIERS and gaps.isfinite().all():
            gaps[gaps.topk(-(-changed // _ONE_OUTLIER_IN), sorted=False).indices] = 0
        errors[name] = _relative(_norm(gaps), theirs - first, floor)
    return errors


def scalar_error(found: float, reference: float) -> float:
    """Relative, but for a value so near zero that it is what is left of larger terms."""
    if not (isfinite(found) and isfinite(reference)):
        return 0.0 if isfinite(found) == isfinite(reference) else inf
    return abs(found - reference) / max(abs(reference), 1e-3)


def _floor(tensors: Iterable[Tensor | None], dtype: torch.dtype) -> float:
    sizes = (_norm(each) / sqrt(each.numel()) for each in tensors if each is not None and each.numel())
    return max(filter(isfinite, sizes), default=0.0) * (0.05 if dtype.itemsize == 2 else 0.01)


def _relative(distance: float, expected: Tensor, floor: float) -> float:
    scale = max(_norm(expected), floor * sqrt(expected.numel()), torch.finfo(torch.float32).tiny)
    return distance / scale if isfinite(distance) else inf


def _error(name: str, found: Tensor | None, expected: Tensor | None, floor: float) -> GradientError:
    norm, reference_norm = (None if each is None else _norm(each) for each in (found, expected))
    if found is None or expected is None or found.shape != expected.shape:
        return GradientError(name, 0.0 if found is expected else inf, norm, reference_norm)
    distance = _norm(_dense(found).to(expected.device) - _dense(expected))
    return GradientError(name, _relative(distance, expected, floor), norm, reference_norm)


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense().to(torch.promote_types(gradient.dtype, torch.float32))


def _norm(gradient: Tensor) -> float:
    return float(torch.linalg.vector_norm(_dense(gradient)))
