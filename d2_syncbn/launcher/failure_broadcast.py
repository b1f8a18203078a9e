"""Telling every machine of a job about its first failure.

Under NCCL, a rank whose peer has failed waits in silence until the timeout. So each rank runs two
threads. One polls the job's store for a failure. The other holds a gloo connection to the next
rank, which the operating system closes when that rank dies, and then posts the death. Nothing here
is timed, so a rank that is slow, or that holds the GIL for minutes, is never taken for dead.
"""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .cluster import RankInfo
from .failure import Failure, FailureSource

POLL_SECONDS = 0.5
_FOREVER = timedelta(days=3650)


class FailureBroadcast:
    """Every rank of the job must make one.

    Args:
        store: a connection that nothing else uses. A store's client serves one call at a time, and
            a rank can be stuck in one while it sets up a process group.
        on_failure: called from another thread when the job has failed elsewhere.
    """

    def __init__(
        self,
        store: dist.Store,
        rank_info: RankInfo,
        timeout: timedelta,
        on_failure: Callable[[Failure], None],
    ) -> None:
        self._store = store
        self._rank_info = rank_info
        self._on_failure = on_failure
        self._death: Failure | None = None
        self._closed = threading.Event()
        # torch does not register this group, so the main function cannot destroy it.
        self._ring: Any = dist.ProcessGroupGloo(
            dist.PrefixStore("ring", store), rank_info.rank, rank_info.world_size, timeout
        )
        self._threads = [
            threading.Thread(target=watch, daemon=True)
            for watch in (self._watch_store, self._watch_next_rank)
        ]
        for thread in self._threads:
            thread.start()

    def post(self, failure: Failure) -> Failure:
        """Offer this rank's failure, and return the job's first one."""
        self._closed.set()
        # Wait briefly, so that the root cause is reported before the errors that follow from it.
        time.sleep(POLL_SECONDS * (2 if failure.source == FailureSource.ECHO else 1))
        try:
            return self._offer(failure)
        except RuntimeError:  # the process that held the store is gone
            return self._death or failure

    def wait_for_all(self) -> None:
        """Return when every rank has finished. Each rank watches the next, so none may leave."""
        # A barrier would time out while rank 0 scores a large data set.
        self._store.add("finished", 1)
        while self._store.add("finished", 0) < self._rank_info.world_size:
            time.sleep(POLL_SECONDS / 5)

    def close(self) -> None:
        """End the threads, after `wait_for_all`."""
        self._closed.set()
        with suppress(RuntimeError):  # all work is done, so a lost connection no longer matters
            previous = (self._rank_info.rank - 1) % self._rank_info.world_size
            self._ring.send([torch.zeros(1)], previous, 0).wait()
            for thread in self._threads:
                thread.join()
            self._ring.barrier().wait()  # the store must outlive every rank's polling
        del self._ring

    def _watch_next_rank(self) -> None:
        rank = (self._rank_info.rank + 1) % self._rank_info.world_size
        try:
            self._ring.recv([torch.zeros(1)], rank, 0).wait(_FOREVER)
        except RuntimeError:
            text = f"Rank {rank} died, and its connection closed. See the log of its machine."
            self._death = Failure(rank, text, source=FailureSource.AGREED)
            with suppress(RuntimeError):
                self._offer(self._death)

    def _watch_store(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            try:
                if not self._store.check(["first"]):
                    continue
                first = Failure(**json.loads(self._store.get("first")))
            except RuntimeError:
                text = (
                    "Lost the connection to the job's first machine. See the log of that machine."
                )
                first = self._death or Failure(0, text, source=FailureSource.AGREED)
            self._on_failure(first)
            return

    def _offer(self, failure: Failure) -> Failure:
        encoded = json.dumps(asdict(replace(failure, source=FailureSource.AGREED)))
        return Failure(**json.loads(self._store.compare_set("first", "", encoded)))
