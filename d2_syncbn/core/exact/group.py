"""The exact backend's process group, which stands in front of a gloo or NCCL one, its carrier."""

import atexit
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .operations import Collectives
from .transport import Transport, fill

# An old torch holds the GIL while it destroys a gloo group, whose threads may be waiting for it.
_never_destroyed: list[Any] = []


@cache
def _pause_at_exit() -> None:
    """Give gloo's threads the GIL before Python shuts down.

    They need it to free the tensors of their last collective, and a thread that still waits for it
    at the shutdown aborts the process.
    """
    atexit.register(time.sleep, 0.1)


class _Arriving(dist.Work):
    """A receive into host memory, whose values go on to the GPU when it is waited for."""

    def __init__(self, work: Any, tensor: Tensor, values: Tensor) -> None:
        super().__init__()
        self._work = work
        self._tensor = tensor
        self._values = values

    def wait(self, *timeout: Any) -> bool:
        self._work.wait(*timeout)
        fill(self._tensor, self._values)
        return True

    def _source_rank(self) -> int:
        return self._work._source_rank()


class ExactGroup(Collectives, ProcessGroup):  # type: ignore[misc]
    """A process group that has the ranks of ``carrier``, and adds in the order of `tree`."""

    def __init__(self, carrier: Any) -> None:
        ProcessGroup.__init__(self, carrier.rank(), carrier.size())  # type: ignore[call-arg]
        self.transport = Transport(carrier)
        _pause_at_exit()
        if torch.__version__ < "2.7":
            _never_destroyed.append(carrier)
        for device in carrier._device_types:  # torch keeps a group's name in its backends
            backend = carrier._get_backend(device)
            kinds = ProcessGroup.BackendType
            kind = kinds.NCCL if backend.name() == "nccl" else kinds.GLOO
            self._register_backend(device, kind, backend)

    def _done(self, outputs: Sequence[Tensor] = (), values: Any = ()) -> Any:
        done = super()._done(outputs, values)
        if torch.__version__ >= "2.7":
            return done
        # Older versions let a Python handle die while DDP still holds it.
        native: Any = torch._C._distributed_c10d
        return native._create_work_from_future(done.get_future())

    def barrier(self, opts: Any = None) -> Any:
        self.transport.stack(torch.zeros(1, device="cpu")).cpu()  # the host waits too
        return self._done()

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        return self.transport.carrier.send([self.transport.carried(tensors[0])], peer, tag)

    def _receive(self, method: str, tensor: Tensor, *where: int) -> Any:
        values = self.transport.carried(tensor)
        work = getattr(self.transport.carrier, method)([values], *where)
        return work if values.device == tensor.device else _Arriving(work, tensor, values)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        return self._receive("recv", tensors[0], peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Any:
        return self._receive("recv_anysource", tensors[0], tag)

    def name(self) -> str:
        return self.transport.carrier.name()

    def monitored_barrier(self, *args: Any, **kwargs: Any) -> None:
        self.transport.carrier.monitored_barrier(*args, **kwargs)

    def get_group_store(self) -> dist.Store:
        return self.transport.carrier.get_group_store()

    def _get_sequence_number_for_group(self) -> int:
        return self.transport.carrier._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self) -> None:
        self.transport.carrier._set_sequence_number_for_group()

    def _has_hooks(self) -> bool:
        return False

    _get_backend_name = name
    getBackendName = name  # what torch 2.4 calls from C++


def is_exact(group: object) -> bool:
    return isinstance(group, ExactGroup)


def transport_of(group: ProcessGroup) -> Transport:
    return group.transport if isinstance(group, ExactGroup) else Transport(group)
