"""Keeping layers from repeating their side effects when a forward is recomputed."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class _Current(threading.local):
    tape: "_Tape | None" = None


_current = _Current()


def is_recomputing() -> bool:
    """Whether this forward runs inside a backward, as under `torch.utils.checkpoint`."""
    return bool(_current.tape and _current.tape.replays) or torch._C._current_graph_task_id() != -1


def remembered(compute: Callable[[], T]) -> T:
    """``compute()``, or during a replay what the same call returned in the first forward."""
    return compute() if _current.tape is None else _current.tape.result(compute)


def replay_contexts(modules: list[nn.Module]) -> tuple["_Tape", "_Tape"]:
    """What a ``context_fn`` of `torch.utils.checkpoint.checkpoint` returns.

    Args:
        modules: those whose forward may change their buffers. The replay runs on copies of the
            values that the first forward started with.
    """
    results: list[Any] = []
    buffers = [(m, name, b.clone()) for m in modules for name, b in m.named_buffers(recurse=False)]
    return _Tape(results, [], replays=False), _Tape(results, buffers, replays=True)


class _Tape:
    """Records the layers' results, or replays them. Each backward enters the replay again."""

    def __init__(
        self, results: list[Any], buffers: list[tuple[nn.Module, str, Tensor]], *, replays: bool
    ) -> None:
        self._results = results
        self._buffers = buffers
        self.replays = replays

    def __enter__(self) -> None:
        self._next = iter(self._results)
        self._undo = ExitStack()
        self._undo.callback(setattr, _current, "tape", _current.tape)
        _current.tape = self
        for module, name, first in self._buffers:
            self._undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, first.clone())

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def result(self, compute: Callable[[], T]) -> T:
        if self.replays:
            return next(self._next)
        result = compute()
        self._results.append(result)
        return result
