"""Why a job ended early: each failing rank's report, and which of several causes came first. No torch."""

import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from shardwise.distributed.errors import PackedError, RemoteTraceback, is_lost_contact
from shardwise.distributed.watchdog import users_line
from shardwise.errors import InputError, NoFitError, RankError, ShardwiseError

FAILED = 1
BAD_INPUT = 2
_SIGNALLED = 128
_OWN_FRAMES = tuple(str(Path(__file__).parents[1] / name) + os.sep for name in ("cli", "launch", "tools"))


@dataclass(frozen=True)
class Cause:
    message: str
    """Empty where the script chose its exit status, and has said why itself."""
    status: int = FAILED
    rank: int | None = None
    restartable: bool = True
    is_echo: bool = False
    """Whether this only tells of a lost peer, whose own failure says more."""
    time: float = field(default_factory=time.time)


def first_cause(causes: Iterable[Cause]) -> Cause:
    return min(causes, key=lambda cause: (cause.is_echo, cause.time))


def death(rank: int, exit_code: int) -> Cause:
    """For a process that ended without a report. `exit_code` is negative for a signal."""
    if exit_code > 0:
        return Cause(f"Rank {rank} exited with status {exit_code}.", rank=rank)
    names = {number.value: number.name for number in signal.Signals}
    name = names.get(-exit_code, f"signal {-exit_code}")
    hint = ""
    if exit_code == -signal.SIGKILL:
        hint = (
            " If nobody sent that, the host ran out of memory (`dmesg` would say so): "
            "set a lower memory_limit, or use fewer devices or loader workers on this host."
        )
    elif exit_code == -signal.SIGBUS:
        hint = (
            " The usual cause is a full /dev/shm, which NCCL and loader workers use: start Docker with "
            "--shm-size=1g or --ipc=host."
        )
    return Cause(f"Rank {rank} was killed by {name}.{hint}", rank=rank)


def interruption(number: int, whom: str) -> Cause:
    message = f"{whom} was stopped by {signal.Signals(number).name}."
    return Cause(message, status=_SIGNALLED + number, restartable=False)


def status_of(error: BaseException) -> int:
    return BAD_INPUT if isinstance(error, InputError) else FAILED


def show_error(message: str) -> None:
    show_note(f"error: {message}")


def show_note(message: str) -> None:
    print(f"shardwise: {message}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Report:
    cause: Cause
    error: PackedError
    is_exit: bool = False
    """Whether the script called `sys.exit` with a number."""


def report_of(error: BaseException, rank: int) -> Report:
    # Tidying up after an error can put a rank out of step. The error is still the cause.
    while isinstance(error, RankError) and error.__cause__ is None and _is_real(error.__context__):
        error = error.__context__ or error
    while error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename.startswith(_OWN_FRAMES):
        error.__traceback__ = error.__traceback__.tb_next
    packed = PackedError.of(error, rank)
    if isinstance(error, SystemExit):
        return _report_of_exit(error, packed)
    status = status_of(error)
    cause = Cause(_describe(error, packed), status, rank, status != BAD_INPUT, is_lost_contact(error))
    return Report(cause, packed)


def write_report(folder: Path, rank: int, report: Report) -> None:
    draft = folder / f"report{rank}.draft"
    draft.write_bytes(pickle.dumps(report))
    draft.replace(draft.with_suffix(""))


def read_report(folder: Path, rank: int) -> Report | None:
    try:
        report: Report = pickle.loads((folder / f"report{rank}").read_bytes())
    except FileNotFoundError:
        return None
    return report


def _is_real(error: BaseException | None) -> bool:
    return isinstance(error, Exception) and not is_lost_contact(error)


def _report_of_exit(error: SystemExit, packed: PackedError) -> Report:
    rank = packed.rank
    if not isinstance(error.code, int):
        return Report(Cause(f"Rank {rank} exited: {error.code}", rank=rank), packed)
    status = BAD_INPUT if error.code == BAD_INPUT else FAILED
    cause = Cause(f"Rank {rank} exited with status {error.code}.", status, rank, status != BAD_INPUT)
    return Report(cause, packed, is_exit=error.code == status)


def _describe(error: BaseException, packed: PackedError) -> str:
    """Our own errors say all that is needed. Others, and memory that ran out, need their traceback."""
    ran_out = isinstance(error, NoFitError) and not isinstance(error.__cause__, RemoteTraceback | None)
    if ran_out or not isinstance(error, ShardwiseError):
        return f"Rank {packed.rank} failed:\n{packed.traceback.rstrip()}"
    line = users_line(list(traceback.walk_tb(error.__traceback__))[::-1])
    return f"{error}\n  (raised on rank {packed.rank}, at {line})" if line else str(error)
