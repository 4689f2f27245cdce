"""Telling Lightning of the ranks that another launcher started, and shardwise of those that Lightning did."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins.environments import ClusterEnvironment

from shardwise.distributed.env import RankEnv, read_rank_env
from shardwise.distributed.network import LOOPBACK
from shardwise.distributed.world import World, process_state, world
from shardwise.errors import InputError


class LaunchedEnvironment(ClusterEnvironment):  # type: ignore[misc]
    """The ranks of `shardwise run`, torchrun or srun. Their number is the launcher's to say."""

    def __init__(self, env: RankEnv) -> None:
        self._env = env
        self.ranks_per_host = int(os.environ.get("LOCAL_WORLD_SIZE", env.world_size // (env.hosts or 1)))

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return self._env.address or LOOPBACK

    @property
    def main_port(self) -> int:
        return self._env.port or 0

    @staticmethod
    def detect() -> bool:
        return read_rank_env() != RankEnv()

    def world_size(self) -> int:
        return self._env.world_size

    def global_rank(self) -> int:
        return self._env.rank

    def local_rank(self) -> int:
        return self._env.local_rank or 0

    def node_rank(self) -> int:
        return int(self._env.host_id or 0)

    def set_world_size(self, size: int) -> None:
        pass

    def set_global_rank(self, rank: int) -> None:
        pass

    def devices(self, asked: list[torch.device], accelerator: Accelerator) -> list[torch.device]:
        """One for each rank of this host. `asked` are the Trainer's, which must agree unless on "auto"."""
        count, kind = self.ranks_per_host, asked[0].type
        if len(asked) not in (count, accelerator.auto_device_count()):
            raise InputError(
                f"The Trainer has devices={len(asked)}, but the launcher started {count} ranks on this host. "
                "Make them equal, or leave devices out."
            )
        if kind == "cpu":
            return [asked[0]] * count
        if (indices := [each.index for each in asked]) != list(range(len(asked))):
            raise InputError(
                f"The Trainer has devices={indices}, but a launcher gives its ranks the first GPUs. Choose "
                "them with CUDA_VISIBLE_DEVICES."
            )
        return [asked[rank % len(asked)] for rank in range(count)]  # srun may show each rank only its own.


def join(environment: ClusterEnvironment, device: torch.device, hosts: int, timeout_seconds: float) -> World:
    """All ranks call it, once Lightning's launcher has started them."""
    size = environment.world_size()
    if isinstance(environment, LaunchedEnvironment) or size == 1:
        joined = world(timeout_seconds)
    else:
        if not dist.is_initialized():
            process_state.world = None  # The script may have called shardwise while it was alone.
        with _as_under_torchrun(environment, device, hosts):
            joined = world(timeout_seconds)
    if joined.size != size:
        raise InputError(
            f"The Trainer has {size} ranks, but this process is already one of {joined.size}. Give every "
            "Trainer of a script the same devices."
        )
    if joined.device != device:
        raise InputError(
            f"The Trainer's device is {device}, but shardwise runs this rank on {joined.device}. Leave "
            "accelerator out, and choose or hide GPUs with CUDA_VISIBLE_DEVICES."
        )
    return joined


@contextmanager
def _as_under_torchrun(environment: ClusterEnvironment, device: torch.device, hosts: int) -> Iterator[None]:
    """Only for a while, since a later Trainer would take them for another launcher's."""
    variables = {
        "RANK": environment.global_rank(),
        "WORLD_SIZE": environment.world_size(),
        "LOCAL_RANK": environment.local_rank() if device.index is None else device.index,
        "LOCAL_WORLD_SIZE": environment.world_size() // hosts,
        "GROUP_RANK": environment.node_rank(),
        "MASTER_ADDR": environment.main_address,
        "MASTER_PORT": environment.main_port,
    }
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
