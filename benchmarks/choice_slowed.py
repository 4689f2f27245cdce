"""What each rank runs for `choice.py`'s last case: rank 1 shares its core with a process that only spins."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial

import torch.distributed as dist
from links import answer
from peers_contenders import ddp, ours, plain_loop
from peers_ranks import join
from race import Effort, race
from workloads import Workload, cnn

import shardwise

_SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): pass"


def race_slowed(effort: dict) -> dict:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A busy core does not slow a GPU.
    rank = int(os.environ["RANK"])
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    join()
    workload = cnn()
    with busy_neighbour(rank == 1):
        with ours("auto", workload).trainer as trainer:
            chosen, gradients = trainer.plan, trainer.gradients(workload.batches[0])
        with ours("dp=2", workload).trainer as trainer:
            even = replace(trainer.plan, shares=(0.5, 0.5))
        builders = {
            "auto": partial(ours, chosen, workload),
            "even": partial(ours, even, workload),
            "DDP": partial(ddp, workload),
            "plain": partial(plain_loop, workload),
        }
        *_, records = race([builders], workload.batches, Effort(**effort))
    error = gradient_error(workload, gradients)
    return {"records": records, "slow_share": second_ranks_share(chosen), "gradient_error": error}


@contextmanager
def busy_neighbour(wanted: bool) -> Iterator[None]:
    spinner = subprocess.Popen([sys.executable, "-c", _SPIN, str(os.getpid())]) if wanted else None
    try:
        yield
    finally:
        if spinner:
            spinner.kill()
            spinner.wait()


def second_ranks_share(plan: shardwise.Plan) -> float:
    """Of the rows, or of the weights under a pipeline."""
    if plan.layout.pp > 1:
        sizes = [stage.weight_bytes for stage in plan.stages]
        return sum(sizes[1::2]) / sum(sizes)
    return plan.shares[1] if plan.layout.replicas > 1 else 1 - 1 / plan.layout.tp


def gradient_error(workload: Workload, gradients: dict) -> float:
    model = deepcopy(workload.model)
    workload.loss(model, workload.batches[0]).backward()
    return max(
        float((gradients[name] - weight.grad).norm() / weight.grad.norm())
        for name, weight in model.named_parameters()
    )


if __name__ == "__main__":
    answer(race_slowed)
    dist.destroy_process_group()
