"""The start and the end of a launched rank's process."""

import faulthandler
import os
import random
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import numpy
import torch

from shardwise.distributed.env import read_rank_env
from shardwise.distributed.init import choose_interfaces, claim_device
from shardwise.distributed.world import process_state
from shardwise.launch.failures import report_of, write_report
from shardwise.launch.processes import FOLDER_VARIABLE, LIFELINE_VARIABLE, SEED_VARIABLE


def run_rank(work: Callable[[], None]) -> NoReturn:
    """Sets this rank's device and seed, and runs `work`. A failure goes to the launcher, which shows one."""
    folder, env, pid = Path(os.environ.pop(FOLDER_VARIABLE)), read_rank_env(), os.getpid()
    lifeline = int(os.environ.pop(LIFELINE_VARIABLE))
    threading.Thread(target=_end_with_launcher, args=(lifeline, folder), daemon=True).start()
    faulthandler.enable(all_threads=False)  # A crash in native code still shows where Python was.

    def report(error: BaseException) -> None:
        write_report(folder, env.rank, report_of(error, env.rank))

    process_state.on_stall = report
    try:
        claim_device(env)
        choose_interfaces(env)
        _seed(int(os.environ.pop(SEED_VARIABLE)))
        work()
    except BaseException as error:
        if os.getpid() != pid or (isinstance(error, SystemExit) and error.code in (None, 0)):
            raise
        report(error)
        sys.last_value = error  # As the interpreter would. The heartbeat tells the other ranks of it.
        _mute_native_errors()
        sys.exit(1)
    sys.exit(0)


def _seed(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _end_with_launcher(lifeline: int, folder: Path) -> None:
    """Nothing is ever written to the pipe: the read returns when the launcher is gone, however it went."""
    os.read(lifeline, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _mute_native_errors() -> None:
    """Communicators that are torn down in mid-call complain, which would bury the cause."""
    errors = 2
    sys.stderr = os.fdopen(os.dup(errors), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), errors)
