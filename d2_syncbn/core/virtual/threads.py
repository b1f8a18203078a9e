"""Running each virtual rank in a thread of its own, one at a time.

Threads are needed because a rank must pause in the middle of a forward or a backward. They are kept
between steps, since cuDNN, cuBLAS and oneDNN keep their plans per thread.
"""

import queue
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..comm.context import Request, VirtualRank, current
from ..sampling.seeds import rng_state, seed_rng, set_rng_state

_SECONDS_TO_UNWIND = 5.0


class _Cancelled(BaseException):
    """Unwinds a virtual rank after another has failed. ``except Exception`` does not catch it."""


@dataclass(frozen=True)
class Ended:
    result: Any = None
    error: BaseException | None = None


def _serve(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while (job := jobs.get()) is not None:
        job()
        del job  # an idle thread must keep no model and no process group alive


class Worker:
    """A thread that ends with this object. It is a daemon, so it never delays the process's end."""

    def __init__(self, number: int) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        name = f"virtual rank {number}"
        threading.Thread(target=_serve, args=(self.jobs,), name=name, daemon=True).start()
        stop: Any = weakref.finalize(self, self.jobs.put, None)
        stop.atexit = False  # a thread that ends while Python shuts down can abort the process


class Coroutine:
    """One virtual rank's work, which runs only while the caller waits in `resume`."""

    def __init__(
        self,
        worker: Worker,
        number: int,
        count: int,
        work: Callable[[VirtualRank], Any],
        seed: int,
    ) -> None:
        self._to_rank: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._to_caller: queue.SimpleQueue[Request | Ended] = queue.SimpleQueue()
        self._worker, self._work, self._seed = worker, work, seed
        self.number, self._count = number, count
        self._rng: Any = None
        self._started = self._cancelled = False
        self.state: Request | Ended | None = None  # None until it first pauses, and while it runs

    def resume(self, reply: Any = None) -> Request | Ended:
        """Let the rank run until it asks for a collective or ends."""
        self.state = None
        if self._started:
            if self._rng is not None:
                set_rng_state(self._rng)
                self._rng = None
            self._to_rank.put(reply)
        else:
            seed_rng(self._seed, device=True)
            self._started = True
            self._worker.jobs.put(self._job())
        self.state = self._to_caller.get()
        return self.state

    def keep_generators(self) -> None:
        """Call this before another rank runs, since the global generators serve them all."""
        self._rng = rng_state(device=True)

    def cancel(self) -> bool:
        """Unwind the rank, and tell whether its thread is free again."""
        self._cancelled = True
        self._to_rank.put(None)
        try:
            while self._started and not isinstance(self.state, Ended):
                self.state = self._to_caller.get(timeout=_SECONDS_TO_UNWIND)
        except queue.Empty:
            return False
        return True

    def _job(self) -> Callable[[], None]:
        """A new thread inherits none of torch's thread-local settings, so they are read here."""
        grad_enabled, threads = torch.is_grad_enabled(), torch.get_num_threads()
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

        def job() -> None:
            try:
                current.rank = VirtualRank(self.number, self._count, self._meet)
                if torch.get_num_threads() != threads:
                    torch.set_num_threads(threads)
                # The cache of cast weights serves all threads, and any of them can empty it.
                torch.set_autocast_cache_enabled(False)
                if stream is not None:
                    torch.cuda.set_device(stream.device)
                    torch.cuda.set_stream(stream)
                # All ranks would otherwise share a GPU's one autograd thread, and the first to
                # pause in its backward would block the others.
                with (
                    torch.set_grad_enabled(grad_enabled),
                    torch.autograd.set_multithreading_enabled(False),
                ):
                    outcome = Ended(self._work(current.rank))
            except BaseException as error:
                outcome = Ended(error=error)
            current.rank = None
            self._to_caller.put(outcome)

        return job

    def _meet(self, request: Request) -> Any:
        if not self._cancelled:
            self._to_caller.put(request)
            reply = self._to_rank.get()
        if self._cancelled:
            raise _Cancelled
        return reply
