"""The ranks of this host, as processes."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shardwise.launch.failures import Cause, Report, death, first_cause, read_report
from shardwise.launch.output import Output

FOLDER_VARIABLE = "SHARDWISE_JOB_FOLDER"
LIFELINE_VARIABLE = "SHARDWISE_JOB_LIFELINE"
SEED_VARIABLE = "SHARDWISE_JOB_SEED"

POLL_SECONDS = 0.05
REAP_SECONDS = 10.0
"""A killed process can stay for good, inside a wedged driver."""


class Processes:
    """Each leads a process group, so that what it starts (loader workers) ends with it."""

    def __init__(self, folder: Path, log_dir: Path | None) -> None:
        self.reports: dict[int, Report] = {}
        self._folder, self._log_dir = folder, log_dir
        self._deaths: dict[int, Cause] = {}
        self._by_rank: dict[int, subprocess.Popen[bytes]] = {}
        self._outputs: dict[int, Output] = {}
        self._lifeline = list(os.pipe())

    def start(self, rank: int, command: Sequence[str], variables: Mapping[str, str]) -> int:
        own = {FOLDER_VARIABLE: str(self._folder), LIFELINE_VARIABLE: str(self._lifeline[0])}
        output = self._outputs[rank] = Output(rank, self._log_dir)
        process = subprocess.Popen(
            command,
            env={**os.environ, **variables, **own},
            stdin=None if rank == 0 else subprocess.DEVNULL,
            stdout=output.stdout,
            stderr=output.stderr,
            pass_fds=self._lifeline[:1],
            start_new_session=True,
        )
        self._by_rank[rank] = process
        output.relay(process)
        return process.pid

    def have_ended(self) -> bool:
        return all(process.poll() is not None for process in self._by_rank.values())

    def cause(self) -> Cause | None:
        """The first failure so far. A report counts at once: its rank may never manage to exit."""
        for rank, process in self._by_rank.items():
            exit_code = process.poll()
            if rank in self.reports or rank in self._deaths:
                continue
            if report := read_report(self._folder, rank):
                self.reports[rank] = report
            elif exit_code:
                self._deaths[rank] = death(rank, exit_code)
                _signal_group(process, signal.SIGKILL)  # Its children hold its sockets open.
        causes = [*self._deaths.values(), *(report.cause for report in self.reports.values())]
        if not causes:
            return None
        chose_status = not self._deaths and all(report.is_exit for report in self.reports.values())
        if chose_status and 0 in self.reports and self.have_ended():
            return replace(self.reports[0].cause, message="")
        return first_cause(causes)

    def wait(self, seconds: float, unless: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while not self.have_ended() and time.monotonic() < deadline and not unless():
            time.sleep(POLL_SECONDS)

    def send(self, number: int) -> None:
        for process in self._by_rank.values():
            process.send_signal(number)

    def kill(self) -> None:
        """Ends whatever is left. Calling it again does nothing."""
        if not self._lifeline:
            return
        for process in self._by_rank.values():
            _signal_group(process, signal.SIGKILL)
        self.wait(REAP_SECONDS)
        for rank, output in self._outputs.items():
            output.finish()
            if rank in self._deaths:
                output.log(f"{self._deaths[rank].message}\n".encode())
            elif report := read_report(self._folder, rank):
                output.log(report.error.traceback.encode(errors="backslashreplace"))
        while self._lifeline:
            os.close(self._lifeline.pop())


def _signal_group(process: "subprocess.Popen[bytes]", number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
