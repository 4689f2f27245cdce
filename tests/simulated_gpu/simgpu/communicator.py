"""NCCL's order of events: one queue a communicator, and results that land only when they are waited for."""

import ctypes
import itertools
import os
import queue
import threading
import weakref
from collections import deque
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from simgpu import native

DTYPES = [torch.uint8, torch.int8, torch.bool, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]

_SENDS_BLOCK = os.environ.get("SIM_SENDS_BLOCK") == "1"
_REPORTS_RACES = os.environ.get("SIM_BLIND") != "1"

_communicators = weakref.WeakSet()
_flight_ids = itertools.count()
_unmatched_sends = []
_failures = []


def open_communicators():
    """How many communicators this process has used and not closed. On a real GPU, each holds memory."""
    return sum(communicator.gloo is not None for communicator in list(_communicators))


@contextmanager
def failing_collectives(error):
    """Inside, each NCCL call of this process raises `error`."""
    _failures.append(error)
    try:
        yield
    finally:
        _failures.pop()


def finish_all_collectives():
    for communicator in list(_communicators):
        communicator.land_through(lambda work: True)


class Access(NamedTuple):
    """A span of device memory that a collective reads or writes."""

    address: int
    size_bytes: int
    is_write: bool

    def conflicts_with(self, other):
        end = min(self.address + self.size_bytes, other.address + other.size_bytes)
        return max(self.address, other.address) < end and (self.is_write or other.is_write)


class Work:
    """One call. From its start until it lands, no kernel may write its source or touch its target."""

    def __init__(self, communicator, kind, source, target, accesses):
        self.outcome = Future()
        self._communicator, self._source, self._target = communicator, source, target
        self._accesses = {next(_flight_ids): access for access in accesses if access.size_bytes}
        if _REPORTS_RACES:
            for flight_id, access in self._accesses.items():
                native.library.simgpu_begin_flight(flight_id, *access, kind.encode())

    def conflicts_with(self, accesses):
        return any(mine.conflicts_with(other) for mine in self._accesses.values() for other in accesses)

    def wait(self):
        self._communicator.land_through(lambda work: work is self)

    def result(self):
        targets = [] if self._target is None else [self._target]
        self.wait()
        return targets

    def land(self):
        try:
            data = self.outcome.result()
            if self._target is not None:
                ctypes.memmove(native.host_address(self._target), data.data_ptr(), self._target.nbytes)
        finally:
            self.release()

    def release(self):
        for flight_id in self._accesses:
            native.library.simgpu_end_flight(flight_id)
        self._source = self._target = self.outcome = None


class Communicator:
    """Runs calls in order on a thread of its own, which moves host copies of their data over gloo."""

    def __init__(self, store, rank, size, timeout):
        self.rank, self.size, self.gloo = rank, size, None
        self._store, self._timeout = store, timeout
        self._in_flight, self._lock = deque(), threading.RLock()
        self._queue, self._thread = queue.SimpleQueue(), None
        _communicators.add(self)

    def start(self, kind, source, target, transfer):
        """`transfer(data)` turns a flat host copy of `source` into one of `target`. Either may be None."""
        if _failures:
            raise _failures[-1]
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
            tensors = [tensor for tensor in (source, target) if tensor is not None]
            for tensor in tensors:
                _check(tensor)
            data = torch.empty(tensors[0].numel(), dtype=tensors[0].dtype, device="cpu")
            accesses = self._accesses(kind, source, target)
            self._connect()
            self._order_after_others(kind, accesses)
            if source is not None:
                ctypes.memmove(data.data_ptr(), native.host_address(source), source.nbytes)
        work = Work(self, kind, source, target, accesses)
        if kind == "send" and _SENDS_BLOCK:
            _unmatched_sends.append(work.outcome)
            native.state.before_kernel = _await_sends
        self._in_flight.append(work)
        self._queue.put((work.outcome, transfer, data))
        return work

    def land_through(self, is_wanted):
        """Lands the last wanted call, and so all before it."""
        with self._lock:
            wanted = [index for index, work in enumerate(list(self._in_flight)) if is_wanted(work)]
            for _ in range(max(wanted, default=-1) + 1):
                self._in_flight.popleft().land()

    def abort(self):
        while self._in_flight:
            self._in_flight.popleft().release()
        self._queue.put(None)
        _communicators.discard(self)

    def shutdown(self):
        self.land_through(lambda work: True)
        self.abort()
        if self._thread is not None:  # A daemon thread that frees a gloo group while Python exits aborts it.
            self._thread.join()
            self.gloo = None

    def _connect(self):
        """As in NCCL, the first call connects, and blocks until every member makes one."""
        if self._thread is None:
            self.gloo = dist.ProcessGroupGloo(self._store, self.rank, self.size, self._timeout)
            self._thread = threading.Thread(target=self._serve, daemon=True)
            self._thread.start()

    def _serve(self):
        while call := self._queue.get():
            outcome, transfer, data = call
            try:
                outcome.set_result(transfer(data))
            except Exception as error:
                outcome.set_exception(error)
            del call, outcome, transfer, data

    def _accesses(self, kind, source, target):
        reads = [] if source is None else [Access(native.host_address(source), source.nbytes, False)]
        if target is None:
            return reads
        start, end = native.host_address(target), native.host_address(target) + target.nbytes
        if kind == "all_gather" and reads[0].address == start + self.rank * source.nbytes:
            own_end = reads[0].address + source.nbytes  # In place, NCCL leaves this rank's chunk as it is.
            return [
                *reads,
                Access(start, self.rank * source.nbytes, True),
                Access(own_end, end - own_end, True),
            ]
        return [*reads, Access(start, target.nbytes, True)]

    def _order_after_others(self, kind, accesses):
        """A communicator is one stream, so a call sees its earlier calls' results, but not another's."""
        self.land_through(lambda work: work.conflicts_with(accesses))
        for other in list(_communicators):
            if other is not self and any(work.conflicts_with(accesses) for work in list(other._in_flight)):
                raise RuntimeError(
                    f"Simulated GPU race: {kind} uses memory that another communicator is using"
                )


def _check(tensor):
    if not tensor.is_cuda or tensor.is_sparse:
        raise ValueError("Tensors must be CUDA and dense")
    if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
        raise ValueError("Tensors must be contiguous")
    if tensor.dtype not in DTYPES:
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
    if tensor.device.index != native.current_device():
        raise RuntimeError(f"A collective on {tensor.device}, from a thread whose current device is another")


@native.BeforeKernel
def _await_sends():
    while _unmatched_sends:
        _unmatched_sends.pop().exception()
    native.state.before_kernel = native.BeforeKernel()
