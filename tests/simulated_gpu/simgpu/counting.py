"""Counts of what this process asks of its devices."""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from simgpu import native
from simgpu.traffic import moved_bytes

_NOT_THE_CALLER = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")


@dataclass(frozen=True)
class Collective:
    kind: str
    """all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, reduce, send, recv or barrier."""
    dtype: torch.dtype
    group_size: int
    wire_bytes: int
    """What this rank sends, by the ring algorithm."""


@dataclass
class Counts:
    waits: Counter = field(default_factory=Counter)
    """Times that the host waited for the device, by (cause, "folder/file.py:line")."""
    kernel_bytes_by_line: Counter = field(default_factory=Counter)
    """Read plus written, by (operator, "folder/file.py:line"). Views and collectives move none."""
    kernel_calls: Counter = field(default_factory=Counter)
    collectives: list[Collective] = field(default_factory=list)

    @property
    def kernel_bytes(self):
        """By operator."""
        by_operator = Counter()
        for (operator, _), size_bytes in self.kernel_bytes_by_line.items():
            by_operator[operator] += size_bytes
        return by_operator

    @property
    def wire_bytes(self):
        """By kind of collective."""
        by_kind = Counter()
        for collective in self.collectives:
            by_kind[collective.kind] += collective.wire_bytes
        return by_kind


_active = []
_thread = threading.local()


@contextmanager
def count():
    """Gives the `Counts` of all that this process's threads do inside."""
    _active.append(Counts())
    native.state.on_wait, native.state.after_kernel = _on_wait, _after_kernel
    try:
        yield _active[-1]
    finally:
        _active.pop()
        if not _active:
            native.state.on_wait, native.state.after_kernel = native.OnWait(), native.AfterKernel()


@contextmanager
def uncounted():
    """For the parts of a kernel that is one launch on CUDA."""
    before, _thread.is_uncounted = getattr(_thread, "is_uncounted", False), True
    try:
        yield
    finally:
        _thread.is_uncounted = before


def _counting():
    return [] if getattr(_thread, "is_uncounted", False) else _active


def note_collective(collective):
    for counts in _active:
        counts.collectives.append(collective)


def note_kernel(name, overload, argument_bytes, result_bytes):
    for counts in _counting():
        counts.kernel_calls[name] += 1
        size_bytes = moved_bytes(name, overload, argument_bytes, result_bytes)
        counts.kernel_bytes_by_line[name, _calling_line()] += size_bytes


@native.AfterKernel
def _after_kernel(name, overload, argument_bytes, result_bytes):
    note_kernel(name.decode().removeprefix("aten::"), overload.decode(), argument_bytes, result_bytes)


@native.OnWait
def _on_wait(cause):
    for counts in _counting():
        counts.waits[cause.decode().removeprefix("aten::"), _calling_line()] += 1


def _calling_line():
    """The innermost line outside torch. Where autograd's own thread has none, the node that it is running."""
    frame = sys._getframe()
    while frame:
        path, function = frame.f_code.co_filename, frame.f_code.co_name
        if not (path.startswith(_NOT_THE_CALLER) or "contextlib" in path or function == "__torch_function__"):
            return f"{'/'.join(Path(path).parts[-2:])}:{frame.f_lineno}"
        frame = frame.f_back
    node = torch._C._current_autograd_node()
    return "autograd thread" if node is None else node.name()
