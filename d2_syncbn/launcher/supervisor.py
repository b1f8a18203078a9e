"""Starting one machine's ranks, and ending all of them when one ends badly."""

import multiprocessing
import re
import signal
import time
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

from ..core.errors import some
from .cluster import Place
from .failure import POLL_SECONDS, REQUEUE_STATUS, Failure, Preempted, RankError
from .rank import Task, run_supervised
from .stop import handling


class Supervisor:
    def __init__(self, task: Task, places: list[Place], start_method: str) -> None:
        self._task, self._places = task, places
        self._context: Any = multiprocessing.get_context(start_method)
        self._processes: dict[int, Any] = {}  # by rank
        self._watched: dict[Any, int] = {}  # the ranks of pipes and process sentinels
        self._failures: list[tuple[int, Failure]] = []
        self._stopping = False

    def run(self) -> None:
        try:
            self._start()
            with handling((signal.SIGTERM, signal.SIGINT), self._on_signal):
                while not self._failures and any(isinstance(w, int) for w in self._watched):
                    self._collect(None)
                # The first report is not always the first cause, and other machines need time.
                one_machine = len(self._places) == self._places[0].world_size
                deadline = time.monotonic() + POLL_SECONDS * (1 if one_machine else 5)
                while self._failures and self._watched and time.monotonic() < deadline:
                    self._collect(deadline - time.monotonic())
        finally:
            for process in self._processes.values():
                process.kill()
            for process in self._processes.values():
                process.join()
        if self._failures:
            self._raise_first()

    def _start(self) -> None:
        for place in self._places:
            ours, theirs = self._context.Pipe(duplex=False)
            arguments = (self._task, place, len(self._places), theirs)
            process = self._context.Process(target=run_supervised, args=arguments)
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

    def _collect(self, timeout: float | None) -> None:
        events: list[Any] = wait(list(self._watched), timeout)
        for ready in events:
            rank = self._watched[ready]
            if isinstance(ready, int):
                del self._watched[ready]
                self._processes[rank].join()
                if status := self._processes[rank].exitcode:
                    self._failures.append((rank, self._death(rank, status)))
                continue
            try:
                self._failures.append((rank, ready.recv()))
            except (EOFError, OSError):
                del self._watched[ready]

    def _death(self, rank: int, status: int) -> Failure:
        if status == -signal.SIGTERM:
            text = "Stopped by a signal outside training. Checkpoints on disk are unchanged."
            return Failure(text, REQUEUE_STATUS, precedence=-2)
        if status > 0:
            return Failure(f"Rank {rank} failed first: it exited with status {status}.", 1, -2)
        text = f"Rank {rank} failed first: it was killed by {signal.Signals(-status).name}."
        if status == -signal.SIGKILL:
            text += " If nobody sent that, the machine ran out of memory."
        if status == -signal.SIGABRT and self._task.device == "cuda":
            text = f"Rank {rank} was aborted, as NCCL does to a rank whose collective timed out."
        return Failure(text, precedence=-2)

    def _raise_first(self) -> None:
        first = min((f for _, f in self._failures), key=lambda f: (f.precedence, f.when))
        if first.status == REQUEUE_STATUS:
            raise Preempted(first.text)
        if re.search("timed out|timeout", first.text.splitlines()[-1], re.IGNORECASE):
            silent = sorted(self._processes.keys() - {rank for rank, _ in self._failures})
            suspects = f"rank {some(silent)}" if silent else "a rank on another machine"
            first = replace(
                first,
                text=f"{first.text}\nNo answer came from {suspects}, which may be frozen. If it "
                f"was only slow, raise the timeout of {self._task.timeout.total_seconds():g} s.",
            )
        raise RankError(first.text)
