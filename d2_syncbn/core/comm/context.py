"""The thread's current virtual rank and hook."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import nn

from ..errors import InputError

# Ends each refusal of something that virtual ranks cannot do.
USE_PROCESSES = (
    "Or make each rank a process, with SOLVER.VIRTUAL_RANKS_AS processes or `d2-syncbn run`."
)


@dataclass(frozen=True)
class VirtualGroup:
    """A partition of virtual ranks into groups. Each rank uses the group that contains it."""

    partition: tuple[tuple[int, ...], ...]


class Request(NamedTuple):
    """One virtual rank's part in a collective.

    The reply to "sum" is the sum of the members' tensors, and to "stack" all ranks' tensors in one.
    Ranks share those replies, and must not write to them. The reply to "objects" is a list.
    """

    kind: Literal["sum", "stack", "objects", "end"]
    place: str  # says where the rank is, and is equal for all ranks that belong together
    value: Any = None
    members: tuple[int, ...] = ()


class LayerNames:
    """Gives the name that a layer has in ``model``, or its class's if it is not there."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self._names: dict[int, str] = {}

    def __call__(self, layer: object) -> str:
        if id(layer) not in self._names and self._model is not None:
            self._names.update((id(module), name) for name, module in self._model.named_modules())
        return self._names.setdefault(id(layer), type(layer).__name__)


@dataclass
class VirtualRank:
    number: int
    count: int
    meet: Callable[[Request], Any]  # hands over, and returns the collective's result
    name_of: LayerNames
    was_asked: bool = False  # whether any code has asked for `number`

    def members(self, group: object) -> tuple[int, ...]:
        if isinstance(group, VirtualGroup):
            return next(part for part in group.partition if self.number in part)
        return tuple(range(self.count))


class _Current(threading.local):
    rank: VirtualRank | None = None
    hook = ""  # the class of the trainer's hook that is running
    on_layer: Callable[[Any], None] | None = None  # called by each SyncBatchNorm that trains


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
