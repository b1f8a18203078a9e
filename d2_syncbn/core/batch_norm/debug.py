"""Turning "ranks call different synced layers" into an error that names the layers."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup

from ..comm import collectives as comm
from ..comm.context import LayerNames, current
from .kinds import unwrap
from .layer import SyncBatchNorm

_POLL = timedelta(seconds=1)
_POLLS_TO_BE_SURE = 5  # one poll could catch a rank in a collective that is about to finish


def debug_sync_batchnorm(model: nn.Module, *, timeout: float = 60.0) -> None:
    """Make the model's `SyncBatchNorm` layers check that all ranks are in the same layer.

    Every rank must call this. Without the check the fault can be silent: ranks that meet in
    different layers of the same width pool each other's statistics, and training goes on.

    With it they raise an error that names the layers, and so does a rank that waits in a layer
    for over ``timeout`` seconds. The check costs a host exchange before each collective. Copies of
    the model are not checked.
    """
    if comm.get_world_size() == 1:
        return
    layers = {n: m for n, m in unwrap(model).named_modules() if isinstance(m, SyncBatchNorm)}
    world = tuple(range(comm.get_world_size()))
    members = {name: layer._group.ranks or world for name, layer in layers.items()}
    groups = {  # new groups, because a timeout belongs to a group
        ranks: dist.new_group(list(ranks), timedelta(seconds=timeout), backend="gloo")
        for ranks in sorted(set().union(*comm.all_gather_objects(set(members.values()))))
    }
    for name, layer in layers.items():
        layer._monitor = _Monitor(name, groups[members[name]])


@dataclass
class _Monitor:
    layer: str
    group: ProcessGroup

    def __call__(self, direction: str) -> None:
        place = f"the {direction} of {self.layer!r}"

        def wait(work: Any) -> None:
            try:
                work.wait()
            except RuntimeError as error:
                raise RuntimeError(
                    f"Rank {comm.get_rank()} waited in {place}, and not all ranks of its group "
                    "came. Give a layer an empty batch where a rank has no data."
                ) from error

        comm.meet(place, group=self.group, wait=wait)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copied or pickled layer has no monitor


@contextmanager
def watching_layers(function: Callable[[SyncBatchNorm], None] | None) -> Iterator[None]:
    """Inside this block, each `SyncBatchNorm` that trains on a real rank calls ``function``."""
    outer, current.on_layer = current.on_layer, function
    try:
        yield
    finally:
        current.on_layer = outer


class HookCheck:
    """Raises an error when the ranks of a hook call different synced layers. It has no timeout.

    A rank that has run out of batches often goes on to a collective of the hook's own, and never
    comes to `meet`. So a thread notes in the job's store when its rank is stuck in
    ``torch.distributed``, and ranks that wait in a layer read those notes.
    """

    def __init__(self, model: nn.Module) -> None:
        self._name_of = LayerNames(unwrap(model))
        self._current = vars(current)  # the main thread's state, which `_note` reads
        if comm.get_world_size() > 1:
            self._store = dist.PrefixStore("stuck", dist.distributed_c10d._get_default_store())
            self._store.set(str(comm.get_rank()), "")
            self._ended = threading.Event()
            arguments = self._store, str(comm.get_rank()), threading.get_ident()
            self._thread = threading.Thread(target=self._note, args=arguments, daemon=True)
            self._thread.start()

    def close(self) -> None:
        if hasattr(self, "_thread"):
            self._ended.set()
            self._thread.join()

    def _note(self, store: dist.Store, key: str, watched: int) -> None:
        noted = ""
        while not self._ended.wait(_POLL.total_seconds()):
            module = sys._current_frames()[watched].f_globals.get("__name__", "")
            hook = self._current.get("hook", "") if module.startswith("torch.distributed") else ""
            if hook != noted:
                with suppress(RuntimeError):  # the launcher reports a lost store
                    store.set(key, noted := hook)

    def __call__(self, layer: SyncBatchNorm) -> None:
        if layer._monitor is None and layer._group.is_world():
            place = f"the forward of {self._name_of(layer)!r}"
            comm.meet(place, wait=lambda work: self._wait(work, place))

    def _wait(self, work: Any, place: str) -> None:
        polls = 0
        while polls < _POLLS_TO_BE_SURE:
            with suppress(RuntimeError):  # this wait has timed out, or the collective has failed
                work.wait(_POLL)
            if work.is_completed():
                return work.wait()
            hooks = self._store.multi_get([str(rank) for rank in range(comm.get_world_size())])
            polls = polls + 1 if any(hooks) else 0
        stuck = [
            comm.Whereabouts(rank, f"another collective, in the hook {hook.decode()}")
            for rank, hook in enumerate(hooks)
            if hook
        ]
        raise comm.error_for([comm.Whereabouts.of(comm.get_rank(), place), *stuck])
