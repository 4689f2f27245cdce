"""Choosing this rank's device, and initialising torch's default process group if the script has not."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise.distributed.env import RankEnv
from shardwise.distributed.errors import SAME_CALLS, LostContactError, name_ranks
from shardwise.distributed.network import LOOPBACK, address_towards, interface_towards, serve_store
from shardwise.errors import InputError

_OUTSIDE_KEY = "shardwise/address of another host"


def set_device(env: RankEnv) -> torch.device:
    """Makes this rank's GPU the current one, so that nothing lands on another rank's by default."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = _gpu_index(env, torch.cuda.device_count())
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _gpu_index(env: RankEnv, visible: int) -> int:
    if dist.group.WORLD is not None and (bound := dist.group.WORLD.bound_device_id) is not None:
        return bound.index
    if visible == 1:  # Slurm's --gpus-per-task shows each rank only its own.
        return 0
    if env.local_rank is None:
        chosen_by_script = torch.cuda.is_initialized() or (env.world_size == 1 and not dist.is_initialized())
        if chosen_by_script:
            return torch.cuda.current_device()
        return (dist.get_rank() if dist.is_initialized() else env.rank) % visible
    if env.local_rank >= visible:
        raise InputError(
            f"This host runs at least {env.local_rank + 1} ranks, but has {visible} GPUs. "
            f"Start {visible} ranks on it, or hide the GPUs with CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    return env.local_rank


def gpu_identity(device: torch.device) -> str | None:
    """A name for the physical GPU, which does not depend on CUDA_VISIBLE_DEVICES. None for the CPU."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return f"{properties.uuid} on bus {properties.pci_bus_id}"  # type: ignore[attr-defined]


def check_gpus(identities: Sequence[str | None]) -> None:
    """Refuses a rank without a GPU, for which NCCL would wait for ever, and two ranks on one GPU."""
    if any(identities) and (without := [rank for rank, each in enumerate(identities) if each is None]):
        raise InputError(
            f"No GPU is visible to {name_ranks(without)}, but the other ranks have one. Check the driver "
            "and CUDA_VISIBLE_DEVICES there, or hide the GPUs everywhere to train on the CPU."
        )
    first_rank: dict[str, int] = {}
    for rank, identity in enumerate(identities):
        if identity is not None and first_rank.setdefault(identity, rank) != rank:
            raise InputError(
                f"Ranks {first_rank[identity]} and {rank} would share one GPU. Start one rank a GPU, "
                "or hide the GPUs with CUDA_VISIBLE_DEVICES= to train on the CPU."
            )


def set_socket_interfaces(env: RankEnv) -> None:
    """Points gloo at an interface that the other ranks reach, unless the user has.

    gloo's own choice is the address of the host's name: open to the network for a job on one
    host, and on many systems a loopback address that no other host can reach.
    """
    target = LOOPBACK if env.one_host else env.address
    interface = interface_towards(target) if target else None
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if env.one_host:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


def init_default_group(env: RankEnv, device: torch.device, seconds: float) -> None:
    """`init_process_group`, after waiting up to `seconds` for every rank to reach the store."""
    # NCCL connects on first use, so its half costs nothing unless the script itself calls it.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    try:
        store = _open_store(env, timedelta(seconds=seconds))
        if not env.one_host and env.address and (source := address_towards(env.address)):
            store.set(_OUTSIDE_KEY, source)
        wait_for_ranks(store, env.rank, env.world_size, seconds)
        # On rank 0's host its own name may stand for loopback, and so shows no way out. Another host's does.
        if "GLOO_SOCKET_IFNAME" not in os.environ and store.check([_OUTSIDE_KEY]):
            set_socket_interfaces(replace(env, address=store.get(_OUTSIDE_KEY).decode()))
        # The script's own collectives use this group, so it keeps torch's usual timeout.
        dist.init_process_group(backend, store=store, rank=env.rank, world_size=env.world_size)
    except RuntimeError as error:
        raise LostContactError(
            f"Rank {env.rank} could not join the other ranks through {env.address}:{env.port}. Check that "
            "rank 0 started, and that GLOO_SOCKET_IFNAME names an interface which the other hosts reach. "
            f"torch said: {str(error).splitlines()[0]}"
        ) from error


def new_process_group(ranks: Sequence[int], backend: str, seconds: float) -> dist.ProcessGroup:
    """torch's `new_group`, safe under a default group that the script bound to a GPU with `device_id=`.

    There the ranks outside a new group call ncclCommSplit whatever its backend is, and would wait for ever
    for the members of a gloo group, who do not.
    """
    default = dist.group.WORLD
    assert default is not None
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        group: dist.ProcessGroup = dist.new_group(list(ranks), timedelta(seconds=seconds), backend)
    finally:
        default.bound_device_id = bound
    return group


def wait_for_ranks(store: dist.Store, rank: int, size: int, seconds: float) -> None:
    """A barrier on the store. It polls, since `store.wait` ignores Ctrl-C and cannot say who is missing."""
    keys = [f"shardwise/arrived/{each}" for each in range(size)]
    store.set(keys[rank], "")
    started = time.monotonic()
    while not store.check(keys):
        waited = time.monotonic() - started
        if waited > seconds and (missing := [each for each in range(size) if not store.check([keys[each]])]):
            raise LostContactError(
                f"Rank {rank} waited to join {name_ranks(missing)}, which did not arrive within the timeout "
                f"of {seconds:g} s. If the script is only slow to start there, raise Trainer's timeout. "
                f"{SAME_CALLS}"
            )
        time.sleep(min(0.002 + waited / 20, 0.5))


def launcher_serves_store() -> bool:
    """Whether the store is in the launcher's process, and not in rank 0's."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _open_store(env: RankEnv, timeout: timedelta) -> dist.Store:
    if env.address is None or env.port is None:
        raise InputError(
            f"This process is rank {env.rank} of {env.world_size}, but MASTER_ADDR or MASTER_PORT is not "
            "set, so it cannot find the others. Set both, or start the script with `shardwise run`."
        )
    address = LOOPBACK if env.one_host else env.address
    if env.rank == 0 and not launcher_serves_store():
        store = serve_store(address if env.one_host else "", env.port, timeout.total_seconds())
    else:
        store = dist.TCPStore(address, env.port, timeout=timeout)
    store.set_timeout(dist.default_pg_timeout)
    # torchrun's store outlives a restart, with the last attempt's addresses still in it.
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
