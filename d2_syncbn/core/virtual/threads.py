"""What a virtual rank needs to take turns with others: a thread, and its own random generators.

Threads are needed because a rank must pause in the middle of a forward or a backward. They are kept
between steps, since cuDNN, cuBLAS and oneDNN keep their plans per thread.
"""

import ctypes
import queue
import random
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from ..sampling.seeds import seed_rng


def _serve(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    for job in iter(jobs.get, None):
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


class ThreadSettings:
    """The caller's thread-local settings of torch, which a new thread does not inherit."""

    def __init__(self) -> None:
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._threads = torch.get_num_threads()
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        self.casts = {device: torch.get_autocast_dtype(device) for device in devices}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Make this thread compute as any other rank's does. Autocast is off in the block."""
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)
        with ExitStack() as stack:
            for device in self.casts:
                stack.enter_context(torch.autocast(device, enabled=False))
            # The cache of cast weights serves all threads, and any of them can empty it.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            if self._inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self._grad))
            # All ranks would otherwise share a GPU's one autograd thread, and the first to pause
            # in its backward would block the others.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            # TorchScript rounds differently once it has run twice, whichever ranks ran it.
            stack.enter_context(torch.jit.optimized_execution(False))
            yield


class Generators:
    """One rank's state of the global random generators, which serve all ranks in turn."""

    def __init__(self) -> None:
        self._bits = np.random.MT19937(0)
        # Copying NumPy's state is slow, so it is copied only if the rank has drawn from it. The
        # first draw after seeding changes the state's first word, which is cheap to read.
        self._first_word = ctypes.c_uint64.from_address(self._bits.ctypes.state_address)

    def seed(self, seed: int) -> None:
        np.random.set_bit_generator(self._bits)
        seed_rng(seed, device=True)
        self._seeded_word = self._first_word.value

    def save(self) -> None:
        self._torch = [torch.default_generator]
        if torch.cuda.is_initialized():
            self._torch.append(torch.cuda.default_generators[torch.cuda.current_device()])
        self._states = [generator.get_state() for generator in self._torch]
        self._python = random.getstate()
        # The full state also holds a spare normal value, which set_bit_generator drops.
        has_drawn = self._first_word.value != self._seeded_word
        self._numpy: Any = np.random.get_state() if has_drawn else None

    def restore(self) -> None:
        for generator, state in zip(self._torch, self._states):
            generator.set_state(state)
        random.setstate(self._python)
        np.random.set_bit_generator(self._bits)
        if self._numpy is not None:
            np.random.set_state(self._numpy)
