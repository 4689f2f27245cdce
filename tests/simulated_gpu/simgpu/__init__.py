"""Simulated GPUs: `cuda` devices and an `nccl` backend for the CPU build of torch. See ../README.md."""

import os

from simgpu import native  # It must load before torch does.

# isort: split
from simgpu import attention, kernels, nccl, operators, torch_cuda
from simgpu.communicator import failing_collectives, open_communicators
from simgpu.counting import Collective, Counts, count
from simgpu.memory import cap_bytes, memory_cap, peak_bytes, reset_peak, set_cap_bytes, used_bytes

__all__ = [
    "Collective",
    "Counts",
    "cap_bytes",
    "count",
    "failing_collectives",
    "memory_cap",
    "open_communicators",
    "peak_bytes",
    "reset_peak",
    "set_cap_bytes",
    "used_bytes",
]

os.environ.setdefault("USE_HUB_KERNELS", "0")  # On a GPU, transformers would fetch CUDA binaries.
native.configure()
attention.register()
kernels.register()
operators.register_cpu_kernels()  # Last, since it takes the operators that have no kernel yet.
torch_cuda.install()
nccl.install()
