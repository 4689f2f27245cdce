"""Choosing the submodules between which a cut may fall."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from shardwise.model.buffers import persistent_buffers

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `nn.DataParallel`, DDP or `torch.compile`."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def find_units(model: nn.Module) -> dict[str, nn.Module]:
    """Repeated blocks, and the other stateful modules around them, by name."""
    total_items = _items(model)
    units: dict[nn.Module, str] = {}
    for name, module in _units_below(model, "", total_items):
        units.setdefault(module, name)
    return {name: module for module, name in units.items()} or {"": model}


def signature(module: nn.Module) -> object:
    """Equal for modules that are built alike."""
    layers = tuple((type(layer), layer.extra_repr(), layer.training) for layer in module.modules())
    parameters = tuple(
        (parameter.shape, parameter.dtype, parameter.requires_grad) for parameter in module.parameters()
    )
    return layers, parameters


def _units_below(parent: nn.Module, prefix: str, total_items: int) -> Iterator[tuple[str, nn.Module]]:
    members = {name: child for name, child in parent.named_children() if _has_state(child)}
    builds = Counter(_build(child) for child in members.values())
    classes = Counter(type(child) for child in members.values())
    for name, child in members.items():
        if not _is_callable(child):
            opened = True
        elif not is_composite(child) or (builds[_build(child)] > 1 and _is_block(child, parent)):
            opened = False
        else:
            dominant = classes[type(child)] == 1 and 2 * _items(child) > total_items
            opened = dominant or _holds_stack(child)
        if opened:
            yield from _units_below(child, f"{prefix}{name}.", total_items)
        else:
            yield prefix + name, child


def _is_block(twin: nn.Module, parent: nn.Module) -> bool:
    """Twins in a list are blocks. Twin towers are opened, to reach the blocks inside them."""
    return isinstance(parent, _CONTAINERS) or not _holds_stack(twin)


def _holds_stack(module: nn.Module) -> bool:
    for container in module.modules():
        if isinstance(container, nn.Sequential | nn.ModuleList):
            classes = Counter(type(child) for child in container.children() if _has_state(child))
            if any(count > 1 for count in classes.values()):
                return True
    return False


def is_composite(module: nn.Module) -> bool:
    """Whether it is made of layers. An adapter around one layer, which lends out its `weight`, is not."""
    is_layer = hasattr(type(module), "weight") or isinstance(module, nn.MultiheadAttention)
    return not is_layer and any(_has_state(child) for child in module.children())


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _has_state(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None or bool(persistent_buffers(module))


def _build(module: nn.Module) -> object:
    return type(module), tuple(parameter.shape for parameter in module.parameters())


def _items(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
