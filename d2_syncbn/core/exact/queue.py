"""Running a group's collectives in the order of their calls, while the callers go on.

Over NCCL they are added to the caller's stream. Otherwise a thread for each group does them.
"""

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..memory import sharing

_SECONDS_AT_EXIT = 10.0


class Handle(dist.Work):
    """A collective that fills ``outputs``, on the streams of the call that asked for it."""

    def __init__(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._outputs = list(outputs)
        gpus = list({tensor.device for tensor in (*outputs, *inputs) if tensor.is_cuda})
        self._streams = [torch.cuda.current_stream(gpu) for gpu in gpus]
        self._is_inference = torch.is_inference_mode_enabled()
        self._gpus = gpus
        self._error: Exception | None = None
        self.ended = threading.Event()
        self._futures: list[Any] = []  # those that are not set yet
        self._lock = threading.Lock()

    def run(self, work: Callable[[], object]) -> None:
        """Do the collective in another thread than its caller's."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._is_inference))
            stack.enter_context(torch.no_grad())
            for stream in self._streams:
                stack.enter_context(torch.cuda.device(stream.device))
                stack.enter_context(torch.cuda.stream(stream))
            try:
                work()
            except Exception as error:
                self._error = error
            self.finish()

    def finish(self) -> None:
        with self._lock:
            self.ended.set()
        while self._futures:
            self._futures.pop().set_result(self._outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.ended.is_set():
            with sharing.waiting():
                if not self.ended.wait(timeout.total_seconds() if timeout else None):
                    raise RuntimeError(f"The collective has not ended after {timeout}.")
        self.result()
        for stream in self._streams:
            waiting = torch.cuda.current_stream(stream.device)
            if waiting != stream:
                waiting.wait_stream(stream)
        return True

    def is_completed(self) -> bool:
        return self.ended.is_set()

    def result(self) -> list[Tensor]:
        if self._error is not None:
            raise self._error
        return self._outputs

    def get_future(self) -> Any:
        future: Any = torch.futures.Future(devices=self._gpus)  # type: ignore[arg-type]
        # C++ would take an exception that Python has set for a value, but not one that it raised.
        checked = future.then(lambda _: self.result())
        with self._lock:
            if self.ended.is_set():
                future.set_result(self._outputs)
            else:
                self._futures.append(future)
        return checked


class Queue:
    """One group's collectives. Its thread lives while any are left."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Handle, Callable[[], object]]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        _queues.add(self)

    def submit(self, handle: Handle, work: Callable[[], object]) -> None:
        if threading.current_thread() is self._thread:
            # A future's callback may wait for what it starts, as DDP's PowerSGD hook does.
            handle.run(work)
            return
        with self._lock:
            self._jobs.append((handle, work))
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, daemon=True)
                self._thread.start()

    def perform(self, work: Callable[[], object]) -> None:
        """Do ``work`` in the caller's thread, after all that was submitted."""
        with sharing.waiting():
            self.drain()
            work()

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._thread = None
                    return
                handle, work = self._jobs.popleft()
            handle.run(work)

    def drain(self, timeout: float | None = None) -> None:
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join(timeout)


_queues: weakref.WeakSet[Queue] = weakref.WeakSet()


@atexit.register
def _drain_all() -> None:
    """The other ranks may be waiting for a collective that this one has not waited for."""
    for queue in list(_queues):
        queue.drain(_SECONDS_AT_EXIT)
