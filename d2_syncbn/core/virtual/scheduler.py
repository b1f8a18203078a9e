"""Taking turns between a process's virtual ranks, and doing their collectives with other processes.

In a round, each hosted rank runs until it asks for a collective or ends. The processes then compare
a few integers on the host, to see that all ranks are in the same place, and only then exchange
data. So a rank that skips a layer or fails causes an error on every process, never a hang.
"""

import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm.collectives import (
    all_gather_objects,
    gather_into,
    own_gloo_group,
    process_count,
    process_rank,
)
from ..comm.context import Request, VirtualRank, hosted_ranks
from ..errors import InputError, PeerError, PeerInputError, describe, some
from ..sampling.seeds import derive_seed, preserved_rng
from .threads import Coroutine, Ended, Worker

Seed = tuple[int | str, ...]

# What a rank asks for when gradients are ready to travel. No other rank runs in between.
SEND_GRADIENTS = Request("sending gradients")

_SENDING, _MEETING, _FAILED = range(3)


class Sender(Protocol):
    """Work in numbered parts, which all processes must start in the same order."""

    ready: int

    def send(self, count: int) -> None: ...


def _place(state: Request | Ended | None) -> str:
    if not isinstance(state, Request):
        return "the end of its work" if state is not None else "an earlier place"
    if state.reduction is None:
        return state.place
    return f"{state.place} ({state.value.numel()} values of {state.value.dtype})"


def _collectives_so_far() -> int:
    world: Any = dist.group.WORLD if dist.is_initialized() else None
    with suppress(AttributeError, RuntimeError):  # not every backend counts them
        return world._get_sequence_number_for_group()
    return 0


class Scheduler:
    """Every process must build it, and call `run` at the same points."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.layout = hosted_ranks(count, process_count())
        self.hosted = self.layout[process_rank()]
        self._workers = [Worker(number) for number in self.hosted]
        self._sender: Sender | None = None
        self._told_others = False

    def run(
        self, work: Callable[[VirtualRank], Any], seed: Seed, sender: Sender | None = None
    ) -> list[Any]:
        """What ``work`` returns for each hosted rank. The caller's generators do not change."""
        ranks = [
            Coroutine(worker, number, self.count, work, derive_seed(*seed, number))
            for worker, number in zip(self._workers, self.hosted)
        ]
        self._sender, self._told_others = sender, False
        with preserved_rng(device=True):
            try:
                return self._rounds(ranks)
            except BaseException as error:
                for slot, rank in enumerate(ranks):
                    if not rank.cancel():
                        self._workers[slot] = Worker(rank.number)
                if not self._told_others and not isinstance(error, SystemExit | dist.DistError):
                    with suppress(Exception):
                        self._agree(_FAILED, ranks, error)
                raise
            finally:
                self._sender = None

    def _rounds(self, ranks: list[Coroutine]) -> list[Any]:
        replies: list[Any] = [None] * len(ranks)
        while True:
            for rank, reply in zip(ranks, replies):
                self._turn(rank, reply, ranks)
            self._agree(_MEETING, ranks)
            states: list[Any] = [rank.state for rank in ranks]
            if isinstance(states[0], Ended):
                return [state.result for state in states]
            replies = self._reduce(states) if states[0].reduction else self._gather(states)

    def _turn(self, rank: Coroutine, reply: Any, ranks: list[Coroutine]) -> None:
        while True:
            before = _collectives_so_far()
            state = rank.resume(reply)
            if isinstance(state, Ended) and state.error is not None:
                if hasattr(state.error, "add_note") and not isinstance(state.error, InputError):
                    state.error.add_note(f"This happened in virtual rank {rank.number}.")
                raise state.error
            if _collectives_so_far() != before:
                self._report_own_collective()
            if state is not SEND_GRADIENTS:
                break
            self._agree(_SENDING, ranks)
        if len(ranks) > 1 and isinstance(state, Request):
            rank.keep_generators()

    def _report_own_collective(self) -> None:
        text = (
            "The model or its loss runs a collective of its own. That sees processes, not virtual "
            "ranks, so the result depends on the number of processes."
        )
        if self.count % len(self.layout):
            raise InputError(
                f"{text} It would also hang, because the processes host different numbers of "
                f"virtual ranks. Use a number of processes that divides {self.count}."
            )
        warnings.warn(text, stacklevel=1)

    def _agree(self, step: int, ranks: list[Coroutine], error: BaseException | None = None) -> None:
        """Return once all virtual ranks are in one place, or with _SENDING after one exchange."""
        places = [_place(rank.state) for rank in ranks]
        if step == _MEETING and len(set(places)) > 1:
            step = _FAILED
        mine = [step, zlib.crc32(places[0].encode()), self._sender.ready if self._sender else 0]
        while True:
            steps, checksums, ready = self._from_all_processes(torch.tensor([mine])).T.tolist()
            if _FAILED in steps or (_SENDING not in steps and len(set(checksums)) > 1):
                self._raise_everywhere(places, error)
            if self._sender is not None:
                self._sender.send(min(ready))
            if step == _SENDING or _SENDING not in steps:
                return

    def _raise_everywhere(self, places: list[str], error: BaseException | None) -> None:
        self._told_others = True
        failure = error and (process_rank(), isinstance(error, InputError), describe(error))
        all_places, failures = zip(*all_gather_objects((places, failure), self._host_group()))
        for process, is_input_error, description in filter(None, failures):
            kind = PeerInputError if is_input_error else PeerError
            raise kind(f"A virtual rank of process {process} failed with {description}")
        ranks_at: dict[str, list[int]] = {}
        for number, place in enumerate(place for part in all_places for place in part):
            ranks_at.setdefault(place, []).append(number)
        where = "; ".join(f"rank {some(ranks)} is at {place}" for place, ranks in ranks_at.items())
        raise RuntimeError(
            f"Virtual ranks are in different places: {where}. All of them must call the same "
            "synced layers in the same order. Give a layer an empty batch where a rank has no data."
        )

    def _host_group(self) -> Any:
        return own_gloo_group("virtual") if len(self.layout) > 1 else None

    def _from_all_processes(self, rows: Tensor) -> Tensor:
        """Join the processes' tensors, which have one shape, along their first dimension."""
        if len(self.layout) == 1:
            return rows
        joined = rows.new_empty(len(self.layout) * len(rows), *rows.shape[1:])
        gather_into(joined, rows, group=self._host_group() if rows.is_cpu else None)
        return joined

    def _reduce(self, requests: list[Request]) -> list[Tensor]:
        """Gather, then reduce, so that the order of a sum does not depend on the processes."""
        slots = len(self.layout[0])
        values = [request.value.detach() for request in requests]
        rows = self._from_all_processes(torch.stack(values + values[:1] * (slots - len(values))))
        if len(rows) > self.count:
            parts = zip(rows.split(slots), self.layout)
            rows = torch.cat([part[: len(hosted)] for part, hosted in parts])
        reduce = {"SUM": torch.sum, "MAX": torch.amax}[str(requests[0].reduction)]
        results = {}
        for members in {request.members for request in requests}:
            own = rows if len(members) == self.count else torch.stack([rows[n] for n in members])
            results[members] = reduce(own, 0)  # type: ignore[operator]
        return [results[request.members].clone() for request in requests]

    def _gather(self, requests: list[Request]) -> list[list[Any]]:
        parts = all_gather_objects([request.value for request in requests], self._host_group())
        values = [value for part in parts for value in part]
        return [[values[number] for number in request.members] for request in requests]


def call_on_virtual_ranks(count: int, function: Callable[[], Any]) -> Any:
    """What ``function`` returns on this process's first virtual rank. Every process must call."""
    return Scheduler(count).run(lambda rank: function(), seed=())[0]
