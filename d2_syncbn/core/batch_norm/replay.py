"""Keeping BN layers from repeating their side effects when a forward is recomputed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn

T = TypeVar("T")


class _Current(threading.local):
    tape: "_Recording | _Replay | None" = None


_current = _Current()


def is_recomputing() -> bool:
    """Whether this forward runs inside a backward, as `torch.utils.checkpoint` has it."""
    return isinstance(_current.tape, _Replay) or torch._C._current_graph_task_id() != -1


def remembered(compute: Callable[[], T]) -> T:
    """``compute()``, or during a replay what the same call returned in the first forward."""
    return compute() if _current.tape is None else _current.tape.result(compute)


def replay_contexts(others: list[nn.Module]) -> tuple["_Recording", "_Replay"]:
    """What a ``context_fn`` of `torch.utils.checkpoint.checkpoint` returns.

    Args:
        others: the region's BN layers that are not ours. They update copies of their buffers
            during the replay.
    """
    results: list[Any] = []
    return _Recording(results), _Replay(results, others)


class _Recording:
    def __init__(self, results: list[Any]) -> None:
        self._results = results

    def __enter__(self) -> None:
        self._outer, _current.tape = _current.tape, self

    def __exit__(self, *error: object) -> None:
        _current.tape = self._outer

    def result(self, compute: Callable[[], T]) -> T:
        self._results.append(result := compute())
        return result


class _Replay:
    """It is entered once for each backward, so more than once under ``retain_graph=True``."""

    def __init__(self, results: list[Any], others: list[nn.Module]) -> None:
        self._results, self._others = results, others

    def __enter__(self) -> None:
        self._next: Iterator[Any] = iter(self._results)
        self._undo = ExitStack()
        self._undo.callback(setattr, _current, "tape", _current.tape)
        _current.tape = self
        for layer in self._others:
            for name, buffer in list(layer.named_buffers(recurse=False)):
                self._undo.callback(setattr, layer, name, buffer)
                setattr(layer, name, buffer.clone())

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def result(self, compute: Callable[[], T]) -> T:
        return next(self._next)
