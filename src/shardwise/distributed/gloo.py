"""Collectives for CPU tensors, made of gloo's point-to-point sends.

gloo's own reduce-scatter and all-gather copy the whole tensor and move more than they need to.
These work in place, and each rank sends and receives the least that is possible.
"""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._torch_compat import is_open
from shardwise.distributed.work import Work

PIECE_BYTES = 2**20
"""A sum arrives in pieces of this size, which are added while they are still in the cache."""
PIECES_IN_FLIGHT = 4
SMALL_BYTES = 2**18
"""Up to this much is received whole and added in `wait`, which saves the hand-over to a thread."""

_MESSAGE_TAG = 0
_COLLECTIVE_TAGS = range(1, 2**30)


class GlooCollectives:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._index, self._size = group.rank(), group.size()
        # Each rank starts with its next neighbour, so that no rank is everyone's first.
        self._peers = [(self._index + offset) % self._size for offset in range(1, self._size)]
        self._calls = itertools.count()
        self._jobs: queue.SimpleQueue[tuple[Callable[[Tensor], None], Future[None]] | None] | None = None

    def send(self, tensor: Tensor, index: int) -> Work:
        return Work(self._send(tensor, index, _MESSAGE_TAG))

    def recv(self, tensor: Tensor, index: int) -> Work:
        return Work(self._receive(tensor, index, _MESSAGE_TAG))

    def broadcast(self, tensor: Tensor, source_index: int) -> Work:
        options = dist.BroadcastOptions()
        options.rootRank = source_index
        return Work(self._group.broadcast([_bytes_of(tensor)], options).wait)

    def all_gather(self, flat: Tensor) -> Work:
        return self._gather(self._chunks(flat), self._next_tag())

    def reduce_scatter(self, flat: Tensor) -> Work:
        chunks, tag = self._chunks(flat), self._next_tag()
        if flat.nbytes <= SMALL_BYTES:
            return self._sum_whole(chunks, tag)
        return self._in_background(lambda staging: self._sum_in_pieces(chunks, tag, staging))

    def all_reduce(self, tensor: Tensor) -> Work:
        tag = self._next_tag()
        if tensor.nbytes * len(self._peers) <= SMALL_BYTES:
            return self._sum_whole([tensor.data] * self._size, tag)
        chunks = self._chunks(tensor)

        def sum_and_gather(staging: Tensor) -> None:
            self._sum_in_pieces(chunks, tag, staging)
            self._gather(chunks, tag).wait()

        return self._in_background(sum_and_gather)

    def close(self, *, failed: bool) -> None:
        """gloo has no abort, and freeing a group waits for its collectives. So a failed one is left open."""
        if self._jobs is not None:
            self._jobs.put(None)
        if not failed and is_open(self._group):
            dist.destroy_process_group(self._group)

    def _gather(self, chunks: Sequence[Tensor], tag: int) -> Work:
        receives = [self._receive(chunks[peer], peer, tag) for peer in reversed(self._peers)]
        return Work(*receives, *(self._send(chunks[self._index], peer, tag) for peer in self._peers))

    def _sum_whole(self, chunks: Sequence[Tensor], tag: int) -> Work:
        """Sends each peer its chunk. Adds in rank order, so that all who sum one chunk get the same bits."""
        mine = chunks[self._index]
        terms = [mine if index == self._index else torch.empty_like(mine) for index in range(self._size)]

        def add() -> None:
            with torch.inference_mode():
                total = terms[0]
                for term in terms[1:-1]:
                    total.add_(term)
                torch.add(total, terms[-1], out=mine)

        receives = [self._receive(terms[peer], peer, tag) for peer in self._peers]
        return Work(*receives, *(self._send(chunks[peer], peer, tag) for peer in self._peers), add)

    def _sum_in_pieces(self, chunks: Sequence[Tensor], tag: int, staging: Tensor) -> None:
        length = PIECE_BYTES // chunks[0].element_size()
        sends = [self._send(piece, peer, tag) for peer in self._peers for piece in chunks[peer].split(length)]
        slots = itertools.cycle(staging.view(chunks[0].dtype).split(length))
        arriving: deque[tuple[Callable[[], object], Tensor, Tensor]] = deque()

        def add_oldest() -> None:
            wait, term, total = arriving.popleft()
            wait()
            total.add_(term)

        for total, peer in itertools.product(chunks[self._index].split(length), reversed(self._peers)):
            if len(arriving) == PIECES_IN_FLIGHT:
                add_oldest()
            term = next(slots)[: len(total)]
            arriving.append((self._receive(term, peer, tag), term, total))
        while arriving:
            add_oldest()
        Work(*sends).wait()

    def _in_background(self, job: Callable[[Tensor], None]) -> Work:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            # Not an executor: Python joins those at exit, and a failed rank must not wait for its peers.
            threading.Thread(target=_serve, args=(self._jobs,), name="shardwise-sum", daemon=True).start()
        done: Future[None] = Future()
        self._jobs.put((job, done))
        return Work(done.result)

    def _chunks(self, tensor: Tensor) -> Sequence[Tensor]:
        # `.data` keeps these writes from autograd's version counter, as the native collectives do.
        return tensor.data.view(-1).tensor_split(self._size)

    def _next_tag(self) -> int:
        """A tag for each call lets several be in flight, from two threads, with no message mistaken."""
        return _COLLECTIVE_TAGS[next(self._calls) % len(_COLLECTIVE_TAGS)]

    def _send(self, tensor: Tensor, index: int, tag: int) -> Callable[[], object]:
        return self._group.send([tensor], index, tag).wait

    def _receive(self, tensor: Tensor, index: int, tag: int) -> Callable[[], object]:
        return self._group.recv([tensor], index, tag).wait


@torch.inference_mode()
def _serve(jobs: "queue.SimpleQueue[tuple[Callable[[Tensor], None], Future[None]] | None]") -> None:
    staging = torch.empty(PIECES_IN_FLIGHT * PIECE_BYTES, dtype=torch.uint8, device="cpu")
    while (entry := jobs.get()) is not None:
        job, done = entry
        try:
            job(staging)
        except Exception as error:
            done.set_exception(error)
        else:
            del entry, job  # The caller may count on its tensor being freed once it has waited.
            done.set_result(None)


def _bytes_of(tensor: Tensor) -> Tensor:
    """gloo's broadcast knows only some dtypes."""
    return tensor.data.view(-1).view(torch.uint8)
