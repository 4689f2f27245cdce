"""Refusing the script's own collectives, which would wait for ever for ranks that do not run its code."""

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch.distributed as dist

from shardwise._torch_compat import collectives_intercepted, is_in_backward
from shardwise.errors import InputError

_DECORATORS = ("torch.distributed.c10d_logger", "typing_extensions", "warnings", "_py_warnings")
"""The modules of the wrappers around torch.distributed's functions, which log them or deprecate them."""


@contextmanager
def collectives_refused() -> Iterator[None]:
    """Inside, a torch.distributed collective raises, unless shardwise makes it or it has only one rank."""
    if not dist.is_initialized():
        yield
        return
    thread = threading.get_ident()

    def check(group: dist.ProcessGroup, frame: FrameType) -> None:
        if group.size() > 1 and (threading.get_ident() == thread or is_in_backward()):
            _refuse_unless_ours(frame)

    with collectives_intercepted(check):
        yield


def _refuse_unless_ours(frame: FrameType) -> None:
    """`frame` called a method of a process group."""
    if _package(frame) == "shardwise":
        return
    frames = [each for each, _ in traceback.walk_stack(frame)]
    # A torch function mode, as ours are, calls the function anew. So the outermost call is the one to judge.
    calls = [at for at, each in enumerate(frames) if each.f_globals is vars(dist.distributed_c10d)]
    outer = frames[calls[-1] + 1 :] if calls else frames
    callers = [each for each in outer if each.f_globals.get("__name__") not in _DECORATORS]
    if callers and _package(callers[0]) != "shardwise":
        caller = next((each for each in callers if _package(each) not in ("torch", "shardwise")), callers[0])
        called = f"torch.distributed.{frames[calls[-1]].f_code.co_name}" if calls else "a collective"
        raise InputError(
            f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno} calls {called}, which would wait for "
            "ranks that do not run this code with it. It is not needed: `loss`, the model and the optimizer "
            "are written for the whole batch on one device, so counts, means and negatives are already "
            "those of all rows. Take the call out, with any scaling by the world size."
        )


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
