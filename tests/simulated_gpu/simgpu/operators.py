"""Giving torch's operators `cuda` kernels: their CPU kernels, or Python functions."""

from contextlib import contextmanager
from pathlib import Path

import torch
import torchgen

from simgpu import memory, native
from simgpu.counting import note_kernel, uncounted
from simgpu.traffic import distinct_bytes

# Their result, or its shape, must reach the host. An overload's name follows the dot.
_WAITING = [
    *("_local_scalar_dense.", "equal.", "nonzero.", "nonzero.out", "masked_select.", "masked_select.out"),
    *("_unique.", "_unique2.", "unique_dim.", "unique_consecutive.", "bincount.", "repeat_interleave.Tensor"),
]
# These have no CPU kernel of their own, and on `cuda` would look for cuDNN.
_ALSO_ON_THE_CPU = ["convolution", "convolution_backward"]

_library = torch.library.Library("aten", "IMPL")


def register_cpu_kernels():
    lists = _taking_cpu_scalars(), _WAITING, _ALSO_ON_THE_CPU
    native.library.simgpu_register_kernels(*(" ".join(f"aten::{x}" for x in each).encode() for each in lists))


def _taking_cpu_scalars():
    """Only operators that skip torch's generated device check take a 0-dim CPU tensor beside `cuda` ones."""
    declarations = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = declarations.read_text().split("\n- func: ")[1:]
    names = (entry.partition("(")[0] for entry in entries if "device_check: NoCheck" in entry)
    return [name if "." in name else f"{name}." for name in names]


def register_fused(operator, function):
    """Makes `function` a kernel. As in one CUDA launch, only its arguments and results take memory."""
    name, _, overload = operator.partition(".")
    declared = getattr(getattr(torch.ops.aten, name), overload or "default")._schema.arguments

    def kernel(*args, **kwargs):
        with torch.autocast("cuda", enabled=False), torch._C.DisableTorchFunction():
            with uncounted(), _free_scratch_memory():
                results = function(*args, **kwargs)
            values = [*args, *(kwargs.get(argument.name) for argument in declared[len(args) :])]
            new_bytes = 0 if "out" in kwargs else distinct_bytes(results)
            note_kernel(name, overload, [distinct_bytes(value) for value in values], new_bytes)
        return results

    _library.impl(operator, kernel, "CUDA")


@contextmanager
def _free_scratch_memory():
    peak_bytes = memory.peak_bytes()
    try:
        with memory.memory_cap(2**62):
            yield
    finally:
        memory.reset_peak(peak_bytes)
    if memory.used_bytes() > memory.cap_bytes():
        raise torch.OutOfMemoryError(
            f"CUDA out of memory, with {memory.used_bytes()} of {memory.cap_bytes()} bytes in use."
        )
