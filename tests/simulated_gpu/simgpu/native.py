"""The C++ device, through ctypes. It registers torch's CUDA hooks as it loads."""

import ctypes
import os
import sys
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int64, c_size_t, c_void_p
from importlib.util import find_spec

MAX_DEVICES = 16
DEVICE_BIT = 1 << 55
ATTENTION_BACKENDS = {"math": 0, "flash": 1, "cudnn": 3}

OnWait = CFUNCTYPE(None, c_char_p)
BeforeKernel = CFUNCTYPE(None)
AfterKernel = CFUNCTYPE(None, c_char_p, c_char_p, POINTER(c_int64), c_int64)


class State(ctypes.Structure):
    """`State` of device/state.h."""

    _fields_ = (
        ("used_bytes", c_int64 * MAX_DEVICES),
        ("peak_bytes", c_int64 * MAX_DEVICES),
        ("cap_bytes", c_int64),
        ("device_count", c_int64),
        ("attention", c_int64),
        ("hand_out_default_generators", c_bool),
        ("on_wait", OnWait),
        ("before_kernel", BeforeKernel),
        ("after_kernel", AfterKernel),
    )


if "torch" in sys.modules:
    raise ImportError("simgpu must load before torch. Start Python with tests/simulated_gpu/run.")

library = ctypes.CDLL(find_spec("_simgpu_device").origin)
library.simgpu_state.restype = POINTER(State)
library.simgpu_resize_storage.argtypes = c_void_p, c_size_t
library.simgpu_resize_storage.restype = c_bool
library.simgpu_begin_flight.argtypes = c_int64, c_void_p, c_size_t, c_bool, c_char_p
library.simgpu_end_flight.argtypes = (c_int64,)
state = library.simgpu_state().contents
state.device_count = int(os.environ.get("SIM_GPUS", 2))  # torch asks for it while it is imported.


def configure():
    if not 1 <= state.device_count <= MAX_DEVICES:
        raise ValueError(f"SIM_GPUS is {state.device_count}. Set it to between 1 and {MAX_DEVICES}.")
    attention = os.environ.get("SIM_ATTENTION", "flash")
    if attention not in ATTENTION_BACKENDS:
        raise ValueError(f"SIM_ATTENTION is {attention!r}. Set it to one of {', '.join(ATTENTION_BACKENDS)}.")
    state.attention = ATTENTION_BACKENDS[attention]
    state.cap_bytes = int(os.environ.get("SIM_BYTES", 2**30))


def exchange_device(index):
    """Makes a device this thread's current one, and returns the one before."""
    return library.simgpu_exchange_device(index)


def current_device():
    return exchange_device(-1)


def host_address(tensor):
    return tensor.data_ptr() & ~DEVICE_BIT
