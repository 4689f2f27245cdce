"""This process's rank and its job's size, read from torchrun's or Slurm's variables. No torch."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from shardwise.errors import InputError

# Below Linux's ephemeral port range, so that no outgoing connection holds one by chance.
_SLURM_PORTS = range(20000, 32000)
_SLURM_PORTS_PER_JOB = 16


@dataclass(frozen=True)
class RankEnv:
    """What the launcher told this process. The defaults describe a process that no launcher started."""

    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    """The rank among those of this host, where a launcher has said."""
    host_id: str = ""
    """The launcher's number for this host, which tells apart hosts that share a name."""
    hosts: int | None = None
    """How many hosts the job has, where a launcher has said."""
    address: str | None = None
    """Of the rendezvous store: MASTER_ADDR."""
    port: int | None = None

    @property
    def one_host(self) -> bool:
        return self.hosts == 1


def read_rank_env(variables: Mapping[str, str] = os.environ) -> RankEnv:
    if "RANK" in variables and "WORLD_SIZE" in variables:
        return _torchrun_env(variables)
    # These are one process, free to start ranks of its own: a batch script (which sees SLURM_NTASKS, but
    # not the step's count), a step of one task, and the shell of `srun --pty`.
    is_task = "SLURM_PROCID" in variables and "SLURM_PTY_PORT" not in variables
    if is_task and variables.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return _slurm_env(variables)
    return RankEnv()


def _torchrun_env(variables: Mapping[str, str]) -> RankEnv:
    rank, size = _number(variables, "RANK"), _number(variables, "WORLD_SIZE")
    if rank >= size:
        raise InputError(f"RANK={rank} is not among WORLD_SIZE={size} ranks. Correct or unset both.")
    return RankEnv(
        rank=rank,
        world_size=size,
        local_rank=_number(variables, "LOCAL_RANK") if "LOCAL_RANK" in variables else None,
        host_id=variables.get("GROUP_RANK", ""),
        hosts=1 if variables.get("LOCAL_WORLD_SIZE") == str(size) else None,
        address=variables.get("MASTER_ADDR"),
        port=_number(variables, "MASTER_PORT") if "MASTER_PORT" in variables else None,
    )


def _slurm_env(variables: Mapping[str, str]) -> RankEnv:
    hosts = _number(variables, "SLURM_STEP_NUM_NODES")
    first = variables.get("MASTER_ADDR") or first_host(variables.get("SLURM_STEP_NODELIST", ""))
    return RankEnv(
        rank=_number(variables, "SLURM_PROCID"),
        world_size=_number(variables, "SLURM_STEP_NUM_TASKS"),
        local_rank=_number(variables, "SLURM_LOCALID"),
        host_id=variables.get("SLURM_NODEID", ""),
        hosts=hosts,
        address="127.0.0.1" if hosts == 1 else first or None,
        port=_number(variables, "MASTER_PORT") if "MASTER_PORT" in variables else _slurm_port(variables),
    )


def _slurm_port(variables: Mapping[str, str]) -> int:
    """A port that every task computes alike, and that differs between nearby jobs and steps."""
    job, step = _number(variables, "SLURM_JOB_ID"), _number(variables, "SLURM_STEP_ID")
    return _SLURM_PORTS[(job * _SLURM_PORTS_PER_JOB + step) % len(_SLURM_PORTS)]


def first_host(host_list: str) -> str:
    """The first name in a Slurm host list: `gpu03` for `gpu[03-05,9],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", host_list).split(",")[0]


def _number(variables: Mapping[str, str], name: str) -> int:
    text = variables.get(name, "")
    if not text.isdecimal():
        raise InputError(
            f"The launcher's variable {name} should be a whole number, but is {text!r}. "
            "Correct it, or start the script with `shardwise run`."
        )
    return int(text)
