"""The memory of the current device. All devices have the same cap."""

from contextlib import contextmanager

from simgpu.native import current_device, state


def used_bytes():
    return state.used_bytes[current_device()]


def peak_bytes():
    return state.peak_bytes[current_device()]


def reset_peak(at_least_bytes=0):
    state.peak_bytes[current_device()] = max(at_least_bytes, used_bytes())


def cap_bytes():
    return state.cap_bytes


def set_cap_bytes(size_bytes):
    state.cap_bytes = size_bytes


@contextmanager
def memory_cap(size_bytes):
    """Inside, an allocation that takes a device past `size_bytes` raises `torch.OutOfMemoryError`."""
    before = cap_bytes()
    set_cap_bytes(size_bytes)
    try:
        yield
    finally:
        set_cap_bytes(before)
