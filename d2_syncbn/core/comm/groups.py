"""Process groups for synchronised layers."""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from ...migration.pickled_layers import pickled_ranks
from ..errors import InputError, VirtualRanksRequested, format_list
from .collectives import (
    all_gather_objects,
    collectives_begun,
    failing_together,
    first_disagreement,
    get_rank,
    get_world_size,
    is_distributed,
    is_exact,
    quiet_gloo,
    world_state,
)

Partition = list[tuple[int, ...]]


def new_sync_group(
    group_size: int | None = None, *, ranks: Sequence[Sequence[int]] | None = None
) -> ProcessGroup | None:
    """Split the world into groups and return this rank's. Every rank must call this.

    Groups are cached, so asking twice makes no new communicators.

    Args:
        group_size: that many consecutive ranks form a group. The default is the whole world.
        ranks: in place of a size, one list of ranks for each group, such as ``[[0, 2], [1, 3]]``.

    Returns:
        The group, or None when torch.distributed is not initialised.
    """
    with failing_together():
        partition = _partition(group_size, ranks, get_world_size())
    partitions = all_gather_objects(partition)
    other = first_disagreement(partitions)
    if other is not None:
        raise InputError(
            f"Ranks passed different arguments to new_sync_group: rank 0 asked for the groups "
            f"{partitions[0]} and rank {other} for {partitions[other]}. Pass the same arguments, "
            "naming all groups, on every rank."
        )
    if not is_distributed():
        return None
    return dist.group.WORLD if len(partition) == 1 else own_group(partition)


def own_group(partition: Iterable[Sequence[int]], backend: str | None = None) -> ProcessGroup:
    """This rank's group of ``partition``, made once in a job. Every rank must call this."""
    job = world_state()
    for members in map(tuple, partition):
        key = members if backend is None else (members, backend)
        if key not in job.made:
            with quiet_gloo():
                group = dist.new_group(list(members), timeout=job.timeout, backend=backend)
            job.made.add(key)
            if get_rank() in members:
                job.groups[key] = group
        if get_rank() in members:
            own = job.groups[key]
    return own


@contextmanager
def alone() -> Iterator[ProcessGroup]:
    """Make this rank the only one of the default group for a while. Every rank must call this."""
    with ExitStack() as stack:
        if not is_distributed():
            with quiet_gloo():
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        own = own_group([rank] for rank in range(get_world_size()))
        world: Any = dist.group.WORLD
        before = collectives_begun(world)
        stack.callback(setattr, dist.group, "WORLD", world)
        dist.group.WORLD = own
        yield own
        if collectives_begun(world) != before:
            raise InputError(
                "The model called a collective during the validation loss. Pass "
                "group=None in place of a process group that was stored earlier."
            )


def ranks_by_machine(machine: object) -> list[list[int]]:
    """Group the ranks that pass the same ``machine``. Every rank must call this."""
    machines: dict[object, list[int]] = {}
    for rank, key in enumerate(all_gather_objects(machine)):
        machines.setdefault(key, []).append(rank)
    return list(machines.values())


def check_group_size(size: object, world_size: int, name: str = "group_size") -> None:
    divisors = [n for n in range(1, world_size + 1) if world_size % n == 0]
    if size not in divisors:
        raise InputError(
            f"{name} is {size!r}, which does not divide {world_size} ranks. "
            f"Use one of {format_list(divisors, 16)}."
        )


def require_virtual_ranks(count: int) -> None:
    """Raise `VirtualRanksRequested` unless there are ``count`` exact ranks. 0 is any number."""
    size = get_world_size()
    if 0 < count < size:
        raise InputError(
            f"The config has {count} virtual rank(s), and the job has {size} processes, each of "
            f"which needs one. Use at most {count} GPU(s)."
        )
    if count > size or (count > 1 and not is_exact(dist.group.WORLD)):
        raise VirtualRanksRequested(count)


def _partition(size: int | None, ranks: Sequence[Sequence[int]] | None, world: int) -> Partition:
    if ranks is None:
        size = world if size is None else size
        check_group_size(size, world)
        return [tuple(range(start, start + size)) for start in range(0, world, size)]
    if size is not None:
        raise InputError("new_sync_group takes group_size or ranks. Pass one of them, not both.")
    try:
        partition = sorted(tuple(sorted(map(operator.index, members))) for members in ranks)
    except TypeError:
        raise InputError(
            f"ranks is {ranks!r}. Pass one list of ranks for each group, as in [[0, 1], [2, 3]]."
        ) from None
    counts = Counter(rank for members in partition for rank in members)
    faults: dict[str, list[Any]] = {
        "overlapping ranks": [rank for rank, count in counts.items() if count > 1],
        "missing ranks": [rank for rank in range(world) if rank not in counts],
        "ranks outside the world": [rank for rank in counts if not 0 <= rank < world],
        "empty groups": [list(members) for members in partition if not members],
    }
    found = "; ".join(f"{name}: {format_list(bad)}" for name, bad in faults.items() if bad)
    if found:
        raise InputError(
            f"ranks={ranks!r} has {found}. Put each rank from 0 to {world - 1} in one group."
        )
    return partition


class GroupHandle:
    """A process group that can be copied and pickled. Only its ranks are stored.

    An unpickled handle looks its group up on first use, so loading runs no collective.
    """

    def __init__(self, group: ProcessGroup | None = None) -> None:
        self.ranks: tuple[int, ...] | None = None  # None is the world, whatever its size
        self._group: ProcessGroup | None = None
        if group is None or group is dist.group.WORLD:
            return
        if not isinstance(group, ProcessGroup):
            raise InputError(
                f"process_group is {group!r}, not a group that rank {get_rank()} belongs to. "
                "Pass what new_sync_group returns."
            )
        self.ranks = tuple(dist.get_process_group_ranks(group))
        self._group = group
        world_state().groups.setdefault(self.ranks, group)

    def is_world(self) -> bool:
        return get_world_size(self.get()) == get_world_size()

    def get(self) -> ProcessGroup | None:
        if self.ranks is None or not is_distributed():
            return None
        if self._group is None:
            self._group = world_state().groups.get(self.ranks)
        if self._group is None:
            raise InputError(
                f"This layer was saved with the group of ranks {list(self.ranks)}, which does not "
                f"exist on rank {get_rank()}. Call new_sync_group before the first forward, or "
                "give the model a new group with convert_sync_batchnorm(model, group)."
            )
        return self._group

    def __deepcopy__(self, memo: dict[int, Any]) -> "GroupHandle":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"ranks": self.ranks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.ranks = pickled_ranks(state, get_rank())
        self._group = None
