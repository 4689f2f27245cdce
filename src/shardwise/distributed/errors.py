"""Errors that involve other ranks: losing contact with one, and raising one rank's exception on another."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import cloudpickle
import torch.distributed as dist

from shardwise.distributed.nccl import is_local_nccl_error, is_nccl_error
from shardwise.distributed.pickling import unpickle
from shardwise.errors import RankError

SAME_CALLS = "Every rank must make the same calls in the same order, so keep them out of `if is_main():`."
NAMED_RANKS = 8
"""The most ranks that a message lists."""
_GLOO_FAILURES = ("gloo/transport", "Application timeout caused pair closure")
"""gloo raises plain RuntimeErrors, which only their text tells from the model's own."""


def name_ranks(ranks: Sequence[int]) -> str:
    """For a message: "rank 1", or "ranks 1, 2 and 5"."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) > NAMED_RANKS:
        return f"ranks {', '.join(map(str, ranks[:NAMED_RANKS]))} and {len(ranks) - NAMED_RANKS} more"
    return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"


class LostContactError(RankError):
    """A wait for another rank failed."""


def is_lost_contact(error: BaseException) -> bool:
    """Whether the error only says that another rank is gone or late, so that its cause lies elsewhere."""
    if is_nccl_error(error):
        return not is_local_nccl_error(error)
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
    """An exception in a form that can be sent, with the rank that first raised it and its traceback there."""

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
        return cls(rank=rank, summary=f"{type(error).__name__}: {error}", traceback=text, pickled=pickled)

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
