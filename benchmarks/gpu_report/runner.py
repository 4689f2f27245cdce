"""Gives the GPU report's tasks to ranks, each within its time, and starts new ranks after any failure."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

from gpu_report.sections import Machine, Section, Task

OUT_OF_TIME = "out of time"
RANK_COMMAND = (sys.executable, "-m", "gpu_report.rank")
_POLL_SECONDS = 0.02
_EXIT_SECONDS = 5


class Runner:
    """A task goes to each rank's standard input as a line of JSON, and its outcome comes back as a file."""

    def __init__(
        self, machine: Machine, scratch: Path, log: Path, command: Sequence[str] = RANK_COMMAND
    ) -> None:
        self._machine, self._scratch, self._log, self._command = machine, scratch, log, command
        self._ranks: list[subprocess.Popen] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def run(self, sections: Sequence[Section], deadline: float) -> Iterator[Task]:
        """Yields each task once it has its outcome. Time that a section leaves goes to the later ones.

        Time that is left at the end goes to the parity cases that ran out of it, which are yielded again.
        """
        nccl_failed = False
        for index, section in enumerate(sections):
            now = time.monotonic()
            end = now + (deadline - now) * section.share / sum(each.share for each in sections[index:])
            for task in section.tasks:
                if section.ranks > 1 and nccl_failed:
                    task.failure = "not run, as the all-reduce did not succeed"
                elif time.monotonic() >= end:
                    task.failure = OUT_OF_TIME
                else:
                    self._run_task(task, section.ranks, min(end, time.monotonic() + section.task_seconds))
                nccl_failed |= task.kind == "nccl" and task.result is None
                yield task
        for section in sections:
            for task in section.tasks:
                if (task.kind, task.failure) == ("parity", OUT_OF_TIME) and time.monotonic() < deadline:
                    task.failure = None
                    self._run_task(
                        task, section.ranks, min(deadline, time.monotonic() + section.task_seconds)
                    )
                    yield task

    def _run_task(self, task: Task, ranks: int, end: float) -> None:
        with self._log.open("a") as log:
            print(f"==== {task.kind}: {task.name}", file=log)
        if len(self._ranks) != ranks:
            self._stop()
            self._start(ranks)
        folder = Path(mkdtemp(dir=self._scratch))
        request = {"kind": task.kind, "arguments": task.arguments, "folder": str(folder)}
        line = json.dumps(request | {"seconds": end - time.monotonic()}) + "\n"
        for process in self._ranks:
            with suppress(BrokenPipeError):  # It has died, which the wait below reports.
                process.stdin.write(line.encode())
        results = [folder / f"result-{rank}" for rank in range(ranks)]
        while not all(path.exists() for path in results):
            if failure := self._failure(folder, end):
                task.failure = failure
                self._stop()
                return
            time.sleep(_POLL_SECONDS)
        task.result = json.loads(results[0].read_text())

    def _failure(self, folder: Path, end: float) -> str | None:
        statuses = [process.poll() for process in self._ranks]
        errors = sorted(folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
        if errors:
            return errors[0].read_text()
        for rank, status in enumerate(statuses):
            if status is not None:
                return f"rank {rank} ended with status {status}. See {self._log.name}"
        return OUT_OF_TIME if time.monotonic() >= end else None

    def _start(self, ranks: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        threads = max(1, min(8, len(os.sched_getaffinity(0)) // 2))
        defaults = {"NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": str(threads)}
        job = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": ranks,
        }
        for rank in range(ranks):
            own = job | {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0}
            if ranks > 1 and self._machine.ranks_share_a_gpu:
                own |= _as_its_own_host(rank)
            variables = defaults | dict(os.environ) | {name: str(value) for name, value in own.items()}
            with self._log.open("a") as log:
                streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "bufsize": 0}
                self._ranks.append(subprocess.Popen(self._command, env=variables, **streams))

    def _stop(self) -> None:
        """Kills them: they keep nothing, and a clean exit would wait for any collective under way."""
        for process in self._ranks:
            process.kill()
            process.stdin.close()
        for process in self._ranks:
            with suppress(subprocess.TimeoutExpired):  # A process can stay for good inside a wedged driver.
                process.wait(_EXIT_SECONDS)
        self._ranks = []


def _as_its_own_host(rank: int) -> dict[str, str]:
    """NCCL refuses two ranks with the same host and bus. As two hosts, they talk over loopback sockets."""
    return {
        "NCCL_HOSTID": f"gpu-report-{rank}",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_MNNVL_ENABLE": "0",
        "NCCL_NVLS_ENABLE": "0",
    }
