"""`torch.cuda`, patched from below: the functions of `torch._C` that a CPU build leaves out."""

from types import SimpleNamespace

import torch

from simgpu import native
from simgpu.communicator import finish_all_collectives
from simgpu.native import state

_wait_for_device = torch._C._accelerator_synchronizeDevice


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)

    def record_event(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        event = super().__new__(cls, "cuda", blocking=blocking)
        event._timer = torch.Event("cuda", enable_timing=enable_timing)  # `elapsed_time` takes no subclass.
        return event

    def record(self, stream=None):
        stream = torch.cuda.current_stream() if stream is None else stream
        super().record(stream)
        self._timer.record(stream)

    def elapsed_time(self, end_event):
        return self._timer.elapsed_time(end_event._timer)


def install():
    _install_devices()
    _install_streams()
    _install_memory()
    _install_data_parallel()
    torch._TorchCompileInductorWrapper.__call__ = _compile_without_triton


def _install_devices():
    torch._C._cuda_init = _make_default_generators
    torch._C._cuda_getDeviceCount = lambda: state.device_count
    torch._C._cuda_getDevice = native.current_device
    torch._C._cuda_setDevice = _set_device
    torch._C._cuda_getArchFlags = lambda: None
    torch.cuda._device_count_nvml = lambda: -1
    torch.cuda._exchange_device = _exchange_device
    torch.cuda._maybe_exchange_device = lambda index: _exchange_device(index)  # Dynamo wants two functions.
    torch.cuda._get_device_properties = _properties


def _make_default_generators():
    torch.cuda._tls.is_initializing = state.hand_out_default_generators = True
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{i}") for i in range(state.device_count))
    state.hand_out_default_generators = False


def _set_device(index):
    torch.cuda._lazy_init()
    _exchange_device(index)


def _exchange_device(index):
    if index >= state.device_count:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return native.exchange_device(index) if index >= 0 else -1


def _properties(index):
    """An A100's, but for the name and the memory."""
    return SimpleNamespace(
        name="Simulated GPU",
        uuid=f"simulated-{index}",
        pci_bus_id=index,
        total_memory=state.cap_bytes,
        major=8,
        minor=0,
        multi_processor_count=108,
        clock_rate=1_410_000,
        memory_clock_rate=1_593_000,
        memory_bus_width=5120,
    )


def _install_streams():
    torch.cuda.Stream, torch.cuda.Event = Stream, Event
    torch._C._cuda_getCurrentStream = _current_stream
    torch._C._cuda_getDefaultStream = lambda index: (0, *_current_stream(index)[1:])
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch._C._cuda_setStream = lambda **identity: torch._C._accelerator_setStream(torch.Stream(**identity))
    torch._C._cuda_synchronize = lambda: _synchronize(native.current_device())
    torch._C._accelerator_synchronizeDevice = _synchronize
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False


def _current_stream(index):
    stream = torch._C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _synchronize(index):
    finish_all_collectives()
    _wait_for_device(index)


def _install_memory():
    torch._C._cuda_emptyCache = lambda: None
    torch._C._cuda_memoryStats = _memory_stats
    torch._C._cuda_resetPeakMemoryStats = _reset_peak
    torch.cuda._cudart = SimpleNamespace(
        cudaMemGetInfo=lambda index: (state.cap_bytes - state.used_bytes[index], state.cap_bytes)
    )
    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = _new_storage, _resize_storage


def _memory_stats(index):
    sizes = {"all": {"current": state.used_bytes[index], "peak": state.peak_bytes[index]}}
    return {"allocated_bytes": sizes, "reserved_bytes": sizes}


def _reset_peak(index):
    state.peak_bytes[index] = state.used_bytes[index]


def _new_storage(cls, *args, device=None, **kwargs):
    if device is not None and torch.device(device).type == "cuda":
        return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()
    return torch._C.StorageBase.__new__(
        cls, *args, **kwargs, **({} if device is None else {"device": device})
    )


def _resize_storage(storage, size_bytes):
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size_bytes)
    if not native.library.simgpu_resize_storage(storage._cdata, size_bytes):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size_bytes} bytes.")
    return storage


def _install_data_parallel():
    """The copies between devices that `nn.DataParallel` makes."""

    def broadcast(tensors, devices, buffer_bytes):
        return [[tensor.detach().to(f"cuda:{index}") for tensor in tensors] for index in devices]

    def scatter(tensor, devices, sizes, dim, streams):
        parts = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
        return [part.to(f"cuda:{index}") for part, index in zip(parts, devices, strict=False)]

    def gather(tensors, dim, index):
        return torch.cat([tensor.to("cpu" if index == -1 else f"cuda:{index}") for tensor in tensors], dim)

    torch._C._broadcast_coalesced, torch._C._scatter, torch._C._gather = broadcast, scatter, gather


def _compile_without_triton(inductor, graph, inputs, config_patches=None):
    """`torch.compile`'s default backend captures and partitions as usual, and then generates no kernels."""
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
