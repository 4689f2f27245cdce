"""Running one Python module on every device of this host, until the whole job has ended."""

import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from shardwise.distributed.errors import PackedError
from shardwise.launch.agent import Agent, JobEnded
from shardwise.launch.devices import count_devices, threads_per_device
from shardwise.launch.failures import Cause, interruption
from shardwise.launch.rendezvous import Hosts
from shardwise.launch.rendezvous_config import RendezvousConfig


@contextmanager
def signals_noted() -> Iterator[list[int]]:
    """Yields the list of stopping signals received so far, and then restores the caller's handlers."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Ignored under nohup.
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {each: signal.signal(each, lambda number, _: received.append(number)) for each in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@dataclass(frozen=True)
class Failure:
    cause: Cause
    error: PackedError | None = None
    """Where the cause is an exception on this host."""
    signal: int | None = None
    """Where the launcher itself was told to stop."""


def run_job(
    module: str,
    args: Sequence[str],
    variables: Mapping[str, str],
    *,
    devices: int | None,
    seed: int,
    config: RendezvousConfig,
    max_restarts: int = 0,
    log_dir: Path | None = None,
) -> Failure | None:
    """`module` must call `run_rank`. No process is left when this returns or raises."""
    devices = count_devices(devices)
    # -u: a rank that is killed has lost no output. -P: the working folder shadows no module.
    command = [sys.executable, "-u", "-P", "-m", module, *args]
    variables = {"OMP_NUM_THREADS": threads_per_device(devices), **variables}
    with signals_noted() as signals, TemporaryDirectory(prefix="shardwise-") as folder:
        hosts = Hosts.join(config, max_restarts, give_up=lambda: bool(signals))
        if hosts is None:
            return Failure(interruption(signals[0], "The job"), signal=signals[0])
        agent = Agent(
            command,
            variables,
            devices=devices,
            max_restarts=max_restarts,
            seed=seed,
            hosts=hosts,
            folder=Path(folder),
            log_dir=log_dir,
            signals=signals,
        )
        try:
            agent.run()
        except JobEnded as ended:
            hosts.post(cause=ended.cause)
            reports = agent.processes.reports.values() if agent.processes else []
            error = next((each.error for each in reports if each.cause.time == ended.cause.time), None)
            return Failure(ended.cause, error, signals[0] if signals else None)
        finally:
            agent.rendezvous.shutdown()
    return None
