"""Small collectives for statistics, flags and objects. All of them work without a process group.

A "rank" here is the caller's: in a virtual rank's thread it is that virtual rank, and elsewhere it
is the process. Only the names with "process" in them always mean processes.
"""

import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ..errors import InputError, PeerError, PeerInputError, describe
from .context import current

T = TypeVar("T")

_SMALL_GROUP = 8

# torch 2.14 deprecates the older name.
gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass
class Job:
    """What we remember about one default process group. torch owns the groups themselves."""

    groups: WeakValueDictionary[object, ProcessGroup] = field(default_factory=WeakValueDictionary)
    made: set[tuple[int, ...]] = field(default_factory=set)
    timeout: timedelta | None = None  # for new groups, which do not inherit the world's


_JOBS: WeakKeyDictionary[Any, Job] = WeakKeyDictionary()


def current_job() -> Job:
    return _JOBS.setdefault(dist.group.WORLD, Job())


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def process_count() -> int:
    return dist.get_world_size() if is_distributed() else 1


def process_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def get_world_size(group: ProcessGroup | None = None) -> int:
    if (rank := current.rank) is not None:
        return len(rank.members(group))
    return dist.get_world_size(group) if is_distributed() else 1


def get_rank(group: ProcessGroup | None = None) -> int:
    if (rank := current.rank) is not None:
        return rank.members(group).index(rank.number)
    return dist.get_rank(group) if is_distributed() else 0


def _takes_cpu_tensors(group: ProcessGroup | None) -> bool:
    return "gloo" in dist.get_backend_config(group)


def host_group(group: ProcessGroup | None = None) -> ProcessGroup | None:
    """A gloo twin of an NCCL world, so that flags and objects stay off the GPU.

    A subgroup is returned as it is, because making its twin would need the ranks outside it.
    """
    if _takes_cpu_tensors(group) or group not in (None, dist.group.WORLD):
        return group
    return own_gloo_group("host")


def own_gloo_group(purpose: str) -> ProcessGroup:
    """A gloo group of all processes that serves one purpose. The first call is a collective."""
    job = current_job()
    if purpose not in job.groups:
        with quiet_gloo():
            job.groups[purpose] = dist.new_group(backend="gloo", timeout=job.timeout)
    return job.groups[purpose]


@contextmanager
def quiet_gloo() -> Iterator[None]:
    """Hide the line that gloo's C++ code prints on every rank for each new group."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def sum_over(values: Tensor, group: ProcessGroup | None, layer: object = None) -> Tensor:
    """The sum of a small tensor over ``group``, on its own device, in one collective.

    ``values`` may be overwritten. ``layer`` is the module that asks, for error messages.
    """
    if (rank := current.rank) is not None:
        return rank.reduce(values, "SUM", group, layer)
    size = dist.get_world_size(group)
    if values.device.type == "cpu" and size <= _SMALL_GROUP:
        # gloo's ring all-reduce takes twice the round trips, and for so few bytes they are all.
        parts = values.new_empty(size * values.numel())
        gather_into(parts, values.flatten(), group=group)
        return parts.view(size, *values.shape).sum(0)
    dist.all_reduce(values, group=group)
    return values


def all_reduce_host(values: Tensor, op: str = "SUM", group: ProcessGroup | None = None) -> Tensor:
    """Reduce a tensor over ``group`` into a new CPU tensor."""
    if get_world_size(group) == 1:
        return values.to("cpu", copy=True)
    if (rank := current.rank) is not None:
        return rank.reduce(values.cpu(), op, group)
    group = host_group(group)
    values = values.to("cpu" if _takes_cpu_tensors(group) else "cuda", copy=True)
    dist.all_reduce(values, getattr(dist.ReduceOp, op), group)
    return values.cpu()


def all_gather_objects(value: T, group: ProcessGroup | None = None) -> list[T]:
    """Every rank's ``value``, in rank order."""
    values = [value] * get_world_size(group)
    if len(values) > 1 and (rank := current.rank) is not None:
        return rank.gather(value, group)
    if len(values) > 1:
        dist.all_gather_object(values, value, host_group(group))
    return values


def broadcast_object(value: T, source: int, group: ProcessGroup | None = None) -> T:
    """The ``value`` of the group's rank ``source``."""
    if current.rank is not None:
        return all_gather_objects(value, group)[source]
    box = [value]
    if get_world_size(group) > 1:
        source = source if group is None else dist.get_global_rank(group, source)
        dist.broadcast_object_list(box, source, host_group(group))
    return box[0]


def to_bytes(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def from_bytes(data: bytes, *, keep_cuda: bool = False) -> Any:
    """Undo a peer's `to_bytes`. Its CUDA tensors land on the CPU, or on this rank's own GPU."""

    def place(storage: Any, location: str) -> Any:
        return storage.cuda() if keep_cuda and location.startswith("cuda") else storage

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


def raise_together(error: Exception | None, group: ProcessGroup | None = None) -> None:
    """If any rank of ``group`` passes an error, raise on all of them. Every rank must call this."""
    mine = error and (get_rank(), isinstance(error, InputError), str(error), describe(error))
    failures = [failure for failure in all_gather_objects(mine, group) if failure]
    if error is not None:
        raise error
    if failures:
        rank, is_input_error, message, description = failures[0]
        if is_input_error:
            raise PeerInputError(f"On rank {rank}: {message}")
        raise PeerError(f"Rank {rank} failed with {description}")


@contextmanager
def failing_together(group: ProcessGroup | None = None) -> Iterator[None]:
    """Run a block that has no collectives. An error in it on any rank is raised on all."""
    try:
        yield
    except Exception as error:
        raise_together(error, group)
    else:
        raise_together(None, group)


def first_disagreement(values: Sequence[object]) -> int | None:
    """The first rank whose gathered value is not rank 0's."""
    return next((rank for rank, value in enumerate(values) if value != values[0]), None)
