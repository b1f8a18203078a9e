"""The stand-in world: inside a virtual rank, ``torch.distributed`` answers as that rank.

This is the one module that reaches into torch's and detectron2's private state. It changes that
only while virtual ranks run, apart from the defaults of ``torch.distributed.nn``.
"""

import copy
import sys
import threading
from collections import UserList
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import Tensor
from torch.distributed import ProcessGroup

from ..comm.collectives import collective_counters
from ..comm.context import USE_PROCESSES, Request, VirtualRank, current
from ..errors import InputError
from ..exact.operations import Collectives, Transport

# These functions bind group.WORLD as a default argument on import. With None they look it up at
# each call, and so find the virtual world.
for _function in vars(differentiable).values():
    _defaults = getattr(_function, "__defaults__", None)
    if _defaults:
        _function.__defaults__ = tuple(None if type(d) is ProcessGroup else d for d in _defaults)


def _refuse(name: str) -> NoReturn:
    raise InputError(
        f"Virtual ranks do not have torch.distributed's {name}. Use all_reduce, a gather, "
        f"broadcast, scatter or all_to_all on the default group. {USE_PROCESSES}"
    )


def _rank() -> VirtualRank:
    if current.rank is None:
        raise InputError(
            "The process group of virtual ranks was used outside them, or from another thread. "
            f"Pass group=None, in the thread of the forward. {USE_PROCESSES}"
        )
    return current.rank


class _Threads(Transport):
    """The exact backend's transport between virtual ranks."""

    def __init__(self, size: int) -> None:
        self.size = size

    def rank(self) -> int:
        _rank().was_asked = True
        return _rank().number

    def stack(self, name: str, tensor: Tensor) -> Tensor:
        return _rank().meet(Request("stack", f"a call of {name}", tensor.detach()))

    def exchange(
        self, name: str, parts: Sequence[Tensor], like: Sequence[Tensor], *, even: bool = False
    ) -> Sequence[Tensor]:
        if even:
            return self.stack(name, torch.stack(list(parts)))[:, _rank().number].unbind()
        copies = [part.detach().to("cpu", copy=True) for part in parts]
        by_rank = _rank().meet(Request("objects", f"a call of {name}", copies))
        return [theirs[_rank().number] for theirs in by_rank]


def _refusal(name: str) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: _refuse(name)


_Refusals: Any = type(
    "_Refusals",
    (),
    {
        name: _refusal(name.strip("_"))
        for name, method in vars(ProcessGroup).items()
        if callable(method) and (name[0] != "_" or name in ("_get_backend", "_start_coalescing"))
    },
)


class _World(Collectives, _Refusals, ProcessGroup):  # type: ignore[misc]
    _device_types = (torch.device("cpu"),)  # type: ignore[assignment]  # of the objects' bytes

    def __init__(self, count: int) -> None:
        ProcessGroup.__init__(self, 0, count)  # type: ignore[arg-type, call-arg]
        self.count = count
        self.transport = _Threads(count)

    def rank(self) -> int:
        return self.transport.rank()

    def size(self) -> int:
        return self.count

    def name(self) -> str:
        return "virtual"

    _get_backend_name = name


class _LocalGroup(_Refusals, ProcessGroup):
    """detectron2's group of one machine. Its rank is the number of the GPU, as scripts expect.

    It has no collectives, since their results would depend on where the ranks run.
    """

    def __init__(self, gpu: int, gpus: int) -> None:
        ProcessGroup.__init__(self, gpu, gpus)  # type: ignore[arg-type, call-arg]
        self._gpus = gpus

    def size(self) -> int:
        return self._gpus


def _local_place(real: ProcessGroup | None) -> tuple[int, int]:
    """The number of this process's GPU, and how many GPUs its machine has in the job."""
    gpu = 0 if real is None else dist.get_rank(real)
    if torch.cuda.is_initialized():
        gpu = torch.cuda.current_device()
    return gpu, max(gpu + 1, 1 if real is None else real.size())


_world_of_size = cache(_World)  # a model may keep the world that it saw in an earlier step


class _BackendAndStore:
    """The (backend, store) pair in torch's group table. Only new_group reads the store."""

    def __getitem__(self, index: int) -> str:
        return "gloo" if index == 0 else _refuse("new_group")  # detectron2 insists on the name


class _StorageStack(threading.local, UserList[Any]):
    """Each rank's own stack of ``EventStorage``s. As with real ranks, only rank 0's is logged."""

    def __init__(self, outer: list[Any]) -> None:
        self._outer = outer
        self._data: list[Any] | None = None

    @property
    def data(self) -> list[Any]:  # type: ignore[override]
        if current.rank is None or current.rank.number == 0:
            return self._outer
        if self._data is None:
            self._data = [copy.copy(storage) for storage in self._outer[-1:]]
            for storage in self._data:
                for name in ("put_scalar", "put_image", "put_histogram"):
                    setattr(storage, name, self._drop)
                storage._current_prefix = ""
        return self._data

    def _drop(self, *args: Any, **kwargs: Any) -> None:
        pass


class StandIn:
    """The world of ``count`` virtual ranks, for one run of them.

    Attributes:
        real: the processes' default group, if they have one.
    """

    def __init__(self, count: int) -> None:
        self._world = _world_of_size(count)
        self.real = dist.group.WORLD
        self._tables: Any = dist.distributed_c10d._world
        self._counters = [c for group in self._tables.pg_map for c in collective_counters(group)]
        self._collectives = 0

    @contextmanager
    def registered(self) -> Iterator[None]:
        world = self._world
        tables = self._tables
        stack = ExitStack()

        def put(table: Any, key: object, value: object) -> None:
            if key in table:
                stack.callback(table.__setitem__, key, table[key])
            else:
                stack.callback(table.pop, key)
            table[key] = value

        with stack:
            stack.callback(setattr, dist.group, "WORLD", self.real)
            put(tables.pg_map, world, _BackendAndStore())
            put(tables.pg_backend_config, world, "cpu:gloo,cuda:gloo")
            put(tables.pg_group_ranks, world, {number: number for number in range(world.count)})
            comm = sys.modules.get("detectron2.utils.comm")
            if comm is not None:
                gpu, gpus = _local_place(comm._LOCAL_PROCESS_GROUP if self.real else None)
                local = _LocalGroup(gpu, gpus)
                put(tables.pg_map, local, _BackendAndStore())
                put(tables.pg_group_ranks, local, dict.fromkeys(range(world.count), gpu))
                put(vars(comm), "_get_global_gloo_group", lambda: world)
                put(vars(comm), "_LOCAL_PROCESS_GROUP", local)
            events = sys.modules.get("detectron2.utils.events")
            if events:
                storages = _StorageStack(events._CURRENT_STORAGE_STACK)
                put(vars(events), "_CURRENT_STORAGE_STACK", storages)
            yield

    def enter(self, rank: VirtualRank) -> None:
        """Call this in the rank's thread, whenever its own code is about to run."""
        current.rank = rank
        dist.group.WORLD = self._world
        self._collectives = sum(count() for count in self._counters)

    def leave(self) -> None:
        """Go back to the processes' world, and refuse a collective that bypassed this one."""
        current.rank = None
        dist.group.WORLD = self.real
        if sum(count() for count in self._counters) != self._collectives:
            raise InputError(
                "A virtual rank ran a collective on a process group that was made outside it, "
                f"which sees processes and not virtual ranks. Pass group=None. {USE_PROCESSES}"
            )
