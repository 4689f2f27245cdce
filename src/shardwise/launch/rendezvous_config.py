"""The options --hosts, --host-rank and --rendezvous, checked before torch is imported."""

from dataclasses import dataclass

from shardwise.distributed.env import read_rank_env
from shardwise.errors import InputError

_EXAMPLE = "--hosts 2 --host-rank 0 --rendezvous 10.0.0.1:29400"


@dataclass(frozen=True)
class RendezvousConfig:
    """How many hosts the job has, which one this is, and where host 0 listens."""

    hosts: int = 1
    host_rank: int = 0
    address: str = "127.0.0.1"
    port: int = 0
    """0 is any free port."""


def read_rendezvous_config(hosts: int, host_rank: int | None, rendezvous: str | None) -> RendezvousConfig:
    if hosts < 1:
        raise InputError(f"--hosts {hosts} leaves nowhere to run. Give 1 or more.")
    if host_rank is not None and not 0 <= host_rank < hosts:
        raise InputError(
            f"--host-rank {host_rank} is not among --hosts {hosts}. Number them from 0, as in {_EXAMPLE}."
        )
    if hosts == 1 and host_rank is None and (config := _config_from_outer_launcher()):
        return config
    endpoint = None if rendezvous is None else _parse_endpoint(rendezvous)
    if hosts == 1:
        return RendezvousConfig(port=endpoint[1] if endpoint else 0)
    if host_rank is None or endpoint is None:
        raise InputError(
            f"--hosts {hosts} needs --host-rank and --rendezvous, so that the hosts find each other. "
            f"Run the same command on each, with its own rank: {_EXAMPLE}."
        )
    return RendezvousConfig(hosts=hosts, host_rank=host_rank, address=endpoint[0], port=endpoint[1])


def _config_from_outer_launcher() -> RendezvousConfig | None:
    """One host a task, under `srun shardwise run`. Each task would otherwise train as a job of its own."""
    env = read_rank_env()
    if env.world_size == 1:
        return None
    if env.hosts == env.world_size and env.address and env.port:
        return RendezvousConfig(hosts=env.world_size, host_rank=env.rank, address=env.address, port=env.port)
    raise InputError(
        f"A launcher has started this command {env.world_size} times, and each would start a job of its own. "
        "Have it start `python SCRIPT` once a device, or `shardwise run` once a host "
        "(srun --ntasks-per-node 1). If separate jobs are what you want, add --host-rank 0."
    )


def _parse_endpoint(text: str) -> tuple[str, int]:
    address, _, port = text.rpartition(":")
    if not address or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(
            f"--rendezvous {text} is not HOST:PORT. Give host 0's address and a free port on it, "
            "such as 10.0.0.1:29400."
        )
    return address.strip("[]"), int(port)
