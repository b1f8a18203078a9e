"""On a machine without a GPU, ``torch.cuda`` does the CPU's work for the command, or none."""

import itertools
import time
from abc import ABCMeta
from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from .patching import called_by_user_code, replace

_CARD = SimpleNamespace(name="CPU", major=8, minor=0, total_memory=80 << 30, uuid="CPU")
_CARD.multi_processor_count = 1


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end._time - self._time)

    def query(self) -> bool:
        return True

    wait = synchronize = _nothing


class Stream:
    cuda_stream = 0
    device = torch.device("cuda")
    __init__ = wait_stream = wait_event = synchronize = __enter__ = __exit__ = _nothing

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def query(self) -> bool:
        return True


_ANSWERS: dict[str, Any] = {
    "current_stream": Stream(),
    "default_stream": Stream(),
    "stream": nullcontext(),
    "get_device_name": _CARD.name,
    "get_device_properties": _CARD,
    "get_device_capability": (_CARD.major, _CARD.minor),
    "mem_get_info": (_CARD.total_memory, _CARD.total_memory),
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "init": None,
    "synchronize": None,
    "reset_peak_memory_stats": None,
    "reset_max_memory_allocated": None,
    "set_per_process_memory_fraction": None,
}


def emulate_cuda_on_cpu() -> None:
    """Replace ``torch.cuda``'s streams, events and memory functions for a machine without a GPU."""
    owners = torch.cuda, getattr(torch, "accelerator", None)
    for owner, (name, answer) in itertools.product(owners, _ANSWERS.items()):
        if not hasattr(owner, name):
            continue

        @replace(owner, name)
        def replaced(original: Any, *args: Any, _answer: Any = answer, **kwargs: Any) -> Any:
            return _answer if called_by_user_code() else original(*args, **kwargs)

    for stand_in in (Stream, Event):
        real = getattr(torch.cuda, stand_in.__name__)
        if isinstance(real, ABCMeta):  # in torch 2.4, whose Dynamo insists on the base class
            real.register(stand_in)
        setattr(torch.cuda, stand_in.__name__, stand_in)

    @replace(import_module("torch.cuda.nccl"), "version")
    def nccl_version(original: Any) -> Any:
        """The DDP of torch 2.4 logs it, also in a build that has no NCCL."""
        return original() if hasattr(torch._C, "_nccl_version") else (0, 0, 0)

    @replace(import_module("torch.distributed.device_mesh").DeviceMesh, "__init__")
    def new_mesh(original: Any, self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)
