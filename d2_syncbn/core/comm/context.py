"""What code that runs as a virtual rank knows of itself, and how it asks for a collective."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..errors import InputError


@dataclass(frozen=True)
class VirtualGroup:
    """Stands for a process group among virtual ranks. It means the asking rank's own part."""

    partition: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Request:
    """One virtual rank's part in a collective."""

    place: str  # says where the rank is, and is equal for all ranks that belong together
    members: tuple[int, ...] = ()
    value: Any = None
    reduction: str | None = None  # "SUM" or "MAX" for a tensor; without one, objects are gathered


@dataclass
class VirtualRank:
    number: int
    count: int
    meet: Callable[[Request], Any]  # hands over, and returns the collective's result
    name_of: Callable[[object], str] = repr
    direction: str = "forward"

    def members(self, group: object) -> tuple[int, ...]:
        if isinstance(group, VirtualGroup):
            return next(part for part in group.partition if self.number in part)
        return tuple(range(self.count))

    def reduce(self, values: Tensor, reduction: str, group: object, layer: object = None) -> Tensor:
        place = "a reduction"
        if layer is not None:
            place = f"the {self.direction} of {self.name_of(layer)!r}"
        return self.meet(Request(place, self.members(group), values, reduction))

    def gather(self, value: Any, group: object) -> list[Any]:
        return self.meet(Request("an exchange of objects", self.members(group), value))


class _Current(threading.local):
    rank: VirtualRank | None = None


current = _Current()


def hosted_ranks(count: int, processes: int, key: str = "count") -> list[range]:
    """The virtual ranks of each process: consecutive ones, shared as evenly as ``count`` allows."""
    if not isinstance(count, int) or count < processes:
        raise InputError(
            f"{key} is {count!r}, and the job has {processes} processes, each of which needs a "
            f"virtual rank. Start fewer processes, or use an integer of {processes} or more."
        )
    each, extra = divmod(count, processes)
    starts = [process * each + min(process, extra) for process in range(processes + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(starts)]
