"""`spawn`: running a function on every device, from a plain script or a notebook.

Classes that the ranks cannot import (a script's, a notebook's) travel out by value and back by number.
By value both ways, cloudpickle would overwrite the caller's methods with copies that see stale globals.
"""

import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from shardwise.distributed.env import read_rank_env
from shardwise.distributed.pickling import OwnDeviceUnpickler
from shardwise.distributed.world import FOREVER_SECONDS, world
from shardwise.errors import InputError, RankError, ShardwiseWarning
from shardwise.launch.job import run_job
from shardwise.launch.rank import run_rank
from shardwise.launch.rendezvous_config import RendezvousConfig

T = TypeVar("T")


def spawn(fn: Callable[..., T], *args: Any, devices: int | None = None) -> T:
    """Runs `fn(*args)` in one new process a device (all GPUs, else all cores), and returns rank 0's result.

    `fn`, what it uses and its arguments are copied to the ranks. Your script is not run again, so it needs
    no `__main__` guard. The first error of any rank is raised here. In a job that a launcher has started
    already, `fn` runs on that job's ranks.
    """
    if not callable(fn):
        raise InputError(f"spawn needs a function, but got {type(fn).__name__}. Write spawn(train, arg).")
    env = read_rank_env()
    if env.local_rank is not None or env.world_size > 1 or dist.is_initialized():
        return _run_in_current_job(fn, args, devices)
    with TemporaryDirectory(prefix="shardwise-") as name:
        folder = Path(name)
        classes = _write_call(folder, fn, args)
        failure = run_job(
            "shardwise.launch.spawn",
            [name, *sys.argv],
            {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)},
            devices=devices,
            seed=torch.initial_seed(),
            config=RendezvousConfig(),
        )
        if failure is None:
            result: T = _read_result(folder, classes)
            return result
    if failure.signal is not None:
        # The caller's own handler has its turn, now that no rank is left.
        signal.raise_signal(failure.signal)
    elif failure.error is not None:
        failure.error.throw()
    raise RankError(failure.cause.message)


def _run_in_current_job(fn: Callable[..., T], args: tuple[Any, ...], devices: int | None) -> T:
    result = fn(*args)
    ranks = world()
    if ranks.rank == 0 and devices not in (None, ranks.size):
        message = f"spawn was asked for {devices} devices, but ran on the {ranks.size} of the job around it."
        warnings.warn(message, ShardwiseWarning, stacklevel=3)
    with ranks.timeout(FOREVER_SECONDS):
        return ranks.run_on_rank0("the end of spawn", lambda: result)


def _write_call(folder: Path, fn: Callable[..., Any], args: tuple[Any, ...]) -> list[type]:
    """Pickles the call for the ranks. Returns the classes that were pickled by value."""
    classes: dict[int, type] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            reduced = super().reducer_override(value)
            if isinstance(value, type) and reduced is not NotImplemented:
                classes[id(value)] = value
            return reduced

    with (folder / "call").open("wb") as file:
        pickler = Pickler(file)
        try:
            pickler.dump((fn, args))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise InputError(
                f"spawn cannot copy the function, its arguments or its globals to the ranks: {error}. "
                "Make that object inside the function."
            ) from error
        sent = list(classes.values())
        pickler.dump(sent)
    return sent


def _read_call(folder: Path) -> tuple[Callable[..., Any], tuple[Any, ...], list[type]]:
    with (folder / "call").open("rb") as file:
        unpickler = OwnDeviceUnpickler(file)
        fn, args = unpickler.load()
        return fn, args, unpickler.load()


def _write_result(folder: Path, result: object, classes: Sequence[type]) -> None:
    numbers = {id(each): number for number, each in enumerate(classes)}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> int | None:
            return numbers.get(id(value))

    with (folder / "result").open("wb") as file:
        try:
            Pickler(file).dump(result)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise InputError(
                f"spawn cannot copy rank 0's result back: {error}. "
                "Return plain data, such as trainer.state_dict(), or the model after trainer.close()."
            ) from error


def _read_result(folder: Path, classes: Sequence[type]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> type:
            return classes[number]

    if not (folder / "result").exists():
        raise RankError("Rank 0 exited before the function given to spawn returned. Return, and do not exit.")
    with (folder / "result").open("rb") as file:
        return Unpickler(file).load()


def _call_on_rank() -> None:
    """What each rank executes: `python -m shardwise.launch.spawn FOLDER ARGV...`."""
    folder, sys.argv = Path(sys.argv[1]), sys.argv[2:]
    is_main = read_rank_env().rank == 0
    fn, args, classes = _read_call(folder)
    result = fn(*args)
    if is_main:
        _write_result(folder, result, classes)


if __name__ == "__main__":
    run_rank(_call_on_rank)
