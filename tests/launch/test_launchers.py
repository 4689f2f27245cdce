"""One script under every launcher gives the losses of plain PyTorch."""

import json
import os
from contextlib import ExitStack

import pytest

import shardwise
from tests.launch import training
from tests.launch.jobs import finish, free_port, started

SCRIPT = training.__file__


def check(result, devices):
    assert result == {"devices": devices, "losses": pytest.approx(training.plain_losses(), rel=1e-5)}


def test_plain_python():
    with started(SCRIPT, "auto") as process:
        status, out, err = finish(process)
    assert (status, err) == (0, "")
    check(json.loads(out), devices=1)


def test_torchrun():
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with started("-m", "torch.distributed.run", *options, SCRIPT, "pp=2") as process:
        status, out, err = finish(process)
    assert (status, err) == (0, "")
    check(json.loads(out), devices=2)


@pytest.mark.parametrize("under_srun", [pytest.param(False, marks=pytest.mark.corner), True])
def test_spawn(monkeypatch, under_srun):
    one_task = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_TASKS": 1, "STEP_NUM_NODES": 1}
    one_task |= {"STEP_NODELIST": "localhost", "PROCID": 0, "NODEID": 0, "LOCALID": 0}
    for name, value in one_task.items() if under_srun else ():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    check(shardwise.spawn(training.train, "fsdp=2", devices=2), devices=2)


def test_slurms_variables_alone():
    def variables(task):
        values = {"JOB_ID": job, "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2}
        values |= {"STEP_NODELIST": "127.0.0.[1-2]", "PROCID": task, "NODEID": task, "LOCALID": 0}
        return {f"SLURM_{name}": str(value) for name, value in values.items()}

    job = os.getpid()
    with ExitStack() as stack:
        tasks = [stack.enter_context(started(SCRIPT, "dp=2", env=os.environ | variables(n))) for n in (0, 1)]
        (status, out, err), other = map(finish, tasks)
    assert (status, err, other) == (0, "", (0, "", ""))
    check(json.loads(out), devices=2)
