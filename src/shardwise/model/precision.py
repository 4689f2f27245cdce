"""A precision applied to one model: the dtype of each parameter, and the casts that forward needs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from shardwise._torch_compat import RunningNorm
from shardwise.errors import InputError
from shardwise.integrations.transformers.models import expert_matrices
from shardwise.model.patching import call_with_overrides, wrap_forward
from shardwise.spec.precision import POLICIES, Precision

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_AUTOCAST_SOURCES = (torch.float32, *HALF_DTYPES.values())
_SEVERAL_INPUTS = (nn.MultiheadAttention, nn.Bilinear, nn.RNNBase, nn.RNNCellBase)


class PrecisionPolicy:
    """Gives each parameter a compute dtype, which forward sees, and a master dtype, which is updated.

    Buffers and the batch keep their dtypes under every precision: rounding a rotary embedding's frequencies,
    or a regression's targets, would change what is learned.
    """

    def __init__(self, precision: Precision, roots: Sequence[nn.Module]) -> None:
        self.rules = POLICIES[precision]
        self.half_dtype = HALF_DTYPES[self.rules.half] if self.rules.half else None
        self._norms = [module for module in nn.ModuleList(roots).modules() if _has_running_statistics(module)]

    def compute_dtype(self, parameter: Tensor) -> torch.dtype:
        if self.rules.autocast:
            return self.master_dtype(parameter)
        if self.half_dtype is None or not parameter.is_floating_point() or self._is_in_norm(parameter):
            return parameter.dtype
        return self.half_dtype

    def master_dtype(self, parameter: Tensor) -> torch.dtype:
        """The dtype in which a parameter is stored. For a frozen one, that is its compute dtype."""
        dtype = parameter.dtype if self.rules.autocast else self.compute_dtype(parameter)
        needs_master = self.rules.fp32_masters and parameter.requires_grad and dtype in HALF_DTYPES.values()
        return torch.float32 if needs_master else dtype

    def has_masters(self, model: nn.Module) -> bool:
        """Whether forward sees only a rounded copy of some parameter that the optimizer updates."""
        return any(self.master_dtype(each) != self.compute_dtype(each) for each in model.parameters())

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        if not self.rules.autocast:
            return nullcontext()
        # The cache would keep a 16-bit copy of every parameter that `fsdp` has just freed.
        return torch.autocast(device.type, self.half_dtype, cache_enabled=False)

    @contextmanager
    def casts(self, roots: Sequence[nn.Module]) -> Iterator[None]:
        """Adds to these modules the casts that the precision needs, and torch does not make."""
        with ExitStack() as undo:
            for module in nn.ModuleList(roots).modules():
                if self.rules.autocast and (names := _matrices_to_autocast(module)):
                    wrap_forward(undo, module, partial(_run_experts, module, names))
                elif self.rules.casts_parameters and _is_layer(module):
                    undo.enter_context(module.register_forward_pre_hook(_cast_inputs, with_kwargs=True))
            yield

    @contextmanager
    def mixed_types_explained(self) -> Iterator[None]:
        """Turns an operator's error about mixed dtypes into advice."""
        try:
            yield
        except RuntimeError as error:
            if not (self.rules.casts_parameters and "bfloat16" in str(error).lower()):
                raise
            raise InputError(
                f"The parameters and activations are bf16 under this precision, and an operator refused "
                f"them ({error}). Cast an fp32 input or buffer that meets a parameter with "
                ".to(parameter.dtype), and an output that meets fp32 targets with .float(). "
                'Or use precision="bf16", whose autocast casts for each operator.'
            ) from error

    def _is_in_norm(self, parameter: Tensor) -> bool:
        """Whether it is BatchNorm's, whose kernels need the dtype of the running statistics."""
        return any(parameter is norm.weight or parameter is norm.bias for norm in self._norms)


def _has_running_statistics(module: nn.Module) -> bool:
    return isinstance(module, RunningNorm) and module.running_mean is not None


def _is_layer(module: nn.Module) -> bool:
    """Whether a module applies parameters of its own to its input."""
    own = {name for name, _ in module.named_parameters(recurse=False)}
    children = dict(module.named_children())
    if is_parametrized(module):  # weight_norm and its like move the parameters into this child.
        own.update(name for name, _ in children.pop("parametrizations").named_children())
    if "weight" in own:  # Its padding or activation may be a module.
        children = {name: x for name, x in children.items() if next(x.parameters(), None) is not None}
    is_leaf = not children or isinstance(module, _SEVERAL_INPUTS)
    return bool(own) and is_leaf and not _has_running_statistics(module)


def _cast_inputs(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Casts a 16-bit layer's inputs to its dtype. An fp32 batch or buffer makes fp32 activations."""
    dtype = next((parameter.dtype for parameter in layer.parameters()), None)
    if dtype not in HALF_DTYPES.values():
        return None

    def cast(value: Any) -> Any:
        if type(value) is tuple:  # An LSTM's state.
            return tuple(map(cast, value))
        return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    if args and not isinstance(layer, _SEVERAL_INPUTS):  # Later arguments may be angles or routing weights.
        return (cast(args[0]), *args[1:]), kwargs
    return cast(args), {key: cast(value) for key, value in kwargs.items()}


def _matrices_to_autocast(module: nn.Module) -> list[str]:
    return [name for name, each in expert_matrices(module).items() if each.dtype in _AUTOCAST_SOURCES]


def _run_experts(
    module: nn.Module, names: list[str], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Casts the matrices as autocast would. The experts' own code casts its input to their dtype."""
    matrices = {name: _autocast(getattr(module, name)) for name in names}
    return call_with_overrides(module, matrices, lambda: forward(*args, **kwargs))


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor
