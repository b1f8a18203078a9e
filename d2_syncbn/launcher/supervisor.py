"""Starting the ranks of one machine or task, and ending all of them when one ends badly."""

import signal
import time
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

from ..core.errors import VirtualRanksRequested, format_list
from ..core.memory import host
from .cluster import RankInfo
from .failure import (
    REQUEUE_STATUS,
    STOP_SIGNALS,
    Failure,
    FailureSource,
    Preempted,
    RankError,
    other_errors,
    signal_handler,
    write_torchrun_error_file,
)
from .failure_broadcast import POLL_SECONDS
from .fork_server import process_context
from .rank import Task, run_supervised

_LEAST_RANK_BYTES = 64 << 20  # even a forked rank that trains a tiny model takes more


def _is_sentinel(watched: object) -> bool:
    """Whether this is the handle that tells of a process's end, and not its pipe."""
    return isinstance(watched, int)


class Supervisor:
    """`run` starts a process for each rank, and raises the first failure after ending all."""

    def __init__(self, task: Task, rank_infos: list[RankInfo], start_method: str) -> None:
        gpus = min(
            task.gpus or len(rank_infos), len({rank_info.local_rank for rank_info in rank_infos})
        )
        self._task = task
        self._shares_gpus = gpus < len(rank_infos)
        self._rank_infos = rank_infos
        self._has_all_ranks = len(rank_infos) == rank_infos[0].world_size
        self._start_method = start_method
        self._processes: dict[int, Any] = {}  # by rank
        self._watched: dict[Any, int] = {}  # the ranks of pipes and process sentinels
        self._failures: list[Failure] = []
        self._heard_from: set[int] = set()
        self._stopping = False

    def run(self) -> None:
        with process_context(self._start_method, len(self._rank_infos)) as context:
            self._run(context)

    def _run(self, context: Any) -> None:
        try:
            self._start(context)
            with signal_handler((*STOP_SIGNALS, signal.SIGINT), self._on_signal):
                while not self._failures and any(map(_is_sentinel, self._watched)):
                    self._collect(POLL_SECONDS / 2)
                    if self._shares_gpus:
                        host.check_not_exhausted(len(self._rank_infos))
                self._collect_late_reports()
        finally:
            for process in self._processes.values():
                process.kill()
            for process in self._processes.values():
                process.join()
        if self._failures:
            self._raise_first()

    def _collect_late_reports(self) -> None:
        """Wait briefly for more failures, since the first to arrive is not always the cause."""
        is_quick = self._has_all_ranks and not any(map(self._is_timeout, self._failures))
        deadline = time.monotonic() + POLL_SECONDS * (1 if is_quick else 6)
        while self._failures and self._watched and time.monotonic() < deadline:
            self._collect(deadline - time.monotonic())

    def _start(self, context: Any) -> None:
        if self._shares_gpus:
            host.require(
                len(self._rank_infos) * _LEAST_RANK_BYTES, f"{len(self._rank_infos)} ranks"
            )
        for rank_info in self._rank_infos:
            ours, theirs = context.Pipe(duplex=False)
            arguments = (self._task, rank_info, len(self._rank_infos), theirs)
            process = context.Process(target=run_supervised, args=arguments)
            process.start()
            theirs.close()
            self._processes[rank_info.rank] = process
            self._watched |= {ours: rank_info.rank, process.sentinel: rank_info.rank}

    def _on_signal(self, number: int, frame: object) -> None:
        if self._stopping and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._stopping = True
        for process in self._processes.values():
            process.terminate()

    def _collect(self, timeout: float) -> None:
        """Wait for ranks to report a failure or to exit, and record what they did."""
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
            if failure.rank == rank and failure.source == FailureSource.ERROR:
                return replace(failure, source=FailureSource.ERROR_THEN_DEATH)
        return Failure.of_exit(status, rank)

    def _is_timeout(self, failure: Failure) -> bool:
        """gloo's timeout has no class of its own, but it quotes the limit that we gave it."""
        return f" {round(self._task.timeout.total_seconds() * 1000)}ms" in failure.cause

    def _raise_first(self) -> None:
        """Raise the failure that caused the others, with advice if it was a timeout."""
        first = min(self._failures, key=lambda failure: (failure.source, failure.when))
        if first.processes:
            raise VirtualRanksRequested(first.processes)
        write_torchrun_error_file(first.summary)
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
            suspects = f"rank {format_list(silent)}" if silent else "a rank on another machine"
            text += (
                f"\nNo answer came from {suspects}, which may be frozen. If it was only slow, "
                f"raise the timeout of {self._task.timeout.total_seconds():g} s."
            )
        raise RankError(text)
