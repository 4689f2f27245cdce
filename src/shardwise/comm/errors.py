"""Errors that involve other ranks: losing one, and carrying an exception from one to another."""

import traceback
from dataclasses import dataclass
from typing import NoReturn

import cloudpickle
import torch.distributed as dist

from shardwise.comm import unpickling
from shardwise.comm.nccl_errors import is_nccl_error, is_nccls_own_fault
from shardwise.errors import RankError

_GLOO_FAILURES = ("gloo/transport", "Application timeout caused pair closure")
"""gloo raises plain RuntimeErrors, which only their text tells from the model's own."""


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
            error = unpickling.loads(self.pickled or b"")
        except Exception:
            error = None
        if isinstance(error, BaseException):
            return error
        return RankError(f"Rank {self.rank} raised {self.summary}")

    def throw(self) -> NoReturn:
        raise self.unpack() from RemoteTraceback(self.rank, self.traceback)
