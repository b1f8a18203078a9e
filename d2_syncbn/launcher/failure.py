"""How a rank ended, and telling the other machines."""

import json
import re
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from torch.distributed import Store

from ..core.errors import InputError, PeerError, describe

REQUEUE_STATUS = 75  # EX_TEMPFAIL of sysexits.h
POLL_SECONDS = 0.5


class Preempted(SystemExit):
    """The run was told to stop, and its progress is on disk."""

    def __init__(self, message: str) -> None:
        super().__init__(REQUEUE_STATUS)
        self.message = message


@dataclass(frozen=True)
class Failure:
    text: str  # ends with the cause
    status: int = 1
    precedence: int = 1  # the lowest is the first cause; time decides between equals
    when: float = field(default_factory=time.time)

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        if isinstance(error, Preempted):
            return cls(error.message, REQUEUE_STATUS)
        precedence = 2 if isinstance(error, PeerError) else 1
        cause = describe(error).strip()
        if "in DataLoader worker process" in cause:  # it quotes the worker's whole traceback
            cause = cause.splitlines()[-1]
        elif isinstance(error, InputError):
            return cls(f"Error on rank {rank}: {error}", 1, precedence)
        status = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
        trace = "".join(traceback.format_exception(error))
        if re.search("Connection (reset|closed) by peer", cause):
            text = f"Rank {rank} lost contact with a rank that died; see the other machines' logs."
            return cls(f"{trace}\n{text}", 1, 3)
        return cls(f"{trace}\nRank {rank} failed first, with {cause}", status, precedence)


class RankError(RuntimeError):
    """A rank of a launched job failed. The message ends with the first cause and its rank."""


class FailureBoard:
    """The job's first failure, kept in its rendezvous store, where every rank looks for it.

    Without it, ranks on other machines would see only a lost connection, or under NCCL nothing.
    """

    def __init__(self, store: Store, on_failure: Callable[[Failure], None]) -> None:
        self._store, self._on_failure = store, on_failure
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def post(self, failure: Failure) -> Failure:
        """Offer a failure, and return the one that came first."""
        self._closed.set()
        if failure.precedence > 1:
            time.sleep(POLL_SECONDS)  # let the rank whose error this echoes go first
        try:
            return self._decode(self._store.compare_set("first", "", json.dumps(asdict(failure))))
        except RuntimeError:  # rank 0, which holds the store, is gone
            return failure

    def close(self, rank: int, world_size: int) -> None:
        """Rank 0 holds the store, so it stays a moment for the others to stop looking."""
        self._closed.set()
        self._watcher.join()
        deadline = time.monotonic() + 10 * POLL_SECONDS
        with suppress(RuntimeError):
            closed = self._store.add("closed", 1)
            while rank == 0 and closed < world_size and time.monotonic() < deadline:
                time.sleep(0.02)
                closed = self._store.add("closed", 0)

    def _watch(self) -> None:
        with suppress(RuntimeError):
            while not self._closed.wait(POLL_SECONDS):
                if self._store.check(["first"]):
                    self._on_failure(self._decode(self._store.get("first")))
                    return

    @staticmethod
    def _decode(data: bytes) -> Failure:
        return Failure(**{**json.loads(data), "precedence": -1})
