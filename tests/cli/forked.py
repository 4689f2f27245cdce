"""A launcher's ranks, forked from the warm ranks' server. Importing torch anew would take most of a test."""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
from multiprocessing.connection import Connection

from shardwise.launch.rank import LIFELINE_VARIABLE


class ForkedProcess:
    """As much of `subprocess.Popen` as the launcher uses, for a command `python ... -m MODULE ARGS...`."""

    def __init__(self, command, *, env, stdin, stdout, stderr, pass_fds, start_new_session):
        assert start_new_session
        (self.stdout, out), (self.stderr, err) = _pipe(stdout, 1), _pipe(stderr, 2)
        # A Connection is how multiprocessing hands a file descriptor to a new process.
        handed = [Connection(descriptor) for descriptor in (out, err, *map(os.dup, pass_fds))]
        arguments = command[command.index("-m") + 1 :]
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_run_module, args=(arguments, env, *handed)
        )
        self._process.start()
        self.pid = self._process.pid
        for connection in handed:
            connection.close()

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _pipe(wanted, inherited):
    """The launcher's end, if it has one, and the rank's descriptor."""
    if wanted == subprocess.PIPE:
        ours, theirs = os.pipe()
        return os.fdopen(ours, "rb"), theirs
    return None, os.open(os.devnull, os.O_WRONLY) if wanted == subprocess.DEVNULL else os.dup(inherited)


def _run_module(arguments, env, out, err, lifeline):
    os.setsid()
    for connection, stream in ((out, sys.stdout), (err, sys.stderr)):
        os.dup2(connection.fileno(), stream.fileno())
        stream.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(env | {LIFELINE_VARIABLE: str(lifeline.fileno())})
    sys.argv = arguments
    try:
        runpy.run_module(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them.
