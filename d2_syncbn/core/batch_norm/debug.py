"""Turning "ranks call different synced layers" into an error that names the layers."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup

from ..comm import collectives as comm
from .kinds import unwrap
from .layer import SyncBatchNorm

_POLL = timedelta(seconds=1)


def debug_sync_batchnorm(model: nn.Module, *, timeout: float = 60.0) -> None:
    """Make the model's `SyncBatchNorm` layers check that all ranks are in the same layer.

    Every rank must call this. Without the check, only layers of one width notice that they have
    met, and any other mismatch can hang the job. With it, each gives an error that names the
    layers, and so does a wait in a layer of over ``timeout`` seconds. The check costs a host
    exchange before each collective. Copies of the model are not checked.
    """
    if comm.get_world_size() == 1:
        return
    layers = {n: m for n, m in unwrap(model).named_modules() if isinstance(m, SyncBatchNorm)}
    world = tuple(range(comm.get_world_size()))
    members = {name: layer._group.ranks or world for name, layer in layers.items()}
    ranks_of_groups = set().union(*comm.all_gather_objects(set(members.values())))
    limit = timedelta(seconds=timeout)
    groups = {}
    for ranks in sorted(ranks_of_groups):  # the groups are new, because a group has one timeout
        groups[ranks] = dist.new_group(list(ranks), limit, backend="gloo")
    for name, layer in layers.items():
        layer._monitor = _Monitor(name, groups[members[name]])


@dataclass
class _Monitor:
    layer: str
    group: ProcessGroup

    def __call__(self, direction: str) -> None:
        call_site = f"the {direction} of {self.layer!r}"

        def wait(work: Any) -> None:
            try:
                work.wait()
            except RuntimeError as error:
                raise RuntimeError(
                    f"Rank {comm.get_rank()} waited in {call_site}, and not all ranks of its group "
                    "came. Give a layer an empty batch where a rank has no data."
                ) from error

        comm.checked_barrier(call_site, group=self.group, wait=wait)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copied or pickled layer has no monitor


class HookCheck:
    """Raises an error when the ranks of a hook call different synced layers. It has no timeout.

    Before each layer, the ranks meet on the host. One that has run out of batches often goes on to
    a collective of the hook's own instead, and never comes. So a thread of each rank posts how many
    collectives that rank has begun. A rank that is ahead on another group, and has not come to the
    meeting, has taken another way. That holds wherever it waits, which under NCCL is not inside
    ``torch.distributed``.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = unwrap(model)
        self._thread: threading.Thread | None = None
        if comm.get_world_size() > 1:
            self._host = comm.host_group()
            self._store = dist.PrefixStore("begun", dist.distributed_c10d._get_default_store())
            self._key = str(comm.get_rank())
            self._store.set(self._key, json.dumps(["", {}, 0]))
            self._ended = threading.Event()
            self._thread = threading.Thread(target=self._post, daemon=True)
            self._thread.start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Check each `SyncBatchNorm` that trains inside this block."""
        outer = SyncBatchNorm._watcher
        SyncBatchNorm._watcher = self._meet
        try:
            yield
        finally:
            SyncBatchNorm._watcher = outer

    def close(self) -> None:
        if self._thread is not None:
            self._ended.set()
            self._thread.join()

    def _begun(self) -> tuple[dict[str, int], int]:
        """The collectives on each group by name, and on the host's group, which is read last."""
        names = dict(dist.distributed_c10d._world.pg_names)
        counts = {
            str(name): comm.collectives_begun(group)
            for group, name in names.items()
            if group is not self._host
        }
        return counts, comm.collectives_begun(self._host)

    def _post(self) -> None:
        while not self._ended.wait(_POLL.total_seconds()):
            hook = comm.ActiveHook.name
            if hook:
                # The launcher reports a lost store, and a new group is not in all tables at once.
                with suppress(RuntimeError, ValueError):
                    self._store.set(self._key, json.dumps([hook, *self._begun()]))

    def _name_of(self, layer: SyncBatchNorm) -> str:
        names = (name for name, module in self._model.named_modules() if module is layer)
        return next(names, type(layer).__name__)

    def _meet(self, layer: SyncBatchNorm) -> None:
        if layer._monitor is None and layer._group.is_world():
            call_site = f"the forward of {self._name_of(layer)!r}"
            comm.checked_barrier(call_site, wait=lambda work: self._wait(work, call_site))

    def _wait(self, work: Any, call_site: str) -> None:
        strays: list[comm.RankStatus] = []
        while not strays:
            with suppress(RuntimeError):  # this wait has timed out, or the collective has failed
                work.wait(_POLL)
            if work.is_completed():
                return work.wait()
            strays = self._strays()
        raise comm.mismatch_error([comm.RankStatus.of(comm.get_rank(), call_site), *strays])

    def _strays(self) -> list[comm.RankStatus]:
        own, own_meetings = self._begun()
        posts = self._store.multi_get([str(rank) for rank in range(comm.get_world_size())])
        strays = []
        for rank, (hook, counts, meetings) in enumerate(map(json.loads, posts)):
            is_ahead = any(count > own.get(name, count) for name, count in counts.items())
            if is_ahead and meetings < own_meetings:
                strays.append(comm.RankStatus(rank, f"another collective, in the hook {hook}"))
        return strays
