"""`empty_weights`: building a model on the meta device, and replaying its constructors' writes later.

Much of a model's initialisation is not in `reset_parameters`: a constructor calls
`nn.init.zeros_(self.head.weight)`, or loops over its layers. So writes to meta parameters are recorded.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.data.tree import map_tensors, tensors_in
from shardwise.integrations.transformers.models import is_transformers_module

_WRITES = "_shardwise_writes"
_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_NOT_WRITES = ("requires_grad_", "detach_", "share_memory_")
RESETS = ("reset_parameters", "_reset_parameters")
KEPT_BYTES = 64 * 2**20
"""The most that is remembered of parameters that have no initialiser, and again of values written in."""

_KEPT = "_shardwise_constructed"
_MAKER = "_shardwise_maker"

is_building = ContextVar("is_building", default=False)


class Write(NamedTuple):
    """An in-place call on a meta tensor, to be repeated on a real one."""

    func: Callable[..., Any]
    view: tuple[Any, Any, Any]
    """The sizes, strides and offset of the part that it writes."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Writes = list[Write | None]
"""None stands for values that cannot be made again."""


class _RecordWrites(TorchFunctionMode):
    """Records writes on the meta storage, which a parameter shares with its views and its `.data`."""

    def __init__(self, room_bytes: int) -> None:
        super().__init__()
        self._room_bytes = room_bytes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if type(target) not in (Tensor, nn.Parameter) or not target.is_meta or target.is_sparse:
            return func(*args, **kwargs)
        writes, name = _writes_on_storage(target), getattr(func, "__name__", "")
        if isinstance(target, nn.Parameter):
            setattr(target, _WRITES, writes)  # `model.half()` will give it another storage.
        result = func(*args, **kwargs)
        if name in _OPERATORS or (name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITES):
            # In torch 2.11 this one runs on meta tensors, and copies in a result that has no values.
            if (call := _asking_initialiser()) and call[0] is nn.init.orthogonal_:
                self._record(call[0], target, (), call[1])
            else:
                self._record(func, target, args[1:], kwargs)
        elif func == Tensor.is_meta.__get__ and (call := _asking_initialiser()):  # type: ignore[attr-defined]
            self._record(call[0], target, (), call[1])
        elif func == Tensor.data.__set__:  # type: ignore[attr-defined]
            setattr(target, _WRITES, _writes_on_storage(target))
        elif name in ("clone", "to") and result.is_meta and result.stride() == target.stride():
            setattr(result.untyped_storage(), _WRITES, writes if result is target else list(writes))
        return result

    def _record(self, func: Any, target: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kwargs = {key: value for key, value in kwargs.items() if key not in ("tensor", "generator")}
        given, write = tensors_in((args, kwargs)), None
        given_bytes = sum(tensor.nbytes for tensor in given)
        if given_bytes <= self._room_bytes and not any(tensor.is_meta for tensor in given):
            self._room_bytes -= given_bytes
            kept = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), (args, kwargs))
            write = Write(func, (target.shape, target.stride(), target.storage_offset()), *kept)
        _writes_on_storage(target).append(write)


def writes_of(parameter: Tensor) -> Writes:
    """What constructors wrote into a parameter under `empty_weights`, in order."""
    return list(getattr(parameter, _WRITES, None) or getattr(parameter.untyped_storage(), _WRITES, ()))


def replay(writes: Writes, blank: Tensor) -> Tensor | None:
    """Repeats writes on a contiguous tensor of NaN. None if that leaves some of it unset."""
    with torch.no_grad():
        for write in writes:
            if write is None:
                blank.fill_(torch.nan)
            else:
                write.func(blank.as_strided(*write.view), *write.args, **write.kwargs)
    return None if blank.isnan().any() else blank


def _writes_on_storage(tensor: Tensor) -> Writes:
    writes: Writes = vars(tensor.untyped_storage()).setdefault(_WRITES, [])
    return writes


def _asking_initialiser() -> tuple[Callable[..., Any], dict[str, Any]] | None:
    """The `nn.init` function that is calling torch now, with its arguments.

    `trunc_normal_` and `orthogonal_` leave a meta tensor alone, so only their `is_meta` test shows the call.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name in (_asking_initialiser.__name__, "__torch_function__"):
        frame = frame.f_back
    if frame is None or frame.f_globals is not vars(nn.init):
        return None
    names, _, _, values = inspect.getargvalues(frame)
    return getattr(nn.init, frame.f_code.co_name), {name: values[name] for name in names}


@contextmanager
def empty_weights() -> Iterator[None]:
    """Modules built inside get their parameters on the meta device. Their buffers are real.

    A `Trainer` then fills each rank's shard, from `init_from` or from the modules' initialisers.
    """
    stand_ins = WeakIdKeyDictionary()  # A parameter that is given to two modules stays one.
    # Only a constructor knows the values of `nn.Parameter(torch.ones(n))`, so those stay real for now.
    spared: set[nn.Parameter] = set()
    room_bytes = KEPT_BYTES

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        nonlocal room_bytes
        if parameter.is_meta or nn.parameter.is_lazy(parameter) or parameter in spared:
            return parameter
        if parameter not in stand_ins:
            if _may_lack_initialiser(module, parameter) and room_bytes >= parameter.nbytes:
                room_bytes -= parameter.nbytes
                spared.add(parameter)
                return parameter
            stand_ins[parameter] = _on_meta(parameter)
            setattr(stand_ins[parameter], _MAKER, type(module).__name__)
        return stand_ins[parameter]

    token = is_building.set(True)
    try:
        with register_module_parameter_registration_hook(to_meta), _MetaIfTooBig(), _RecordWrites(KEPT_BYTES):
            yield
    finally:
        is_building.reset(token)
    for parameter in spared:
        stand_in = _on_meta(parameter)
        setattr(stand_in, _KEPT, parameter.data)
        with suppress(RuntimeError):  # Something holds a view of it, so it stays real.
            torch.utils.swap_tensors(parameter, stand_in)


class _MetaIfTooBig(TorchFunctionMode):
    """Puts on the meta device a `torch.empty` that the system refuses to allocate.

    A layer allocates a parameter before it registers it. Untouched memory is free, up to some size.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if func is not torch.empty or "allocate" not in str(error):
                raise
            return func(*args, **(kwargs or {}) | {"device": "meta"})


def constructed_value(parameter: Tensor) -> Tensor | None:
    """What a parameter held when its model was built, if that is known."""
    value = getattr(parameter, _KEPT, None) if parameter.is_meta else parameter.detach()
    return None if value is None or value.is_meta else value


def was_made_by(parameter: Tensor, module: nn.Module) -> bool:
    """Whether a module created this parameter, rather than being tied to it later."""
    return getattr(parameter, _MAKER, None) == type(module).__name__


def _may_lack_initialiser(module: nn.Module, parameter: Tensor) -> bool:
    if is_transformers_module(module):
        return parameter.ndim < 2
    return not any(hasattr(type(module), reset) for reset in RESETS)


def _on_meta(parameter: nn.Parameter) -> nn.Parameter:
    stand_in = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
    vars(stand_in).update(vars(parameter))
    return stand_in
