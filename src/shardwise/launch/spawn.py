"""Running a function on every device, from a plain script or a notebook."""

import os
import signal
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwise.comm.seat import read_seat
from shardwise.comm.world import FOREVER_SECONDS, world
from shardwise.errors import InputError, RankError, ShardwiseWarning
from shardwise.launch.job import run_job
from shardwise.launch.parcel import read_result, write_call
from shardwise.launch.venue import Venue

T = TypeVar("T")


def spawn(fn: Callable[..., T], *args: Any, devices: int | None = None) -> T:
    """Runs `fn(*args)` in one new process a device (all GPUs, else all cores), and returns rank 0's result.

    `fn`, what it uses and its arguments are copied to the ranks. Your script is not run again, so it needs
    no `__main__` guard. The first error of any rank is raised here. In a job that a launcher has started
    already, `fn` runs on that job's ranks.
    """
    if not callable(fn):
        raise InputError(f"spawn needs a function, but got {type(fn).__name__}. Write spawn(train, arg).")
    seat = read_seat()
    if seat.local_rank is not None or seat.size > 1 or dist.is_initialized():
        return _run_in_place(fn, args, devices)
    with TemporaryDirectory(prefix="shardwise-") as name:
        folder = Path(name)
        classes = write_call(folder, fn, args)
        failure = run_job(
            "shardwise.launch.spawned",
            [name, *sys.argv],
            {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)},
            devices=devices,
            seed=torch.initial_seed(),
            venue=Venue(),
        )
        if failure is None:
            result: T = read_result(folder, classes)
            return result
    if failure.signal is not None:
        signal.raise_signal(
            failure.signal
        )  # The caller's own handler has its turn, now that no rank is left.
    elif failure.error is not None:
        failure.error.throw()
    raise RankError(failure.cause.message)


def _run_in_place(fn: Callable[..., T], args: tuple[Any, ...], devices: int | None) -> T:
    result = fn(*args)
    ranks = world()
    if ranks.rank == 0 and devices not in (None, ranks.size):
        message = f"spawn was asked for {devices} devices, but ran on the {ranks.size} of the job around it."
        warnings.warn(message, ShardwiseWarning, stacklevel=3)
    with ranks.deadline(FOREVER_SECONDS):
        return ranks.from_main("the end of spawn", lambda: result)
