"""What ``torch.cuda`` needs of a CUDA build: devices, streams, events, memory and storages."""

import os
import time
import types

import _simulated_cuda as native
import numpy as np
import torch

counters = native.counters
cuda = torch.cuda


def card_bytes():
    return int(float(os.environ.get("SIMULATED_CUDA_GIB", 80)) * 2**30)


def start():
    """The variables are read when CUDA starts, so that a forked process can have its own."""
    native.set_up(card_bytes())


def start_cuda():
    if not device_count():
        raise RuntimeError("No CUDA GPUs are available")
    start()
    cuda.default_generators = tuple(map(native.default_generator, range(device_count())))


def nothing(*args, **kwargs):
    return None


def device_count():
    return len(native.visible())


def exchange_device(index):
    if index < 0:
        return -1
    previous = native.current_device()
    native.set_device(index)
    return previous


def set_device(index):
    cuda._lazy_init()  # first, so that a seed that is waiting goes to device 0
    native.set_device(index)


def index_of(device):
    return cuda._get_device_index(device, optional=True)


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, device=None, priority=0, **fields):
        index = fields.get("device_index", index_of(device))
        return super().__new__(cls, stream_id=0, device_index=index, device_type=1)

    wait_stream = wait_event = nothing

    def record_event(self, event=None):
        return event or Event()


class Event:
    def __init__(self, *args, **kwargs):
        self.record()

    def record(self, stream=None):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)

    def query(self):
        return True

    wait = synchronize = nothing


def properties(device=None):
    cuda._lazy_init()
    index = index_of(device)
    assert 0 <= index < device_count(), "Invalid device id"
    found = {"name": "Simulated GPU", "major": 8, "minor": 0, "multi_processor_count": 108}
    if "SIMULATED_CUDA_LIKE_TORCH_2_4" not in os.environ:
        found["uuid"] = card_uuids()[native.visible()[index]]
    return types.SimpleNamespace(total_memory=card_bytes(), **found)


def card_uuids():
    """SIMULATED_CUDA_FIRST_CARD hides the cards before it, as the cgroup of a SLURM task does."""
    first = int(os.environ.get("SIMULATED_CUDA_FIRST_CARD", 0))
    return [f"simulated-{first + n}" for n in range(int(os.environ["SIMULATED_CUDA_GPUS"]))]


def memory_stats(device=None):
    now = counters()
    allocated, reserved = native.memory_on(index_of(device))
    return {
        "allocation": {"all": {"allocated": now["allocations"]}},
        "allocated_bytes": {"all": {"current": allocated, "peak": now["peak"]}},
        "reserved_bytes": {"all": {"current": reserved, "peak": now["peak"]}},
        "num_ooms": now["ooms"],
        "num_alloc_retries": 0,
    }


def free_and_total(device=None):
    cuda._lazy_init()
    return card_bytes() - native.used_on(index_of(device)), card_bytes()


def peaks(path):
    """The most bytes that all processes together have held on each card, from the cards' file."""
    return np.fromfile(path, np.int64).reshape(16, -1)[:, 0].tolist()


def attach_observer(observer):
    native.on_oom(lambda index, size: observer(index, size, card_bytes(), free_and_total(index)[0]))


def mark_fork():
    if cuda._initialized:
        cuda._is_in_bad_fork = lambda: True


start()
os.register_at_fork(after_in_child=mark_fork)
vars(torch._C).update(
    _nccl_version=lambda: 0,
    _nccl_version_suffix=lambda: b"",
    _cuda_init=start_cuda,
    _cuda_getDeviceCount=device_count,
    _cuda_getDevice=native.current_device,
    _cuda_setDevice=set_device,
    _cuda_getCurrentStream=lambda index: (0, index, 1),
    _cuda_getDefaultStream=lambda index: (0, index, 1),
    _cuda_getCurrentRawStream=lambda index: 0,
    _cuda_setStream=nothing,
    _cuda_synchronize=nothing,
    _cuda_emptyCache=native.empty_cache,
    _cuda_attach_out_of_memory_observer=attach_observer,
    _cuda_memoryStats=memory_stats,
    _cuda_resetPeakMemoryStats=lambda device: native.reset_peak(),
    _cuda_setMemoryFraction=lambda fraction, device: native.set_limit(int(fraction * card_bytes())),
    _cuda_set_sync_debug_mode=native.set_sync_debug_mode,
    _cuda_get_sync_debug_mode=lambda: counters()["sync_debug_mode"],
    _cuda_getArchFlags=lambda: "sm_80",
)
vars(cuda).update(
    _cudart=types.SimpleNamespace(),
    _exchange_device=exchange_device,
    _maybe_exchange_device=exchange_device,
    _device_count_nvml=device_count,
    _raw_device_uuid_nvml=card_uuids,
    get_device_properties=properties,
    is_current_stream_capturing=lambda: False,
    is_bf16_supported=lambda *args, **kwargs: True,
    mem_get_info=free_and_total,
    Stream=Stream,
    Event=Event,
)
cuda._lazy_seed_tracker = type(cuda._lazy_seed_tracker)()


def check_capabilities():
    """A CUDA build asks this of every device as it starts."""
    for index in range(cuda.device_count()):
        cuda.get_device_capability(index)


cuda._lazy_call(check_capabilities)


# A CPU build refuses to make or resize a storage on "cuda".
def new_storage(cls, *args, device=None, **kwargs):
    if device is not None and torch.device(device).type == "cuda":
        with torch._C.DisableTorchFunction():  # which no mode would see in a CUDA build
            return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()
    if device is not None:
        kwargs["device"] = device
    return torch._C.StorageBase.__new__(cls, *args, **kwargs)


def resize_storage(storage, size):
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    native.resize_storage(storage, size)
    return storage


torch.UntypedStorage.__new__ = staticmethod(new_storage)
torch.UntypedStorage.resize_ = resize_storage
