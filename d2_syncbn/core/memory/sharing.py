"""Telling this process's `SharedGPU` what the rank is doing, through torch's public hooks."""

import os
import platform
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._pytree import tree_leaves

from ..errors import InputError
from .gpu import SharedGPU
from .memory_table import SharedMemoryTable

# While the ranks have room, the first module calls of a pass show whether its input has grown. If
# it has not, few of the others need to read the allocator.
_FIRST_CALLS = 8
_CALLS_PER_READING = 32
_TICK_SECONDS = 0.02
# A rank that allocates nothing is idle after these times, if it sleeps and if it spins.
_SLEEPING_SECONDS = 0.2
_SPINNING_SECONDS = 5.0


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@cache
def _enable_expandable_segments() -> None:
    """Without them, one live tensor keeps its entire segment from the other ranks.

    Older systems cannot share such memory between processes, so the model's parameters are made
    before this. The user's own settings stay, and so do those of WSL, whose drivers may fail.
    """
    has_own = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    if has_own or "microsoft" in platform.release().lower():
        return
    configure = getattr(torch._C, "_accelerator_setAllocatorSettings", None)  # from torch 2.9
    (configure or torch.cuda.memory._set_allocator_settings)("expandable_segments:True")


def _is_running(thread: int) -> bool:
    """Whether the thread computes or waits for a processor. A wait for the GPU counts too."""
    with suppress(OSError):
        return Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(") ")[2][0] == "R"
    return False


class _Calls(threading.local):
    def __init__(self) -> None:
        self.modules: list[nn.Module] = []  # those whose forward is running, the outermost first
        self.count = 0
        self.runs_model = False


class SharingHooks:
    """Watches a rank of a machine whose ranks may share GPUs, from the moment that CUDA starts."""

    def __init__(self, memory_table: SharedMemoryTable) -> None:
        self.gpu = SharedGPU(memory_table)
        self._calls = _Calls()
        self._has_graphs = False  # a CUDA graph knows tensors by their addresses
        self._backward = -1  # the last one at whose end the rank hands over
        self._handles = ExitStack()
        self._is_over = False

    def start(self) -> None:
        if self._is_over:
            return
        self._handles.enter_context(register_module_forward_pre_hook(_before_module))
        self._handles.enter_context(register_module_forward_hook(_after_module, always_call=True))
        self._handles.enter_context(register_optimizer_step_pre_hook(_before_step))
        self._handles.enter_context(register_optimizer_step_post_hook(_after_step))
        self.gpu.memory_table.heartbeat()
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        self._is_over = True
        self._handles.close()

    def is_active(self) -> bool:
        if self.gpu.device is None:
            return False
        is_capturing = torch.cuda.is_current_stream_capturing()
        self._has_graphs |= is_capturing
        return not is_capturing

    def before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        calls = self._calls
        gpu = self.gpu
        if not calls.modules and not _in_backward() and not self._begin_forward(module):
            return
        calls.modules.append(module)
        calls.count += 1
        if calls.count < _FIRST_CALLS and args and isinstance(args[0], Tensor):
            with torch._C.DisableTorchFunction():
                gpu.track_input_size(args[0].numel())
        if (gpu.has_room and calls.count % _CALLS_PER_READING) or not self.is_active():
            return
        with torch._C.DisableTorchFunction():
            for value in args:
                gpu.offloader.track_graph(value)
            gpu.before_allocation()
            if gpu.has_turn and args and len(calls.modules) > 1:
                gpu.offloader.track_live_tensor(args[0])

    def _begin_forward(self, module: nn.Module) -> bool:
        """Whether the outermost module is the model, and not an augmentation or a loss."""
        parameter = next(module.parameters(), None)
        if parameter is None or not parameter.is_cuda:
            return False
        self.gpu.set_device(parameter.device)
        if self.gpu.memory_table.peers:
            _enable_expandable_segments()
        if self.is_active():
            self._calls.runs_model = True
            self._calls.count = -1
            self.gpu.in_forward = True
            self.gpu.begin_forward(module)
        return True

    def after_module(self, module: nn.Module, output: Any) -> None:
        calls = self._calls
        gpu = self.gpu
        if not calls.modules or calls.modules[-1] is not module:
            return
        calls.modules.pop()
        if not gpu.has_room:
            with torch._C.DisableTorchFunction():
                self._note_output(output)
        if not calls.modules and gpu.in_forward:
            gpu.end_forward()

    def _note_output(self, output: Any) -> None:
        offloader = self.gpu.offloader
        for value in [output] if isinstance(output, Tensor) else tree_leaves(output):
            offloader.track_graph(value)
        if self.gpu.has_turn:
            offloader.track_live_tensor(output)
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.register_hook(offloader.track_live_tensor)

    def track_collective(self, tensors: Iterable[Tensor], is_done: Callable[[], bool]) -> None:
        with torch._C.DisableTorchFunction():
            on_gpus = [tensor for tensor in tensors if tensor.is_cuda]
            self.gpu.offloader.track_collective(on_gpus, is_done)
            if on_gpus and self.gpu.device is None:
                self.gpu.set_device(on_gpus[0].device)

    def release_turn_after_backward(self) -> None:
        backward = torch._C._current_graph_task_id()
        if self.gpu.has_turn and backward not in (-1, self._backward):
            self._backward = backward
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(self.gpu.release_turn_between_steps)

    def _runs_model(self) -> bool:
        return self._calls.runs_model or _in_backward()

    def waiting(self) -> AbstractContextManager[None]:
        if self.is_active() and self._runs_model():
            return self.gpu.waiting(may_move_all=not self._has_graphs)
        return nullcontext()

    def _watch(self) -> None:
        """Release the turn and the memory of an idle rank, such as one that waits for a file."""
        gpu = self.gpu
        memory_table = gpu.memory_table
        progress = None
        allocated_at = ran_at = time.monotonic()
        while not self._is_over:
            is_busy = gpu.device is not None and any(
                r.ticket for r in (memory_table.own, *memory_table.peers)
            )
            slept_at = time.monotonic()
            time.sleep(_TICK_SECONDS if is_busy else 10 * _TICK_SECONDS)
            now = time.monotonic()
            memory_table.heartbeat()
            if not is_busy or self._is_over:
                continue
            before = progress
            progress = gpu.progress()
            if progress != before:
                allocated_at = ran_at = now
                continue
            if gpu.has_turn and any(map(_is_running, list(gpu.threads))):
                ran_at = min(now, ran_at + 3 * (now - slept_at))  # a loop that polls mostly sleeps
            with suppress(InputError):  # the host is full, which the rank will find out itself
                if not gpu.has_turn:
                    gpu.release_memory()
                elif now > min(ran_at + _SLEEPING_SECONDS, allocated_at + _SPINNING_SECONDS):
                    gpu.release_turn()


_current: SharingHooks | None = None


def share_gpus(memory_table: SharedMemoryTable | None) -> None:
    """Stop the hooks of an earlier job, and start sharing a GPU with the ranks in the table."""
    global _current
    if _current is not None:
        _current.stop()
    _current = None if memory_table is None else SharingHooks(memory_table)
    if _current is not None:
        torch.cuda._lazy_call(_current.start)


os.register_at_fork(after_in_child=lambda: share_gpus(None))


def current_shared_gpu() -> SharedGPU | None:
    """This rank's `SharedGPU`, or None if it shares no GPU or has not started CUDA."""
    if _current is None or not torch.cuda.is_initialized():
        return None
    if _current.gpu.device is None:
        _current.gpu.set_device(torch.device("cuda", torch.cuda.current_device()))
    return _current.gpu


# torch.compile traces the hooks of modules, and must find nothing in them.


def _before_module(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling() and _current is not None:
        _current.before_module(module, args)


def _after_module(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and _current is not None:
        _current.after_module(module, output)


def _before_step(optimizer: Any, *args: Any) -> None:
    if not torch.compiler.is_compiling() and _current is not None and _current.is_active():
        _current.gpu.before_step(optimizer)


def _after_step(*args: Any) -> None:
    if not torch.compiler.is_compiling() and _current is not None and _current.is_active():
        _current.gpu.after_step()


def track_collective(tensors: Iterable[Tensor], is_done: Callable[[], bool]) -> None:
    """Call this in the thread that starts a collective on ``tensors``, which must then not move."""
    if _current is not None:
        _current.track_collective(tensors, is_done)


def release_turn_after_backward() -> None:
    """Release the turn at the end of this backward, before DDP waits for its buckets in C++."""
    if _current is not None:
        _current.release_turn_after_backward()


def waiting() -> AbstractContextManager[None]:
    """The context of any wait for other ranks."""
    return nullcontext() if _current is None else _current.waiting()


def current_memory_table() -> SharedMemoryTable | None:
    """The table of this machine's ranks, or None if none of them shares a GPU."""
    return None if _current is None else _current.gpu.memory_table
