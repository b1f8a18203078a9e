"""The collectives between the processes that host virtual ranks.

Processes that start different collectives would hang, so they must first agree on each one. Asking
costs a message, but a step nearly always repeats the one before. So the processes ask only beyond
the sequence that the last two steps had in common. A process that leaves that sequence sends zeros
in its remaining collectives, so that its peers do not block before they next ask. If all have left
it at the same point, they carry on from there. Otherwise all raise, before any weight has changed.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..comm import collectives as comm
from ..comm.context import Request
from ..exact.tree import reduce_rows
from .gradients import GradientSum


class _Event(NamedTuple):
    """The part of a request that must be equal on all ranks.

    Without a shape, its size is unknown in advance, so the processes always ask before it.
    """

    place: str
    shape: tuple[int, ...] | None = None
    dtype: Any = None
    device: Any = None  # its type

    @classmethod
    def of(cls, request: Request) -> "_Event":
        if request.kind in ("objects", "end"):
            return cls(request.place)
        value = request.value
        return cls(request.place, value.shape, value.dtype, "cpu" if value.is_cpu else "cuda")

    def __str__(self) -> str:
        values = "" if self.shape is None else f" ({list(self.shape)} of {self.dtype})"
        return self.place + values


_BUCKET = _Event("sending gradients", ())


def _common_start(events: list[_Event], others: list[_Event]) -> list[_Event]:
    """The first events that both lists have, up to one whose size is unknown in advance."""
    common = []
    for event, other in zip(events, others):
        if event != other or event.shape is None:
            break
        common.append(event)
    return common


class Link:
    """Every process must build it, and call its methods at the same points."""

    def __init__(self, layout: Sequence[range], hosted: range) -> None:
        self._layout = layout
        self._hosted = hosted
        self._host: Any = comm.host_group if len(layout) > 1 else None
        self._last: list[_Event] | None = None  # the events of the last backward
        self._usual: list[_Event] = []  # the events that the last two backwards shared
        self.begin(None)

    def begin(self, gradients: GradientSum | None) -> None:
        self._gradients = gradients
        self._late = False
        self._expected = self._usual if gradients else []
        self._events: list[_Event] = []
        self.any_unused = False
        self.has_failed = False

    def end(self) -> None:
        """Call this after a run that succeeded."""
        if self._gradients is not None:
            self._usual = _common_start(self._events, self._last or self._events)
            self._last = self._events
        self._gradients = None

    def forget(self) -> None:
        """Drop the known sequence, so that the next backward asks before each collective."""
        self._usual = []
        self._last = None

    def _next_expected(self) -> _Event | None:
        done = len(self._events)
        return self._expected[done] if done < len(self._expected) else None

    def send_buckets(self, *, only_ready: bool = True) -> None:
        """Send the buckets that are expected next."""
        gradients = self._gradients
        while gradients is not None and self._next_expected() is _BUCKET:
            if gradients.sent >= gradients.ready:
                if only_ready:
                    return
                self._late = True
            gradients.send_next()
            self._events.append(_BUCKET)

    def exchange(self, requests: Sequence[Request]) -> list[Any]:
        """The replies to the hosted ranks' requests. It raises if any two ranks' differ."""
        events = [_Event.of(request) for request in requests]
        self.send_buckets(only_ready=False)
        if events.count(self._next_expected()) < len(events):  # type: ignore[arg-type]
            self._ask(events)
        self._events.append(events[0])
        kind = requests[0].kind
        values = [request.value for request in requests]
        if kind == "end":
            return values
        if kind == "objects":
            parts = comm.all_gather_objects(values) if self._host else [values]
            return [[value for part in parts for value in part]] * len(values)
        rows = self._stack(values)
        if kind == "stack":
            return [rows] * len(values)
        sums = {
            members: reduce_rows([rows[member] for member in members])
            for members in {request.members for request in requests}
        }
        return [sums[request.members] for request in requests]

    def _stack(self, values: list[Tensor]) -> Tensor:
        """Gather all ranks' values, so that each process can add them in the same order."""
        if not self._host:
            return torch.stack(values)
        slots = len(self._layout[0])
        shape = values[0].shape
        # Process 0 hosts the most ranks. The others pad their messages to its size.
        padded = values + values[:1] * (slots - len(values))
        own = torch.stack(padded) if slots > 1 else values[0]
        rows = self._from_all_processes(own.flatten()).view(len(self._layout) * slots, *shape)
        if len(rows) == self._layout[-1].stop:
            return rows
        return torch.cat([part[: len(r)] for part, r in zip(rows.split(slots), self._layout)])

    def _from_all_processes(self, values: Tensor) -> Tensor:
        if not self._host:
            return values
        if not values.is_floating_point() and values.dtype is not torch.uint8:
            as_bytes = values.contiguous().view(torch.uint8)  # backends lack some integer types
            return self._from_all_processes(as_bytes).view(values.dtype)
        joined = values.new_empty(len(self._layout) * len(values))
        comm.gather_into(joined, values.contiguous(), self._host() if values.is_cpu else None)
        return joined

    def fail(self, number: int, error: BaseException) -> None:
        """Tell the other processes of a rank's error, or raise theirs if it came first."""
        self.send_buckets(only_ready=False)
        self._ask([_Event("its work")], comm.Whereabouts.of(number, "its work", error))

    def _send_zeros_for_the_rest(self) -> None:
        """Take part in the expected collectives that are left, in which peers may be waiting."""
        while len(self._events) < len(self._expected):
            event = self._expected[len(self._events)]
            if event is not _BUCKET:
                size = len(self._layout[0]) * math.prod(event.shape or ())
                self._from_all_processes(torch.zeros(size, dtype=event.dtype, device=event.device))
                self._events.append(event)
            self.send_buckets(only_ready=False)

    def _ask(self, events: list[_Event], failure: comm.Whereabouts | None = None) -> None:
        """Check with the other processes that all ranks are at the same event, and raise if not."""
        position = len(self._events)
        expected = self._expected
        gradients = self._gradients
        self._send_zeros_for_the_rest()
        self._expected = []
        self._events = self._events[:position]
        alike = failure is None and len(set(events)) == 1
        # A checksum of 0 says that this process has failed, or that its own ranks disagree.
        checksum = comm.checksum(events[0]) if alike else 0
        own_ready = gradients.ready if gradients else 0
        has_unused = gradients.has_unused if gradients else False
        own = torch.tensor([position, checksum, self._late, own_ready, has_unused])
        by_process = self._from_all_processes(own).view(-1, len(own))
        positions, checksums, late, ready, unused = by_process.T.tolist()
        if len({*zip(positions, checksums)}) > 1 or not checksums[0]:
            if position > min(positions):  # another process left the expected sequence earlier
                events = [expected[min(positions)]] * len(self._hosted)
                failure = None
            self._raise(events, failure)
        elif gradients is not None:
            self.any_unused = any(unused)
            if any(late):
                gradients.send_again()
                self._late = False
                self._events = [_Event("a late bucket")]
            while gradients.sent < min(ready):
                gradients.send_next()
                self._events.append(_BUCKET)

    def _raise(self, events: list[_Event], failure: comm.Whereabouts | None) -> None:
        """Raise the first cause, unless it is this process's own ``failure``."""
        self.has_failed = True
        own = [comm.Whereabouts(number, str(event)) for number, event in zip(self._hosted, events)]
        own = [failure] if failure else own
        parts = comm.all_gather_objects(own) if self._host else [own]
        if failure is None:
            raise comm.error_for([rank for part in parts for rank in part])
