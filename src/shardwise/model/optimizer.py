"""The user's optimizer: checking it, the kinds of its state, and which layouts keep its update."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.data.tree import tensors_in
from shardwise.errors import InputError
from shardwise.spec.layout import axes_except

_SHARDS_PARAMETERS = ("zero", *axes_except("dp", "pp"))
_FUSABLE = (torch.optim.Adam, torch.optim.AdamW)
_SCALARS_BESIDE_STEP = {torch.optim.NAdam: ("mu_product",), torch.optim.ASGD: ("eta", "mu")}


def optimized(optimizer: Optimizer) -> Iterator[Tensor]:
    """The parameters of all its groups."""
    for group in optimizer.param_groups:
        yield from group["params"]


def check_optimizer(optimizer: Any, model: nn.Module) -> None:
    if isinstance(optimizer, list | tuple | dict):
        raise InputError(
            "A trainer takes one optimizer, and several were given. Use one with a parameter group for "
            "each part. Alternating updates, as in a GAN, are not supported."
        )
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise InputError(
            f"{type(optimizer).__name__} needs a closure that it may call many times a step, which is not "
            "supported. Use an optimizer that takes one gradient a step, such as AdamW."
        )
    parameters = list(optimized(optimizer))
    foreign = set(parameters) - set(model.parameters())
    if foreign:
        raise InputError(
            f"{len(foreign)} of the optimizer's {len(parameters)} parameters are not in the model, so it was "
            "built on another model. Build it from model.parameters(); make any other trained tensor "
            "(a loss's temperature) a parameter of the model."
        )
    if not any(parameter.requires_grad for parameter in parameters):
        raise InputError("None of the optimizer's parameters requires a gradient. Unfreeze some first.")


@contextmanager
def fused(optimizer: Optimizer, dtype_of: Callable[[Tensor], torch.dtype]) -> Iterator[None]:
    """Runs Adam's update as one kernel where the user left that open. Only the rounding differs."""
    groups = [
        group
        for group in (optimizer.param_groups if type(optimizer) in _FUSABLE else ())
        if group["fused"] is None
        and group["foreach"] is None
        and not group["differentiable"]
        and all(dtype_of(x) in (torch.float32, torch.float64) for x in group["params"] if x.requires_grad)
    ]
    for group in groups:
        group["fused"] = True
    try:
        yield
    finally:
        for group in groups:
            group["fused"] = None


def scalar_state_keys(optimizer: Optimizer) -> set[str]:
    """The keys of state that is one number for a whole parameter, such as Adam's "step".

    Beside a 0-dim parameter such an entry looks per-element, so the other parameters' state decides.
    """
    known = (keys for kind, keys in _SCALARS_BESIDE_STEP.items() if isinstance(optimizer, kind))
    states = (state for owner, state in optimizer.state.items() if isinstance(owner, Tensor) and owner.ndim)
    seen = (key for state in states for key, x in state.items() if isinstance(x, Tensor) and not x.ndim)
    return {"step"}.union(*known, seen)


def is_per_element(key: str, value: object, shape: Sequence[int], scalar_keys: Container[str]) -> bool:
    """Whether an entry of state has a number for each element of a parameter, and is sharded like it."""
    return isinstance(value, Tensor) and value.shape == tuple(shape) and key not in scalar_keys


def state_bytes(optimizer: Optimizer) -> int:
    """The size of an optimizer's state, without its scalars."""
    return sum(tensor.nbytes for tensor in tensors_in(list(optimizer.state.values())) if tensor.numel() > 1)


def state_device(group: dict[str, Any], key: str, parameter: Tensor) -> torch.device:
    """Where torch's optimizers expect an entry of a parameter's state."""
    on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
    return torch.device("cpu") if on_host else parameter.device


def twin_of(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """A fresh optimizer of the same class on other groups, with none of the hooks."""
    twin = object.__new__(type(optimizer))
    own = vars(optimizer)
    vars(twin).update({key: {} if key.endswith("_hooks") else own[key] for key in own if key != "step"})
    twin.state = defaultdict(dict)
    twin.param_groups = groups
    if isinstance(twin, torch.optim.Adagrad):  # The only one that makes its state when it is built.
        start = twin.defaults["initial_accumulator_value"]
        for group in groups:
            for parameter in group["params"]:
                step = torch.zeros((), device=state_device(group, "step", parameter))
                twin.state[parameter] = {"step": step, "sum": torch.full_like(parameter, start)}
    return twin


def optimizer_refusals(optimizer: Optimizer, device: torch.device) -> dict[str, str]:
    """The layout keys under which this optimizer would update differently, each with the reason.

    It is found by experiment: a matrix is updated beside another, alone, and in two shards.
    """
    name = type(optimizer).__name__
    generator = torch.Generator().manual_seed(0)
    # Initial values and two gradients, for two matrices of different scales.
    first, second = (
        torch.randn(3, 8, 6, generator=generator, device="cpu").to(device) * scale for scale in (1, 5)
    )
    refusals: dict[str, str] = {}
    for group in {repr(_settings(group)): group for group in optimizer.param_groups}.values():
        try:
            together = _updates(optimizer, group, [first, second])[0]
            alone = _updates(optimizer, group, [first])[0]
        except Exception as error:
            why = f"{name} could not be tried on shards of the parameters ({error})"
            return dict.fromkeys(_SHARDS_PARAMETERS, why)
        if not _same(together, alone):
            why = f"{name} looks at all parameters together, so it would update a subset of them differently"
            return dict.fromkeys((*_SHARDS_PARAMETERS, "pp"), why)
        try:
            shards = _updates(optimizer, group, list(first.flatten(1).split([19, 29], dim=1)))
            elementwise = _same(torch.cat(shards), alone.flatten())
        except Exception:  # It takes only matrices.
            elementwise = False
        if not elementwise:
            why = f"{name} looks at each matrix whole, so it would update a shard of one differently"
            refusals |= dict.fromkeys(_SHARDS_PARAMETERS, why)
    return refusals


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    # A warm-up may have set the rate to zero, which would hide every difference.
    kept = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    return kept | ({"lr": 0.1} if "lr" in kept else {})


def _updates(optimizer: Optimizer, group: dict[str, Any], histories: list[Tensor]) -> list[Tensor]:
    """The updates that a fresh twin makes. Each history holds initial values, then two gradients."""
    parameters = [nn.Parameter(history[0].clone()) for history in histories]
    twin = twin_of(optimizer, [_settings(group) | {"params": parameters}])
    for step in (1, 2):
        for parameter, history in zip(parameters, histories, strict=True):
            parameter.grad = history[step].clone()
        twin.step()
    return [parameter.detach() - history[0] for parameter, history in zip(parameters, histories, strict=True)]


def _same(left: Tensor, right: Tensor) -> bool:
    return bool((left - right).norm() <= 1e-4 * right.norm())
