"""Choosing a model's *units*: the submodules that FSDP gathers, that are recomputed, and that stages hold.

In a transformer they are the embedding, each block, the last norm and the head.
"""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from shardwise._torch_compat import compiled_module
from shardwise.model.buffers import persistent_buffers

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `nn.DataParallel`, DDP or `torch.compile`."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif (inner := compiled_module(model)) is not None:
            model = inner
        else:
            return model


def find_units(model: nn.Module) -> dict[str, nn.Module]:
    """Repeated blocks, and the other stateful modules around them, by name."""
    total_numel = _numel(model)
    units: dict[nn.Module, str] = {}
    for name, module in _units_below(model, "", total_numel):
        units.setdefault(module, name)
    return {name: module for module, name in units.items()} or {"": model}


def signature(module: nn.Module) -> object:
    """A key that is equal for modules that are built alike."""
    layers = tuple((type(layer), layer.extra_repr(), layer.training) for layer in module.modules())
    parameters = tuple(
        (parameter.shape, parameter.dtype, parameter.requires_grad) for parameter in module.parameters()
    )
    return layers, parameters


def _units_below(parent: nn.Module, prefix: str, total_numel: int) -> Iterator[tuple[str, nn.Module]]:
    members = {name: child for name, child in parent.named_children() if _has_state(child)}
    alike = Counter(_class_and_shapes(child) for child in members.values())
    classes = Counter(type(child) for child in members.values())
    for name, child in members.items():
        if not _is_callable(child):
            opened = True
        elif not is_composite(child) or (alike[_class_and_shapes(child)] > 1 and _is_block(child, parent)):
            opened = False
        else:
            dominant = classes[type(child)] == 1 and 2 * _numel(child) > total_numel
            opened = dominant or _holds_stack(child)
        if opened:
            yield from _units_below(child, f"{prefix}{name}.", total_numel)
        else:
            yield prefix + name, child


def _is_block(twin: nn.Module, parent: nn.Module) -> bool:
    """Whether a module that has a twin is a block. Twin towers are opened, to reach their blocks."""
    return isinstance(parent, _CONTAINERS) or not _holds_stack(twin)


def _holds_stack(module: nn.Module) -> bool:
    """Whether it contains a list of several layers of one class."""
    for container in module.modules():
        if isinstance(container, nn.Sequential | nn.ModuleList):
            classes = Counter(type(child) for child in container.children() if _has_state(child))
            if any(count > 1 for count in classes.values()):
                return True
    return False


def is_composite(module: nn.Module) -> bool:
    """Whether it is made of layers. An adapter around one layer, which exposes its `weight`, is not."""
    is_layer = hasattr(type(module), "weight") or isinstance(module, nn.MultiheadAttention)
    return not is_layer and any(_has_state(child) for child in module.children())


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _has_state(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None or bool(persistent_buffers(module))


def _class_and_shapes(module: nn.Module) -> object:
    return type(module), tuple(parameter.shape for parameter in module.parameters())


def _numel(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
