"""The `nccl` backend: what each collective computes, and what it would send."""

import torch  # isort: skip  # The backend needs the types that torch registers.
import _simgpu_backend
from torch.distributed import distributed_c10d

from simgpu.communicator import DTYPES, Communicator
from simgpu.counting import Collective, note_collective

_KINDS = ["broadcast", "reduce", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"]
_REDUCTIONS = {
    "SUM": torch.sum,
    "AVG": torch.mean,
    "MAX": torch.amax,
    "MIN": torch.amin,
    "PRODUCT": torch.prod,
}


def install():
    distributed_c10d.ProcessGroupNCCL, distributed_c10d._NCCL_AVAILABLE = ProcessGroupNCCL, True
    distributed_c10d.Backend.backend_capability["gloo"] = ["cpu"]  # So that gloo refuses device tensors.
    torch.distributed.Logger.set_runtime_stats_and_log = lambda _: None  # DDP's timer needs a CUDA build.
    # torch reads these when a call fails.
    torch._C._nccl_version, torch._C._nccl_version_suffix = lambda: 2 << 32 | 28 << 16, lambda: b""


class ProcessGroupNCCL(_simgpu_backend.PythonBackend):
    class Options:
        """torch sets its attributes."""

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size, Collectives(store, rank, size, options._timeout))


class Collectives(Communicator):
    """The methods that backend/backend.cpp calls."""

    def broadcast(self, tensor, root):
        def transfer(data):
            self._agree("broadcast", data.dtype, len(data), root)
            self.gloo.broadcast(data.view(torch.uint8), root).wait()
            return data

        is_last_in_ring = (self.rank + 1) % self.size == root
        target = None if self.rank == root else tensor
        return self._start("broadcast", tensor, target, transfer, 0 if is_last_in_ring else tensor.nbytes)

    def reduce(self, tensor, op, root):
        reduce = _reduction(op)
        target, wire_bytes = (tensor, 0) if self.rank == root else (None, tensor.nbytes)
        return self._start("reduce", tensor, target, lambda x: reduce(self._gather("reduce", x)), wire_bytes)

    def all_reduce(self, tensor, op):
        reduce = _reduction(op)
        wire_bytes = 2 * tensor.nbytes * (self.size - 1) // self.size
        return self._start(
            "all_reduce", tensor, tensor, lambda data: reduce(self._gather("all_reduce", data)), wire_bytes
        )

    def all_gather(self, whole, chunk):
        self._check_chunk(whole, chunk)
        wire_bytes = whole.nbytes - chunk.nbytes
        return self._start("all_gather", chunk, whole, lambda x: self._gather("all_gather", x), wire_bytes)

    def all_gather_into_list(self, chunks, chunk):
        whole = chunk.new_empty(self.size, *chunk.shape)
        work = self.all_gather(whole, chunk)
        work.wait()
        for target, gathered in zip(chunks, whole, strict=True):
            target.copy_(gathered)
        return work

    def reduce_scatter(self, chunk, whole, op):
        self._check_chunk(whole, chunk)
        reduce, numel = _reduction(op), chunk.numel()

        def transfer(data):
            return reduce(self._gather("reduce_scatter", data).narrow(1, self.rank * numel, numel))

        return self._start("reduce_scatter", whole, chunk, transfer, whole.nbytes - chunk.nbytes)

    def all_to_all(self, target, source, target_rows, source_rows):
        expected, sent = self._split_numels(target, target_rows), self._split_numels(source, source_rows)

        def transfer(data):
            self._agree("all_to_all", data.dtype)
            arriving = self._gather_unchecked(torch.tensor(sent))[:, self.rank].tolist()
            if arriving != expected:
                raise RuntimeError(f"all_to_all sends rank {self.rank} {arriving} elements, not {expected}")
            received = data.new_empty(sum(expected))
            splits = ([numel * data.itemsize for numel in each] for each in (expected, sent))
            self.gloo.alltoall_base(received.view(torch.uint8), data.view(torch.uint8), *splits).wait()
            return received

        wire_bytes = source.nbytes - sent[self.rank] * source.itemsize
        return self._start("all_to_all", source, target, transfer, wire_bytes)

    def barrier(self):
        token = torch.empty(1, device="cuda")
        return self._start("barrier", token, None, lambda data: self._agree("barrier", data.dtype), 0)

    def send(self, tensor, peer):
        def transfer(data):  # gloo's send ends only when it is matched.
            self.gloo.send([torch.tensor([data.nbytes])], peer, 0).wait()
            self.gloo.send([data], peer, 0).wait()

        return self._start("send", tensor, None, transfer, tensor.nbytes)

    def recv(self, tensor, peer):
        def transfer(data):
            sent_bytes = torch.tensor([0])
            self.gloo.recv([sent_bytes], peer, 0).wait()
            if int(sent_bytes) != data.nbytes:
                raise RuntimeError(f"{int(sent_bytes)} bytes were sent, and {data.nbytes} were expected")
            self.gloo.recv([data], peer, 0).wait()
            return data

        return self._start("recv", None, tensor, transfer, 0)

    def _start(self, kind, source, target, transfer, wire_bytes):
        work = self.start(kind, source, target, transfer)
        note_collective(Collective(kind, (target if source is None else source).dtype, self.size, wire_bytes))
        return work

    def _check_chunk(self, whole, chunk):
        if whole.dtype != chunk.dtype or whole.numel() != chunk.numel() * self.size:
            raise ValueError(
                f"{whole.numel()} of {whole.dtype} are not {self.size} times {chunk.numel()} of {chunk.dtype}"
            )

    def _split_numels(self, tensor, rows):
        rows = rows or [len(tensor) // self.size] * self.size
        if len(rows) != self.size or sum(rows) != len(tensor):
            raise RuntimeError(f"Split sizes {rows} do not share {len(tensor)} rows among {self.size} ranks")
        return [count * tensor.shape[1:].numel() for count in rows]

    def _agree(self, kind, dtype, numel=0, root=0):
        """Raises unless all members make the same call. NCCL would hang, or give rubbish."""
        calls = self._gather_unchecked(torch.tensor([_KINDS.index(kind), DTYPES.index(dtype), numel, root]))
        if not calls.eq(calls[0]).all():
            by_rank = [(_KINDS[kind], DTYPES[dtype], *rest) for kind, dtype, *rest in calls.tolist()]
            raise RuntimeError(f"The ranks' collectives differ, as (kind, dtype, numel, root): {by_rank}")

    def _gather(self, kind, data):
        """Every member's data, a row each."""
        self._agree(kind, data.dtype, len(data))
        return self._gather_unchecked(data)

    def _gather_unchecked(self, data):
        rows = data.new_empty(self.size, len(data))
        if len(data):
            self.gloo.allgather([list(rows.view(torch.uint8))], [data.view(torch.uint8)]).wait()
        return rows


def _reduction(op):
    if op.op.name not in _REDUCTIONS:
        raise NotImplementedError(
            f"Simulated NCCL reduces by {', '.join(_REDUCTIONS)}, and not by {op.op.name}"
        )
    return lambda rows: _REDUCTIONS[op.op.name](rows, 0).to(rows.dtype)
