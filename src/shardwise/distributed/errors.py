"""Errors that involve other ranks: losing one, and carrying an exception or a pickle between them."""

import io
import pickle
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import cloudpickle
import torch
import torch.distributed as dist

from shardwise._torch_compat import PICKLED_STORAGE
from shardwise.distributed.nccl import is_nccl_error, is_nccls_own_fault
from shardwise.errors import RankError

SAME_CALLS = "Every rank must make the same calls in the same order, so keep them out of `if is_main():`."
NAMED_RANKS = 8
"""The most ranks that a message lists."""
_GLOO_FAILURES = ("gloo/transport", "Application timeout caused pair closure")
"""gloo raises plain RuntimeErrors, which only their text tells from the model's own."""


def name_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) > NAMED_RANKS:
        return f"ranks {', '.join(map(str, ranks[:NAMED_RANKS]))} and {len(ranks) - NAMED_RANKS} more"
    return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"


class OwnDeviceUnpickler(pickle.Unpickler):
    """Puts CUDA tensors on this process's GPU. torch would start a context on the sender's."""

    def find_class(self, module: str, name: str) -> Any:
        return _load_storage if (module, name) == PICKLED_STORAGE else super().find_class(module, name)


def unpickle(data: bytes | bytearray) -> Any:
    return OwnDeviceUnpickler(io.BytesIO(data)).load()


def _load_storage(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location=_place, weights_only=False)  # type: ignore[arg-type]


def _place(storage: torch.UntypedStorage, location: str) -> Any:
    return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage


class LostContactError(RankError):
    """A wait for another rank failed."""


def is_lost_contact(error: BaseException) -> bool:
    if is_nccl_error(error):
        return not is_nccls_own_fault(error)
    if isinstance(error, LostContactError | dist.DistError):
        return True
    return isinstance(error, RuntimeError) and any(mark in str(error) for mark in _GLOO_FAILURES)


class RemoteTraceback(Exception):
    """Set as the cause of an error that was first raised on another rank."""

    def __init__(self, rank: int, text: str) -> None:
        super().__init__(rank, text)
        self.rank, self.text = rank, text

    def __str__(self) -> str:
        return f"first raised on rank {self.rank}:\n{self.text.rstrip()}"


@dataclass(frozen=True)
class PackedError:
    """An exception, with the rank and the traceback that it first had."""

    rank: int
    summary: str
    traceback: str
    pickled: bytes | None

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "PackedError":
        text = "".join(traceback.format_exception(error))
        if isinstance(error.__cause__, RemoteTraceback):
            rank, text = error.__cause__.rank, error.__cause__.text
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = None
        return cls(rank, f"{type(error).__name__}: {error}", text, pickled)

    def unpack(self) -> BaseException:
        """The same class and message, or a RankError that quotes them where pickling cannot rebuild them."""
        try:
            error = unpickle(self.pickled or b"")
        except Exception:
            error = None
        if isinstance(error, BaseException):
            return error
        return RankError(f"Rank {self.rank} raised {self.summary}")

    def throw(self) -> NoReturn:
        raise self.unpack() from RemoteTraceback(self.rank, self.traceback)
