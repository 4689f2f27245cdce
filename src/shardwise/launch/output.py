"""Where the ranks' output goes: to the launcher's own streams, and to a log for each rank."""

import codecs
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, TextIO

from shardwise.launch.failures import show_note

Sink = Callable[[bytes], object]


class Output:
    """One rank's. Of standard output only rank 0's is shown, and the lines that NCCL_DEBUG asks for."""

    def __init__(self, rank: int, log_dir: Path | None) -> None:
        self._log = None if log_dir is None else log_dir / f"rank{rank}.log"
        self._is_main = rank == 0
        self._shows_nccl = not self._is_main and bool(os.environ.get("NCCL_DEBUG"))
        self._relays: list[threading.Thread] = []
        self.stderr = self._outlet(sys.stderr, sys.__stderr__)
        self.stdout = self._outlet(sys.stdout, sys.__stdout__)
        if not self._is_main:
            self.stdout = subprocess.PIPE if self._log or self._shows_nccl else subprocess.DEVNULL

    def relay(self, process: "subprocess.Popen[bytes]") -> None:
        """For the process that was started with `stdout` and `stderr`."""
        shown = _shown(sys.stdout if self._is_main else None)
        if self._shows_nccl:
            shown = _nccl_lines(_shown(sys.stderr))
        for pipe, show in ((process.stdout, shown), (process.stderr, _shown(sys.stderr))):
            if pipe is not None:
                self._relays.append(threading.Thread(target=_relay, args=(pipe, self.log, show), daemon=True))
                self._relays[-1].start()

    def log(self, data: bytes) -> None:
        """A log that cannot be written is given up: that must not end the job."""
        if (path := self._log) is None:
            return
        try:
            with path.open("ab") as file:
                file.write(data)
        except OSError as error:
            self._log = None
            show_note(f"{path} cannot be written ({error.strerror}), so the job goes on without it.")

    def finish(self) -> None:
        for relay in self._relays:
            relay.join(timeout=1)

    def _outlet(self, stream: TextIO | None, original: TextIO | None) -> int | None:
        """A notebook shows only what is written to its own streams, so there too the output is passed on."""
        if stream is not None:
            stream.flush()
        return subprocess.PIPE if self._log or stream not in (None, original) else None


def _shown(stream: TextIO | None) -> Sink:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def show(data: bytes) -> None:
        if stream is not None:
            stream.write(decoder.decode(data))
            stream.flush()

    return show


def _nccl_lines(show: Sink) -> Sink:
    unfinished = b""

    def sift(data: bytes) -> None:
        nonlocal unfinished
        *lines, unfinished = (unfinished + data).replace(b"\r", b"\n").split(b"\n")
        show(b"".join(line + b"\n" for line in lines if b" NCCL " in line))

    return sift


def _relay(pipe: IO[bytes], *sinks: Sink) -> None:
    with pipe:
        while data := os.read(pipe.fileno(), 2**16):
            for sink in sinks:
                sink(data)
