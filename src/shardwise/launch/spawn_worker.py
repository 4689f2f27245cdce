"""What each rank of `spawn` executes: `python -m shardwise.launch.spawn_worker FOLDER ARGV...`."""

import sys
from pathlib import Path

from shardwise.distributed.env import read_rank_env
from shardwise.launch.rank import run_rank
from shardwise.launch.spawn import read_call, write_result


def _work() -> None:
    folder, sys.argv = Path(sys.argv[1]), sys.argv[2:]
    is_main = read_rank_env().rank == 0
    fn, args, classes = read_call(folder)
    result = fn(*args)
    if is_main:
        write_result(folder, result, classes)


if __name__ == "__main__":
    run_rank(_work)
