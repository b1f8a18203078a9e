"""Telling this process's `Card` what the rank is doing, through torch's public hooks."""

import os
import threading
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import graph
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..errors import InputError
from .card import Card
from .ledger import Ledger

_TICK_SECONDS = 0.02
# A rank that allocates nothing is idle after these times, if it sleeps and if it spins.
_SLEEPING_SECONDS = 0.2
_SPINNING_SECONDS = 5.0


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _may_add_saving_hooks() -> bool:
    """Only the innermost pair counts, so ours must not hide those of a checkpoint or a script."""
    native: Any = torch._C._autograd
    if not torch.is_grad_enabled() or not native._saved_tensors_hooks_is_enabled():
        return False
    try:
        with graph.disable_saved_tensors_hooks(""):  # which raises if there are any
            return True
    except RuntimeError:
        return False


def _is_compiled(module: nn.Module) -> bool:
    """Whether its parts run without calling their hooks."""
    is_wrapped = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return is_wrapped or isinstance(module, torch.jit.ScriptModule)


def _is_running(thread: int) -> bool:
    """Whether the thread computes or waits for a processor. A wait for the GPU counts too."""
    with suppress(OSError):
        return Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(") ")[2][0] == "R"
    return False


class _Calls(threading.local):
    def __init__(self) -> None:
        self.modules: list[nn.Module] = []  # those whose forward is running, the outermost first
        self.hooked: nn.Module | None = None  # the one that has our saved-tensor hooks on
        self.runs_model = False


class Sharing:
    """Watches a rank of a machine whose ranks may share GPUs, from the moment that CUDA starts."""

    def __init__(self, ledger: Ledger) -> None:
        self.card = Card(ledger)
        self._calls = _Calls()
        self._threads = {threading.main_thread().native_id or 0}  # those that have run the model
        self._saving = graph.saved_tensors_hooks(self._pack, self._unpack)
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
        self.card.ledger.beat()
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        self._is_over = True
        self._handles.close()

    def is_active(self) -> bool:
        if self.card.device is None:
            return False
        is_capturing = torch.cuda.is_current_stream_capturing()
        self._has_graphs |= is_capturing
        return not is_capturing

    def before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        calls = self._calls
        card = self.card
        if not calls.modules and not _in_backward():
            parameter = next(module.parameters(), None)
            if parameter is None or not parameter.is_cuda:  # such as an augmentation or a loss
                return
            card.use(parameter.device)
            if self.is_active():
                calls.runs_model = True
                card.in_forward = True
                card.begin(module)
        calls.modules.append(module)
        if self.is_active():
            self._proceed()
            if card.has_turn and args and len(calls.modules) > 1:
                card.parking.note_live(args[0])
            may_park = card.may_park(is_last_look=_is_compiled(module))
            if calls.hooked is None and may_park and _may_add_saving_hooks():
                self._saving.__enter__()
                calls.hooked = module

    def after_module(self, module: nn.Module, output: Any) -> None:
        calls = self._calls
        if not calls.modules or calls.modules[-1] is not module:
            return
        calls.modules.pop()
        if calls.hooked is module and module not in calls.modules:
            self._saving.__exit__()
            calls.hooked = None
        if not calls.modules:
            self.card.in_forward = False
        if self.card.has_turn and self.card.may_park():
            self.card.parking.note_live(output)
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.register_hook(self.card.parking.note_live)

    def _proceed(self) -> None:
        self._threads.add(threading.get_native_id())
        self.card.proceed()

    def _pack(self, tensor: Tensor) -> Any:
        saved = self.card.parking.pack(tensor)
        if saved.block is not None:
            self._proceed()
        return saved

    def _unpack(self, saved: Any) -> Tensor:
        if saved.block is not None:
            self._proceed()
        return self.card.parking.unpack(saved)

    def note_collective(self, tensors: Iterable[Tensor], *, is_async: bool) -> None:
        card = self.card
        on_gpus = [tensor for tensor in tensors if tensor.is_cuda]
        card.parking.spare(on_gpus)
        if on_gpus and card.device is None:
            card.use(on_gpus[0].device)
        # DDP waits for its buckets in C++, in a callback that comes after this one.
        backward = torch._C._current_graph_task_id()
        if is_async and card.has_turn and backward not in (-1, self._backward):
            self._backward = backward
            torch.autograd.Variable._execution_engine.queue_callback(card.hand_over_between_steps)

    def _runs_model(self) -> bool:
        return self._calls.runs_model or _in_backward()

    def waiting(self) -> AbstractContextManager[None]:
        if self.is_active() and self._runs_model():
            return self.card.waiting(may_move_all=not self._has_graphs)
        return nullcontext()

    def _watch(self) -> None:
        """Act for a rank that waits where we cannot see it, as for a file, a store or a queue."""
        card = self.card
        ledger = card.ledger
        progress = None
        allocated_at = ran_at = time.monotonic()
        while not self._is_over:
            is_busy = card.device is not None and any(r.ticket for r in (ledger.own, *ledger.mates))
            time.sleep(_TICK_SECONDS if is_busy else 10 * _TICK_SECONDS)
            now = time.monotonic()
            ledger.beat()
            if not is_busy or self._is_over:
                continue
            before = progress
            progress = card.progress()
            if progress != before:
                allocated_at = ran_at = now
                continue
            if card.has_turn and any(map(_is_running, list(self._threads))):
                ran_at = min(now, ran_at + 3 * _TICK_SECONDS)  # a loop that polls mostly sleeps
            with suppress(InputError):  # the host is full, which the rank will find out itself
                if not card.has_turn:
                    card.give_back()
                elif now > min(ran_at + _SLEEPING_SECONDS, allocated_at + _SPINNING_SECONDS):
                    card.hand_over()


_current: Sharing | None = None


def share_gpus(ledger: Ledger | None) -> None:
    """Begin to share a GPU with the ranks of ``ledger``, and end the sharing of an earlier job."""
    global _current
    if _current is not None:
        _current.stop()
    _current = None if ledger is None else Sharing(ledger)
    if _current is not None:
        torch.cuda._lazy_call(_current.start)


os.register_at_fork(after_in_child=lambda: share_gpus(None))


def current_card() -> Card | None:
    return _current.card if _current is not None and _current.card.device is not None else None


# torch.compile traces the hooks of modules, and must find nothing in them.


def _before_module(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling() and _current is not None:
        _current.before_module(module, args)


def _after_module(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and _current is not None:
        _current.after_module(module, output)


def _before_step(*args: Any) -> None:
    if not torch.compiler.is_compiling() and _current is not None and _current.is_active():
        _current.card.proceed()


def _after_step(*args: Any) -> None:
    if not torch.compiler.is_compiling() and _current is not None and _current.is_active():
        _current.card.stepped()


def note_collective(tensors: Iterable[Tensor], *, is_async: bool) -> None:
    """Call this in the thread that starts a collective on ``tensors``."""
    if _current is not None:
        _current.note_collective(tensors, is_async=is_async)


def waiting() -> AbstractContextManager[None]:
    """The context of any wait for other ranks."""
    return nullcontext() if _current is None else _current.waiting()


def current_ledger() -> Ledger | None:
    """That of this rank's machine, if it has other ranks that may share a GPU."""
    return None if _current is None else _current.card.ledger
