"""Scripts and launchers for tests that start real jobs."""

import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager

import psutil

WAIT_SECONDS = 120

PRELUDE = """
import os, signal, subprocess, sys, time
from pathlib import Path

import psutil
import torch
import shardwise
from shardwise.distributed.world import process_state, world

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
here = Path(__file__).parent
child = subprocess.Popen(["sleep", "300"])
with (here / "pids").open("a") as file:
    file.write(f"{os.getpid()} {child.pid}\\n")
world()
process_state.trainers_built += 1  # Stands in for a Trainer, which these jobs have no time to build.
"""


def write_script(folder, body):
    """Its ranks have joined when `body` starts. Each has a child, as it would with loader workers."""
    path = folder / "job.py"
    path.write_text(PRELUDE + textwrap.dedent(body))
    return path


def processes_left(folder):
    left = []
    for pid in (folder / "pids").read_text().split():
        try:
            if psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                left.append(pid)
        except psutil.NoSuchProcess:
            pass
    return left


def wait_until(condition):
    deadline = time.monotonic() + WAIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def started(*args, **options):
    """`python ARGS...`, with its output captured. It does not outlive the block."""
    command = [sys.executable, *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def launcher(*args, **options):
    return started("-m", "shardwise", "run", *args, **options)


def finish(process):
    """The exit status, standard output and standard error."""
    out, err = process.communicate(timeout=WAIT_SECONDS)
    return process.returncode, out, err
