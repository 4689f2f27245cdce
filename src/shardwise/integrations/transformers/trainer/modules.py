"""The modules that the host holds beside its model: a reference model, a teacher, a loss with weights."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from shardwise.errors import InputError


class _WithLossWeights(nn.ModuleDict):
    """The host's model, and the other modules that its optimizer updates."""


def held_modules(host: Any) -> dict[str, nn.Module]:
    """By name, all that the host's attributes lead to, but for the model and what is in it."""
    found: dict[str, nn.Module] = {}
    pending = [(name, value) for name, value in vars(host).items() if isinstance(value, nn.Module)]
    if isinstance(losses := vars(host).get("loss"), dict):
        pending += [(f"loss.{name}", each) for name, each in losses.items()]
    for name, module in pending:
        if module is not host.model and module not in found.values():
            found[name] = module
            if not hasattr(module, "save_pretrained"):
                pending += [(f"{name}.{key}", child) for key, child in module.named_children()]
    return found


def engine_modules(host: Any, optimizer: Any) -> tuple[nn.Module, list[nn.Module]]:
    """The engine's `model` and its `frozen` modules."""
    own = set(host.model.parameters())
    optimized = {x for group in optimizer.param_groups for x in group["params"]} - own
    others = dict(_apart(held_modules(host), own))
    trained = {name.replace(".", "_"): x for name, x in others.items() if optimized & set(x.parameters())}
    if trained and host.args.max_grad_norm > 0:
        raise InputError(
            f"{next(iter(trained))} has trained weights outside the model. The stock trainer clips only the "
            "model's gradients, and shardwise clips all together. Set max_grad_norm=0."
        )
    # The engine keeps these in eval mode, which TRL's reference model is meant to be in.
    frozen = [x for name, x in others.items() if name == "ref_model" or not x.training]
    model = _WithLossWeights({"model": host.model, **trained}) if trained else host.model
    return model, [x for x in frozen if x not in trained.values()]


def host_model(model: nn.Module) -> nn.Module:
    """The inverse of `engine_modules`."""
    return model["model"] if isinstance(model, _WithLossWeights) else model


def _apart(modules: dict[str, nn.Module], taken: set[nn.Parameter]) -> Iterator[tuple[str, nn.Module]]:
    """The outermost that have parameters, none of which is taken."""
    taken = set(taken)
    for name, module in modules.items():
        if (parameters := set(module.parameters())) and taken.isdisjoint(parameters):
            taken |= parameters
            yield name, module
