"""Runs a user's script up to its first `Trainer(...)` call, and does a task of ours from there.

The command's process and the ranks share a private folder. The task goes in as a pickle, and what it
yields on rank 0 comes back the same way, so that the command alone writes to standard output.
"""

import json
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn, TypeVar

from shardwise.distributed.ranks import is_main
from shardwise.launch.script import run_script

T = TypeVar("T")


class _Finished(BaseException):
    """Leaves the script. It is no `Exception`, so that the script's own handlers let it pass."""


def take_over(
    task: Callable[..., Iterator[T]], script: str | None, args: Sequence[str] = (), **launch: Any
) -> tuple[int, list[T]]:
    """Runs `task(arguments)` on every rank, or `task()` if there is no script. `launch` is for `run_script`.

    Returns the ranks' exit status, and all that rank 0 yielded, also before a failure.
    """
    with TemporaryDirectory(prefix="shardwise-") as folder:
        Path(folder, "task").write_bytes(pickle.dumps(task))
        request = json.dumps({"folder": folder, "has_script": script is not None})
        status = run_script(script, args, takeover=request, **launch)
        results = sorted(Path(folder).glob("result-*"))
        return status, [pickle.loads(path.read_bytes()) for path in results]


def run_taken_over(request: dict[str, Any], run: Callable[[], None]) -> None:
    """The ranks' half of `take_over`. `run` runs the script."""
    folder = Path(request["folder"])
    task = pickle.loads((folder / "task").read_bytes())
    if is_main():
        sys.stdout.flush()
        os.dup2(2, 1)
    if not request["has_script"]:
        _write_results(task(), folder)
    else:
        _at_first_trainer(lambda arguments: _write_results(task(arguments), folder), run)


def _at_first_trainer(work: Callable[[Any], None], run: Callable[[], None]) -> None:
    from shardwise.trainer import takeover  # Only here, so that `probe` need not wait for it.

    outcomes: list[Exception | None] = []

    def intercept(arguments: Any) -> NoReturn:
        # The work is done from inside the script, while its temporary files and its settings still hold.
        if not outcomes:
            inner = takeover.set(None)
            outcomes.append(_attempt(work, arguments))
            takeover.reset(inner)
        raise _Finished

    token = takeover.set(intercept)
    try:
        run()
    except (_Finished, Exception, SystemExit):
        if not outcomes:  # Afterwards, these only come from the script's clean-up.
            raise
    finally:
        takeover.reset(token)
    if outcomes and outcomes[0] is not None:
        raise outcomes[0]


def _attempt(work: Callable[[Any], None], arguments: Any) -> Exception | None:
    try:
        work(arguments)
    except Exception as error:
        return error
    return None


def _write_results(results: Iterator[Any], folder: Path) -> None:
    for number, result in enumerate(results):
        if is_main():
            partial = folder / "partial"
            partial.write_bytes(pickle.dumps(result))
            partial.replace(folder / f"result-{number:06}")
