"""The exact backend's process group, which stands in front of a gloo or NCCL one, its carrier."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ..memory import sharing
from ..uncompiled import keep_uncompiled
from .operations import Collectives
from .queue import Handle, Queue
from .transport import Transport, fill

# An old torch holds the GIL while it destroys a gloo group, whose threads may be waiting for it.
_never_destroyed: list[Any] = []
# It also lets a Python handle die while DDP still holds it.
_recent_handles: deque[Handle] = deque(maxlen=32)


@cache
def _pause_at_exit() -> None:
    """Give gloo's threads the GIL before Python shuts down.

    They need it to free the tensors of their last collective, and a thread that still waits for it
    at the shutdown aborts the process.
    """
    atexit.register(time.sleep, 0.1)


class _Message(dist.Work):
    """A send or a receive through the host.

    Args:
        arrive: copies what was received on to the GPU.
    """

    def __init__(self, work: Any, arrive: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._work = work
        self._arrive = arrive
        self._waiter: Future[Any] | None = None
        self._has_arrived = False

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self._has_arrived:
            return True
        with sharing.waiting():
            if self._waiter is None:
                self._work.wait(timeout)
            else:
                self._waiter.result(timeout.total_seconds() or None)
        self._finish()
        return True

    def _finish(self) -> None:
        if self._arrive is not None and not self._has_arrived:
            self._arrive()
        self._has_arrived = True

    def is_completed(self) -> bool:
        """gloo notices the end of a message only in a wait, so a thread has to do that."""
        if self._waiter is None and not self._has_arrived:
            self._waiter = Future()
            threading.Thread(target=self._wait_in_background, daemon=True).start()
        if self._waiter is not None and self._waiter.done():
            self._waiter.result()
            self._finish()
        return self._has_arrived

    def _wait_in_background(self) -> None:
        assert self._waiter is not None
        try:
            self._waiter.set_result(self._work.wait())
        except Exception as error:
            self._waiter.set_exception(error)

    def _source_rank(self) -> int:
        return self._work._source_rank()


class ExactGroup(Collectives, ProcessGroup):  # type: ignore[misc]
    """A process group that has the ranks of ``carrier``, and adds in the order of `tree`."""

    def __init__(self, carrier: Any) -> None:
        ProcessGroup.__init__(self, carrier.rank(), carrier.size())  # type: ignore[call-arg]
        self.transport = Transport(carrier)
        self._queue = Queue()
        _pause_at_exit()
        if torch.__version__ < "2.7":
            _never_destroyed.append(carrier)
        for device in carrier._device_types:  # torch keeps a group's name in its backends
            backend = carrier._get_backend(device)
            kinds = ProcessGroup.BackendType
            kind = kinds.NCCL if backend.name().startswith("nccl") else kinds.GLOO
            self._register_backend(device, kind, backend)

    def _start(
        self,
        work: Callable[[], object],
        opts: Any,
        outputs: Sequence[Tensor] = (),
        inputs: Sequence[Tensor] = (),
    ) -> Handle:
        handle = Handle(outputs, inputs)
        if torch.__version__ < "2.7":
            _recent_handles.append(handle)
        tensors = (*outputs, *inputs)
        # Over NCCL, the work only adds to the stream.
        if getattr(opts, "asyncOp", True) and not any(map(self.transport.is_on_nccl, tensors)):
            sharing.track_collective(tensors, handle.ended.is_set)
            sharing.release_turn_after_backward()
            self._queue.submit(handle, work)
        else:
            self.perform(work, tensors)
            handle.finish()
        return handle

    def perform(self, work: Callable[[], object], tensors: Sequence[Tensor] = ()) -> None:
        """Do a collective that uses ``tensors``, in its place among the group's others."""
        ended = threading.Event()
        sharing.track_collective(tensors, ended.is_set)
        try:
            self._queue.perform(work)
        finally:
            ended.set()

    def all_reduce_now(self, values: Tensor, op: str) -> None:
        """Reduce and wait for that, without the cost of torch's wrappers."""
        self.perform(partial(self.transport.all_reduce, values, op), [values])

    def barrier(self, opts: Any = None) -> Any:
        if self.transport.has_nccl:
            return self.transport.carrier.barrier(opts or dist.BarrierOptions())
        return super().barrier(opts)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        work = self.transport.carrier.send([self.transport.carried(tensors[0])], peer, tag)
        return work if self.transport.is_on_nccl(tensors[0]) else _Message(work)

    def _receive(self, method: str, tensor: Tensor, *where: int) -> Any:
        values = self.transport.carried(tensor)
        work = getattr(self.transport.carrier, method)([values], *where)
        if values.device != tensor.device:
            return _Message(work, partial(fill, tensor, values))
        return work if tensor.is_cuda else _Message(work)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        return self._receive("recv", tensors[0], peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Any:
        return self._receive("recv_anysource", tensors[0], tag)

    def name(self) -> str:
        return self.transport.carrier.name()

    def monitored_barrier(self, *args: Any, **kwargs: Any) -> None:
        self.perform(partial(self.transport.carrier.monitored_barrier, *args, **kwargs))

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


for _class in (Collectives, ExactGroup, Handle):  # DDP calls them from inside a compiled forward
    keep_uncompiled(*vars(_class).values())
