"""One rank of the GPU report: it runs each task that arrives on standard input, until one fails."""

import gc
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from gpu_report.parity import check_parity
from gpu_report.speed import predict_and_measure, race_plain_loop
from shardwise.distributed import init
from shardwise.distributed.world import world
from shardwise.spec.files import write_atomically

_SHARED_GPU_SHARE = 0.4
"""Of a GPU's memory, for each of two ranks on it. The rest is for their contexts and NCCL's buffers."""


def check_nccl() -> dict[str, Any]:
    """Through torch alone, so that a failure here is the machine's and not shardwise's."""
    ranks = world()
    values = torch.full((2**18,), ranks.rank + 1.0, device=ranks.device)
    dist.all_reduce(values)
    if not bool((values == 3).all()):
        raise RuntimeError(f"An all-reduce of 1 and 2 gave {values.unique().tolist()[:4]}")
    return {"version": ".".join(map(str, torch.cuda.nccl.version()))}


def run(kind: str, arguments: dict[str, Any], seconds: float, shares_gpu: bool) -> dict[str, Any]:
    ranks = world()
    if kind == "nccl":
        return check_nccl()
    if kind == "parity":
        total_bytes = torch.cuda.mem_get_info(ranks.device)[1]
        return check_parity(
            **arguments, memory_limit=int(_SHARED_GPU_SHARE * total_bytes) if shares_gpu else None
        )
    if kind == "race":
        return race_plain_loop(**arguments, seconds=0.6 * seconds)
    return predict_and_measure(**arguments)


def main() -> None:
    rank = os.environ["RANK"]
    shares_gpu = int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count()
    if shares_gpu:  # shardwise refuses that, as NCCL would if each rank had not its own NCCL_HOSTID.
        mock.patch.object(init, "gpu_identity", return_value=os.environ["NCCL_HOSTID"]).start()
    for line in sys.stdin:
        request = json.loads(line)
        folder = Path(request.pop("folder"))
        try:
            result = run(**request, shares_gpu=shares_gpu)
        except Exception as error:
            traceback.print_exc()
            write_atomically(
                folder / f"error-{rank}", " ".join(f"{type(error).__name__}: {error}".split())[:600]
            )
            raise SystemExit(1) from None
        write_atomically(folder / f"result-{rank}", json.dumps(result))
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
