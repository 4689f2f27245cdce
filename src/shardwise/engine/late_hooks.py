"""Hooks that the script puts on a parameter's gradient after set-up."""

from collections.abc import Callable, Mapping
from math import isnan
from typing import Any

import torch
from torch import Tensor

from shardwise._torch_compat import gradient_hooks
from shardwise.errors import LayoutError

_TOLERANCE = 2e-2
"""It allows for a sum in 16 bits."""


class LateHooks:
    """A hook gets one slice's gradient, at another scale. Only a linear one, such as a mask, cannot tell."""

    def __init__(self, parameters: Mapping[str, Tensor], device: torch.device) -> None:
        self._parameters, self._device = parameters, device
        self._checked: set[Callable[..., Any]] = set()

    def check(self) -> None:
        for name, parameter in self._parameters.items():
            for hook in gradient_hooks(parameter):
                if hook in self._checked or isnan(error := self._nonlinearity(hook, parameter)):
                    continue  # A hook that gives NaN has this step skipped, and is tried again.
                if error > _TOLERANCE:
                    raise LayoutError(
                        f"{name} was given a hook after the trainer was built. It would see only a part of "
                        "the gradient, and is not linear in it. Use clip_norm, or the layout "
                        "'single,microbatches=1'."
                    )
                self._checked.add(hook)

    def _nonlinearity(self, hook: Callable[..., Any], parameter: Tensor) -> float:
        def hooked(gradient: Tensor) -> Tensor:
            result: Tensor | None = hook(copy := gradient.clone())
            return (copy if result is None else result).double()

        steps = torch.arange(parameter.numel(), device=self._device).view(parameter.shape)
        one, other = (each.to(parameter.dtype) for each in (steps.sin(), (3 * steps).cos()))
        scale = 2.0 ** (6 if parameter.dtype == torch.float16 else 20)
        apart = hooked(one * scale) / scale + hooked(other / scale) * scale
        return float((hooked(one + other) - apart).norm() / apart.norm().clamp(min=1e-30))
