"""A user's model, optimizer, loss and example, checked, and runnable on a device that cannot hold it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.data.batch import count_rows, resize_rows, slice_rows, to_device
from shardwise.data.rng_state import rng_state_kept
from shardwise.errors import InputError
from shardwise.model.lending import lending
from shardwise.model.modes import modes_kept
from shardwise.model.optimizer import check_optimizer, optimized
from shardwise.model.placeholders import lacks_values, placeholder, replace_parameters, stand_ins_for_empty
from shardwise.model.precision import HALF_DTYPES, PrecisionPolicy
from shardwise.model.units import find_units, unwrap
from shardwise.spec.precision import POLICIES, PRECISION_CHOICES, Precision

Loss = Callable[[Any, Any], Any]
Count = Callable[[Any], Any] | Literal["rows"] | None

_MOST_STARTS = 8


class _WholeLoss(nn.Module):
    """The loss with its model, as a single unit."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model = model
        self.forward = lambda batch: loss(model, batch)


@dataclass(eq=False)
class Workload:
    model: nn.Module
    optimizer: Optimizer
    loss: Loss
    example: Any
    device: torch.device
    precision: Precision
    frozen: tuple[nn.Module, ...]
    count: Count
    units: dict[str, nn.Module]
    _whole: _WholeLoss | None = None
    _away: dict[Tensor, Tensor] = field(default_factory=dict)
    """While probing: each weight that is a placeholder, with its data elsewhere."""

    @classmethod
    def of(
        cls,
        model: nn.Module,
        optimizer: Optimizer,
        loss: Loss,
        example: Any,
        *,
        device: torch.device,
        precision: Precision = "fp32",
        frozen: nn.Module | Sequence[nn.Module] = (),
        count: Count = None,
    ) -> Self:
        frozen = (frozen,) if isinstance(frozen, nn.Module) else tuple(frozen)
        for name, module in [("model", model), *(("each of frozen", module) for module in frozen)]:
            if not isinstance(module, nn.Module):
                raise InputError(f"{name} must be a torch.nn.Module, not {type(module).__name__}.")
        if not callable(loss) or isinstance(loss, nn.Module):
            raise InputError(
                f"loss must be a function of (model, batch), not {type(loss).__name__}. For example: "
                "lambda model, batch: criterion(model(batch[0]), batch[1])."
            )
        if not isinstance(precision, str) or precision not in POLICIES:
            raise InputError(f"precision={precision!r} is unknown. Use {PRECISION_CHOICES}.")
        if not (count is None or count == "rows" or callable(count)):
            raise InputError(f"count={count!r} is unknown. Use 'rows', or a function of the batch.")
        model = unwrap(model)
        if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
            raise InputError("The model has lazy layers of unknown size. Call it once before this.")
        check_optimizer(optimizer, model)
        if count_rows(example) == 0:
            raise InputError("The example has no rows. Give one batch of the largest shape in training.")
        return cls(model, optimizer, loss, example, device, precision, frozen, count, find_units(model))

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.model.named_parameters())

    @cached_property
    def policy(self) -> PrecisionPolicy:
        return PrecisionPolicy(self.precision, (self.model, *self.frozen))

    @property
    def is_merged(self) -> bool:
        return self._whole is not None

    def merge_units(self) -> None:
        """Makes the whole loss one unit, for a model that cannot be taken apart."""
        self._whole = _WholeLoss(self.model, self.loss)
        self.units = {type(self.model).__name__: self._whole}

    def sample(self, rows: int) -> Any:
        return to_device(resize_rows(self.example, rows), self.device)

    def examples(self, rows: int) -> Iterator[Any]:
        """The example from row 0 on, then from row `rows` on, and so on, for a probe that takes `rows` rows.

        A few rows may hold nothing that counts, which makes their loss NaN. A probe that is finite on none
        of them checks nothing, so asking for more than there are is an error.
        """
        total = count_rows(self.example)
        for start in range(0, total, rows)[:_MOST_STARTS]:
            yield slice_rows(self.example, start, total) if start else self.example
        raise InputError(
            "The loss or its gradient is not finite on the example's rows, so set-up cannot check that a "
            "layout keeps the result. Look for NaN in the example and the weights, or give an example "
            "whose first rows have targets that count. Build a model that has no weights yet under "
            "shardwise.empty_weights()."
        )

    def autocast(self) -> AbstractContextManager[Any]:
        return self.policy.autocast(self.device)

    def run(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        with self.autocast():
            result = self.loss(self.model, batch) if self._whole is None else self._whole(batch)
        loss, metrics = result if _has_metrics(result) else (result, {})
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            raise InputError(
                f"loss(model, batch) returned {_describe(loss)}. It must return one floating-point scalar "
                "tensor, such as losses.mean() or output.loss, or (scalar, {name: scalar})."
            )
        return loss.reshape(()) if loss.ndim else loss, scalars(metrics)

    @contextmanager
    def training_setup(self) -> Iterator[None]:
        """Sets what holds under every layout, and takes it back at the end."""
        trained = set(optimized(self.optimizer))
        with ExitStack() as undo:
            for module in (self.model, *self.frozen):
                for parameter in module.parameters():
                    if parameter.requires_grad and parameter not in trained:
                        undo.callback(parameter.requires_grad_, True)
                        parameter.requires_grad_(False)
            undo.enter_context(modes_kept(*self.frozen))
            for module in self.frozen:
                module.eval()
            yield

    @contextmanager
    def caches_off(self) -> Iterator[None]:
        """Turns off transformers' key/value cache, which training fills and never reads."""
        caching = [config for config in self._configs if getattr(config, "use_cache", None) is True]
        _set_use_cache(caching, False)
        try:
            yield
        finally:
            _set_use_cache(caching, True)

    @cached_property
    def _configs(self) -> list[Any]:
        configs = (vars(module).get("config") for module in self.model.modules())
        return list({id(config): config for config in configs}.values())

    def master_type(self, parameter: Tensor) -> torch.dtype:
        return self.policy.master_dtype(parameter)

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Makes the model runnable on the device, and leaves no mark on it or on the random state."""
        with ExitStack() as undo:
            undo.enter_context(rng_state_kept(self.device))
            undo.enter_context(torch.enable_grad())
            undo.enter_context(self.training_setup())
            undo.enter_context(self.caches_off())
            undo.enter_context(self.policy.mixed_types_explained())
            undo.enter_context(self.policy.casts((self.model, *self.frozen)))
            undo.callback(setattr, self, "_away", self._away)
            self._away = dict(self._away)
            for root in (self.model, *self.frozen):
                self._copy_buffers(root, undo)
            for parameter in (parameter for root in self.frozen for parameter in root.parameters()):
                undo.callback(setattr, parameter, "data", parameter.data)
                parameter.data = parameter.data.to(self.device, self.policy.compute_dtype(parameter))
            self._send_weights_away(undo)
            yield

    @contextmanager
    def borrowed(self, names: Iterable[str]) -> Iterator[None]:
        """Inside `probing`, gives these weights values on the device."""
        with ExitStack() as undo:
            for parameter in map(self.model.get_parameter, names):
                if parameter in self._away:
                    values = self._fetch(parameter)
                    undo.callback(self._away.__setitem__, parameter, self._away.pop(parameter))
                    undo.callback(setattr, parameter, "data", parameter.data)
                    undo.callback(setattr, parameter, "grad", None)
                    parameter.data = values
            yield

    @contextmanager
    def zeros_disturbed(self) -> Iterator[None]:
        """Inside `probing`. A gate or a head that starts at zero hides all that comes before it."""
        generator = torch.Generator().manual_seed(0)
        with ExitStack() as undo:
            for parameter in self.model.parameters():
                data = self._away.get(parameter, parameter.data)
                if parameter.requires_grad and not lacks_values(data) and _is_zero(data):
                    noise = torch.randn(data.shape, generator=generator, device="cpu")
                    noise /= 10 * prod(data.shape[1:]) ** 0.5
                    swap = partial(self._away.__setitem__, parameter)
                    swap = swap if parameter in self._away else partial(setattr, parameter, "data")
                    undo.callback(swap, data)
                    swap(noise.to(data))
            yield

    def lending(self) -> AbstractContextManager[Any]:
        """Inside `probing`, gives every weight values for each call that reads it. Forward only."""
        return lending(self._away, self._fetch) if self._away else nullcontext()

    @property
    def has_16_bit_weights(self) -> bool:
        """Inside `probing`. Whether some weight was given in 16 bits, and is also run in them."""
        types = (
            {parameter.dtype, self._away.get(parameter, parameter).dtype}
            for parameter in self.model.parameters()
        )
        return any(each <= set(HALF_DTYPES.values()) for each in types)

    @contextmanager
    def in_fp32(self) -> Iterator[None]:
        """Inside `probing`, undoes the precision: no autocast, and fp32 for the weights that it cast."""
        with ExitStack() as undo:
            undo.callback(setattr, self, "_away", self._away)
            self._away = dict(self._away)
            for root in (self.model, *self.frozen) if self.policy.rules.casts_parameters else ():
                for parameter in root.parameters():
                    if parameter.dtype in HALF_DTYPES.values():
                        self._send_away(parameter, torch.float32, undo)
            undo.callback(setattr, self, "policy", self.policy)
            self.policy = PrecisionPolicy("fp32", ())
            yield

    def _copy_buffers(self, root: nn.Module, undo: ExitStack) -> None:
        for path, module in root.named_modules():
            undo.callback(module._buffers.update, dict(module._buffers))
            for name, buffer in module._buffers.items():
                if buffer is not None and buffer.is_meta:
                    raise InputError(
                        f"The buffer {path}.{name} is on the meta device and has no values. Build the "
                        "model under shardwise.empty_weights(), which keeps buffers real."
                    )
                if buffer is not None:
                    module._buffers[name] = buffer.to(self.device, copy=True)

    def _send_weights_away(self, undo: ExitStack) -> None:
        stand_ins = stand_ins_for_empty(self.model, self.device)
        replace_parameters(self.model, stand_ins)
        undo.callback(replace_parameters, self.model, {new: old for old, new in stand_ins.items()})
        self._away.update((new, old) for old, new in stand_ins.items())
        for parameter in self.model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
            dtype = self.policy.compute_dtype(parameter)
            if parameter.device != self.device or parameter.dtype != dtype or lacks_values(parameter):
                self._send_away(parameter, dtype, undo)

    def _send_away(self, parameter: Tensor, dtype: torch.dtype, undo: ExitStack) -> None:
        self._away.setdefault(parameter, parameter.data)
        undo.callback(setattr, parameter, "data", parameter.data)
        undo.callback(setattr, parameter, "grad", None)
        parameter.data = placeholder(parameter.shape, dtype, self.device)

    def _fetch(self, parameter: Tensor) -> Tensor:
        data = self._away[parameter]
        if not lacks_values(data):
            return data.to(self.device, parameter.dtype)
        # Any plausible values will do for a probe. Repeating a short run is much quicker than drawing all.
        noise = torch.arange(min(parameter.numel(), 4099), device=self.device).square().float().sin()
        noise = noise / prod(parameter.shape[1:]) ** 0.5 if parameter.ndim > 1 else 0.5 + noise / 10
        values = noise.to(parameter.dtype).repeat(-(-parameter.numel() // max(len(noise), 1)))
        return values[: parameter.numel()].view(parameter.shape)


def scalars(metrics: Any) -> dict[str, Tensor]:
    """A user's metrics, checked."""
    if not isinstance(metrics, dict):
        raise InputError(f"Metrics must be a dict of scalars, not {_describe(metrics)}.")
    for name, value in metrics.items():
        if value.numel() != 1 if isinstance(value, Tensor) else not hasattr(value, "__float__"):
            raise InputError(f"The metric {name!r} is {_describe(value)}. Reduce it to a scalar mean.")
    return {name: torch.as_tensor(value).detach().reshape(()) for name, value in metrics.items()}


def _is_zero(tensor: Tensor) -> bool:
    return not (tensor.flatten()[:1].any() or tensor.any())


def _has_metrics(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _set_use_cache(configs: Iterable[Any], value: bool) -> None:
    for config in configs:
        config.use_cache = value
