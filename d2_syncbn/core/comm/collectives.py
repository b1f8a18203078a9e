"""Small collectives for statistics, flags and objects. All work without a process group."""

import io
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ..errors import InputError, PeerError, PeerInputError, describe, format_list
from ..exact.tree import reduced

T = TypeVar("T")

_SMALL_GROUP = 8
# A group with this description does not get the exact backend, so that benchmarks can compare.
PLAIN = "d2_syncbn_plain"

# torch 2.14 deprecates the older name.
gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass
class WorldState:
    """What we remember about one default process group. torch owns the groups themselves."""

    groups: WeakValueDictionary[object, ProcessGroup] = field(default_factory=WeakValueDictionary)
    made: set[object] = field(default_factory=set)
    timeout: timedelta | None = None  # for new groups, which do not inherit the world's
    machines: list[list[int]] | None = None  # the ranks of each, if our launcher has told us


_WORLD_STATES: WeakKeyDictionary[Any, WorldState] = WeakKeyDictionary()


class ActiveHook:
    """The hook that the trainer is calling, for the errors that say where a rank is."""

    name = ""  # of its class


def world_state() -> WorldState:
    return _WORLD_STATES.setdefault(dist.group.WORLD, WorldState())


def transfer_world_state(group: ProcessGroup) -> None:
    """Call this before ``group`` takes the default group's place."""
    _WORLD_STATES[group] = world_state()
    world_state().groups.pop("host", None)  # the next one is of the new backend


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_world_size(group: ProcessGroup | None = None) -> int:
    return dist.get_world_size(group) if is_distributed() else 1


def get_rank(group: ProcessGroup | None = None) -> int:
    return dist.get_rank(group) if is_distributed() else 0


def host_group(group: ProcessGroup | None = None) -> ProcessGroup:
    """A separate gloo group of all ranks. The first call is a collective.

    It keeps flags and objects off the GPU, and apart from the collectives of users' code. A
    subgroup is returned as it is, because copying it would need the ranks outside it.
    """
    if group is not None and group is not dist.group.WORLD:
        return group
    job = world_state()
    if "host" not in job.groups:
        with quiet_gloo():
            job.groups["host"] = dist.new_group(backend="gloo", timeout=job.timeout)
    return job.groups["host"]


def collectives_begun(group: ProcessGroup) -> int:
    """How many collectives this rank has begun on the group's backends."""
    devices: dict[str, torch.device] = {}
    for entry in dist.get_backend_config(group).split(","):
        device, _, backend = entry.partition(":")
        if backend in ("gloo", "nccl", "nccl2"):  # others may not count
            devices.setdefault(backend, torch.device(device))
    backends: list[Any] = [group._get_backend(device) for device in devices.values()]
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def _on_device_of(group: ProcessGroup, values: Tensor) -> Tensor:
    return values if torch.device("cpu") in group._device_types else values.cuda()


@contextmanager
def quiet_gloo(stream: int = 1) -> Iterator[None]:
    """Hide what torch's C++ code prints, such as gloo's line on every rank for each new group."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = os.dup(stream)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream)
        yield
    finally:
        os.dup2(saved, stream)
        os.close(saved)


def is_exact(group: object) -> bool:
    """Whether the group is of the exact backend, which this module must not load."""
    return hasattr(group, "all_reduce_now")


def _all_reduce_in_order(values: Tensor, op: str, group: Any) -> None:
    """Reduce a small tensor in the exact backend's order, on a group of any backend."""
    if is_exact(group):
        group.all_reduce_now(values, op)
        return
    with torch.inference_mode(False):  # an old gloo writes to the rows from outside that mode
        own = _on_device_of(group, values.detach()).flatten()
        rows = own.new_empty(group.size() * len(own))
        gather_into(rows, own, group=group)
    values.data.copy_(reduced(rows.view(group.size(), *values.shape), op))


def sum_over(values: Tensor, group: ProcessGroup | None) -> Tensor:
    """Sum a small vector or matrix over ``group`` in place, in one collective, and return it."""
    group = group or dist.group.WORLD
    assert group is not None
    # Latency dominates for small tensors, and an all-gather needs half of gloo's round trips.
    if is_exact(group) or (values.is_cpu and group.size() <= _SMALL_GROUP):
        _all_reduce_in_order(values, "SUM", group)
    else:
        dist.all_reduce(values, group=group)
    return values


def all_reduce_host(values: Tensor, op: str = "SUM", group: ProcessGroup | None = None) -> Tensor:
    """The "SUM" or "MAX" of a tensor over ``group``, in a new CPU tensor and in a fixed order."""
    values = values.to("cpu", copy=True)
    if get_world_size(group) == 1:
        return values
    _all_reduce_in_order(values, op, host_group(group))
    return values


def all_gather_objects(value: T, group: ProcessGroup | None = None) -> list[T]:
    """Every rank's ``value``, in rank order."""
    values = [value] * get_world_size(group)
    if len(values) > 1:
        dist.all_gather_object(values, value, host_group(group))
    return values


def broadcast_object(value: T, source: int = 0, group: ProcessGroup | None = None) -> T:
    """The ``value`` of the group's rank ``source``."""
    box = [value]
    if get_world_size(group) > 1:
        source = source if group is None else dist.get_global_rank(group, source)
        dist.broadcast_object_list(box, source, host_group(group))
    return box[0]


def to_bytes(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def own_location(storage: Any, location: str) -> Any:
    """A ``map_location`` that puts what was on any GPU on this rank's own."""
    return storage.cuda() if location.startswith("cuda") else storage


def from_bytes(data: bytes, *, keep_cuda: bool = False) -> Any:
    """Undo a peer's `to_bytes`. Its CUDA tensors land on the CPU, or on this rank's own GPU."""
    location: Any = own_location if keep_cuda else "cpu"
    return torch.load(io.BytesIO(data), map_location=location, weights_only=False)


def checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def first_disagreement(values: Sequence[object]) -> int | None:
    """The first rank whose gathered value is not rank 0's."""
    return next((rank for rank, value in enumerate(values) if value != values[0]), None)


class RankStatus(NamedTuple):
    """Where a rank is, and what the other ranks are to raise if it has failed."""

    rank: int
    call_site: str
    peer_error: PeerError | None = None

    @classmethod
    def of(cls, rank: int, call_site: str, error: BaseException | None = None) -> "RankStatus":
        call_site += f", in the hook {ActiveHook.name}" if ActiveHook.name else ""
        if isinstance(error, InputError):
            return cls(rank, call_site, PeerInputError(f"On rank {rank}: {error}"))
        peer_error = PeerError(f"Rank {rank} failed with {describe(error)}") if error else None
        return cls(rank, call_site, peer_error)


def mismatch_error(ranks: Sequence[RankStatus]) -> Exception:
    """The error for a rank that has failed or, if none has, for mismatched collectives."""
    ranks_in: dict[str, list[int]] = {}
    for rank, call_site, peer_error in ranks:
        if peer_error is not None:
            return peer_error
        ranks_in.setdefault(call_site, []).append(rank)
    where = "; ".join(
        f"rank {format_list(numbers)} is in {call_site}" for call_site, numbers in ranks_in.items()
    )
    advice = "Give a layer an empty batch where a rank has no data."
    if "the hook" in where:
        advice = (
            "A hook that runs the model in training mode must give each rank equally many batches. "
            "Or put the BN layers in eval mode there, or use TEST.VAL_LOSS."
        )
    return RuntimeError(
        f"Ranks wait at different collectives: {where}. All ranks must call the same synced layers "
        f"and collectives in the same order. {advice}"
    )


def checked_barrier(
    call_site: str = "an exchange between all ranks",
    *,
    flag: int = 0,
    error: Exception | None = None,
    group: ProcessGroup | None = None,
    wait: Callable[[Any], object] = lambda work: work.wait(),
) -> list[int]:
    """Wait for all ranks of ``group``, and return each one's ``flag``. It is one small collective.

    If a rank passes an ``error``, or ranks pass different call sites, all of them raise.

    Args:
        wait: waits for the collective's handle.
    """
    mine = [checksum(call_site), int(error is not None), int(flag)]
    size = get_world_size(group)
    if size == 1:
        rows = [mine]
    else:
        host = host_group(group)
        row = _on_device_of(host, torch.tensor(mine))
        table = row.new_empty(3 * size)
        wait(gather_into(table, row, group=host, async_op=True))
        rows = table.view(size, 3).tolist()
    call_sites, failed, flags = zip(*rows)
    if any(failed) or len(set(call_sites)) > 1:
        ranks = all_gather_objects(RankStatus.of(get_rank(), call_site, error), group)
        raise error or mismatch_error(ranks)
    return list(flags)


@contextmanager
def failing_together(group: ProcessGroup | None = None) -> Iterator[None]:
    """Run a block that has no collectives. An error in it on any rank is raised on all."""
    try:
        yield
    except Exception as error:
        checked_barrier(error=error, group=group)
    else:
        checked_barrier(group=group)


def on_rank_0(function: Callable[[], T]) -> T:
    """Run ``function`` on rank 0, and give all ranks its result or its error."""
    with failing_together():
        result: Any = function() if get_rank() == 0 else None
    return broadcast_object(result)
