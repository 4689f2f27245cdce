"""`Writes`: copy on write for every tensor that some code did not make itself."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._torch_compat import (
    DispatchMode,
    is_view,
    storage_key,
    unobserved,
    written_arguments,
    written_statistics,
)
from shardwise.data.tree import tensors_in
from shardwise.model.patching import set_data

Target = Tensor | UntypedStorage


class _Before(NamedTuple):
    data: Tensor
    requires_grad: bool


class Writes:
    """What tensors held before they were written in place, or given other data. Copies are on the host.

    It works on storages, so a write through a view or through `.data` counts. One by a kernel that is no
    operator does not.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        """`tensors` get their data and their `requires_grad` back even if nothing is being watched."""
        self._copies = WeakIdKeyDictionary()  # Storage -> its bytes before the first write
        self._dtypes = WeakIdKeyDictionary()  # Storage -> the dtype that it was written in
        self._before = WeakIdKeyDictionary()  # Tensor -> _Before
        self._made: set[int | None] = set()
        for tensor in tensors:
            self.keep(tensor)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _InPlace(self), _NewData(self):
            yield

    @property
    def targets(self) -> list[Target]:
        """The storages that have been written, and the tensors that may have been given other data."""
        return [*self._copies, *self._before]

    def tensors(self) -> list[Tensor]:
        """All that has been written, in order. A write in place is given as its whole storage."""
        with unobserved():
            whole = [_as_bytes(storage).view(dtype) for storage, dtype in self._dtypes.items()]
            return whole + [x for x, was in self._before.items() if storage_key(x) != storage_key(was.data)]

    def has_written(self, tensor: Tensor) -> bool:
        """Whether it was written in place, or given other data."""
        with unobserved():
            data = self._before[tensor].data if tensor in self._before else tensor
            if storage_key(data) is not None and data.untyped_storage() in self._copies:
                return True
            return storage_key(data) != storage_key(tensor)

    def keep(self, target: Target) -> None:
        """Notes what `target` holds before its first change."""
        with unobserved():
            if isinstance(target, Tensor):
                self._before.setdefault(target, _Before(target.data, target.requires_grad))
            elif target not in self._copies:
                self._copies[target] = _as_bytes(target).to("cpu", copy=True)

    def restore(self) -> None:
        with unobserved(), torch.no_grad():
            for storage, copy in self._copies.items():
                if storage.nbytes() < len(copy):
                    storage.resize_(len(copy))
                _as_bytes(storage)[: len(copy)].copy_(copy)
            for tensor, (data, requires_grad) in self._before.items():
                if not (tensor.is_leaf or requires_grad or is_view(tensor)):
                    tensor.detach_()
                if _place(tensor) != _place(data):
                    set_data(tensor, data)
                if tensor.is_leaf:
                    tensor.requires_grad_(requires_grad)

    def before_change(self, tensor: Tensor, *, in_place: bool) -> None:
        with unobserved():
            key = storage_key(tensor)
            if key is None or key in self._made:
                return
            self.keep(tensor)
            if in_place:
                self.keep(storage := tensor.untyped_storage())
                self._dtypes[storage] = torch.uint8 if storage.nbytes() % tensor.itemsize else tensor.dtype

    def note_made(self, results: list[Tensor], arguments: list[Tensor]) -> None:
        with unobserved():
            self._made |= set(map(storage_key, results)).difference(map(storage_key, arguments))


class _InPlace(DispatchMode):
    def __init__(self, writes: Writes) -> None:
        super().__init__()
        self._writes = writes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = written_arguments(func, args, kwargs) + written_statistics(func, args, kwargs)
        for tensor in tensors_in(written) if written else ():
            self._writes.before_change(tensor, in_place=torch.Tag.inplace_view not in func.tags)
        result = func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default:  # What `torch.tensor` made.
            self._writes.note_made([result], [])
        elif not func.is_view:
            self._writes.note_made(tensors_in(result), tensors_in([*args, *kwargs.values()]))
        return result


class _NewData(TorchFunctionMode):
    def __init__(self, writes: Writes) -> None:
        super().__init__()
        self._writes = writes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self._writes.before_change(args[0], in_place=False)
        return func(*args, **(kwargs or {}))


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _place(tensor: Tensor) -> object:
    key = storage_key(tensor)
    return key and (key, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
