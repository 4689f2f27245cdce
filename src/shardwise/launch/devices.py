"""How many processes a host gets, and how many threads each."""

import os

import torch

from shardwise.errors import InputError
from shardwise.launch.failures import show_note
from shardwise.profiling.capacity import usable_cores

MAX_SHARING_DEVICES = 8
"""So many CPU devices may share fewer cores, to try a layout out on a small machine."""


def count_devices(wanted: int | None) -> int:
    """`wanted` if this host can run as many ranks. By default all its GPUs, else all its cores."""
    gpus, cores = torch.cuda.device_count(), usable_cores()
    if wanted is None:
        return gpus or cores
    if type(wanted) is not int or wanted < 1:
        raise InputError(f"{wanted!r} is not a number of devices. Ask for 1 or more, or leave it out.")
    if gpus and wanted > gpus:
        raise InputError(
            f"{wanted} devices were asked for, but this host has {gpus} GPU{'s' * (gpus > 1)}. Ask for "
            f"{gpus} or fewer, add hosts, or hide the GPUs with CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    if not gpus and wanted > max(cores, MAX_SHARING_DEVICES):
        sharing = f" (up to {MAX_SHARING_DEVICES} may share them)" if cores < MAX_SHARING_DEVICES else ""
        raise InputError(
            f"{wanted} devices were asked for, but this host has no GPU and {cores} CPU "
            f"core{'s' * (cores > 1)}. Ask for {cores} or fewer{sharing}, or add hosts."
        )
    if not gpus and wanted > cores:
        show_note(
            f"{wanted} devices share {cores} CPU core{'s' * (cores > 1)}: results hold, timings do not."
        )
    return wanted


def threads_per_device(devices: int) -> str:
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // devices))
