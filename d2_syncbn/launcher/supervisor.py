"""Starting the ranks of one machine or task, and ending all of them when one ends badly."""

import signal
import time
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

from ..core.errors import NeedsProcesses, some
from ..core.memory import host
from .board import POLL_SECONDS
from .cluster import Place
from .failure import (
    REQUEUE_STATUS,
    STOP_SIGNALS,
    Evidence,
    Failure,
    Preempted,
    RankError,
    handling,
    other_errors,
    tell_torchrun,
)
from .fork_server import process_context
from .rank import Task, run_supervised

_LEAST_RANK_BYTES = 64 << 20  # even a forked rank that trains a tiny model takes more


def _is_sentinel(watched: object) -> bool:
    """Whether this is the handle that tells of a process's end, and not its pipe."""
    return isinstance(watched, int)


class Supervisor:
    """`run` starts a process for each place, and raises the first failure after ending all."""

    def __init__(self, task: Task, places: list[Place], start_method: str) -> None:
        gpus = min(task.gpus or len(places), len({place.local_rank for place in places}))
        self._task = task
        self._shares_gpus = gpus < len(places)
        self._places = places
        self._has_all_ranks = len(places) == places[0].world_size
        self._start_method = start_method
        self._processes: dict[int, Any] = {}  # by rank
        self._watched: dict[Any, int] = {}  # the ranks of pipes and process sentinels
        self._failures: list[Failure] = []
        self._heard_from: set[int] = set()
        self._stopping = False

    def run(self) -> None:
        with process_context(self._start_method, len(self._places)) as context:
            self._run(context)

    def _run(self, context: Any) -> None:
        try:
            self._start(context)
            with handling((*STOP_SIGNALS, signal.SIGINT), self._on_signal):
                while not self._failures and any(map(_is_sentinel, self._watched)):
                    self._collect(POLL_SECONDS / 2)
                    if self._shares_gpus:
                        host.check_not_exhausted(len(self._places))
                self._collect_late_reports()
        finally:
            for process in self._processes.values():
                process.kill()
            for process in self._processes.values():
                process.join()
        if self._failures:
            self._raise_first()

    def _collect_late_reports(self) -> None:
        """The first report is not always the first cause, and other machines need time."""
        is_quick = self._has_all_ranks and not any(map(self._is_timeout, self._failures))
        deadline = time.monotonic() + POLL_SECONDS * (1 if is_quick else 6)
        while self._failures and self._watched and time.monotonic() < deadline:
            self._collect(deadline - time.monotonic())

    def _start(self, context: Any) -> None:
        if self._shares_gpus:
            host.require(len(self._places) * _LEAST_RANK_BYTES, f"{len(self._places)} ranks")
        for place in self._places:
            ours, theirs = context.Pipe(duplex=False)
            arguments = (self._task, place, len(self._places), theirs)
            process = context.Process(target=run_supervised, args=arguments)
            process.start()
            theirs.close()
            self._processes[place.rank] = process
            self._watched |= {ours: place.rank, process.sentinel: place.rank}

    def _on_signal(self, number: int, frame: object) -> None:
        if self._stopping and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._stopping = True
        for process in self._processes.values():
            process.terminate()

    def _collect(self, timeout: float) -> None:
        events: list[Any] = wait(list(self._watched), timeout)
        # Pipes go first, so that what a rank reported is known before its death is.
        for ready in sorted(events, key=_is_sentinel):
            rank = self._watched[ready]
            self._heard_from.add(rank)
            if _is_sentinel(ready):
                del self._watched[ready]
                self._processes[rank].join()
                status = self._processes[rank].exitcode
                if status:
                    self._failures.append(self._death(rank, status))
                continue
            try:
                self._failures.append(ready.recv())
            except (EOFError, OSError):
                del self._watched[ready]

    def _death(self, rank: int, status: int) -> Failure:
        for failure in self._failures:
            if failure.rank == rank and failure.evidence == Evidence.ERROR:
                return replace(failure, evidence=Evidence.ERROR_THEN_DEATH)
        return Failure.of_exit(status, rank)

    def _is_timeout(self, failure: Failure) -> bool:
        """gloo's timeout has no class of its own, but it quotes the limit that we gave it."""
        return f" {round(self._task.timeout.total_seconds() * 1000)}ms" in failure.cause

    def _raise_first(self) -> None:
        first = min(self._failures, key=lambda failure: (failure.evidence, failure.when))
        if first.processes:
            raise NeedsProcesses(first.processes)
        tell_torchrun(first.summary)
        text = other_errors(first, self._failures) + first.text
        if first.status == REQUEUE_STATUS:
            raise Preempted(text)
        silent = sorted(self._processes.keys() - self._heard_from)
        if self._is_timeout(first) and self._has_all_ranks and not silent:
            text += (
                "\nEvery rank was waiting, so they were in different collectives. Each must call "
                "the same ones in the same order, also in hooks."
            )
        elif self._is_timeout(first):
            suspects = f"rank {some(silent)}" if silent else "a rank on another machine"
            text += (
                f"\nNo answer came from {suspects}, which may be frozen. If it was only slow, "
                f"raise the timeout of {self._task.timeout.total_seconds():g} s."
            )
        raise RankError(text)
