"""What the ranks of one machine tell each other about their GPUs, and their queue for turns."""

import ctypes
import time
from typing import Any

_STALE_SECONDS = 5.0
_POLL_SECONDS = 0.0003


class RankEntry(ctypes.Structure):
    """One rank's entry, in memory that all share. Only that rank writes to it."""

    _fields_ = (
        ("card", ctypes.c_int64),  # a hash of its GPU's identity, or 0 until it has used one
        ("reserved", ctypes.c_int64),  # the bytes that it has taken from the card
        ("wanted", ctypes.c_int64),  # the bytes that it may need while it runs
        ("cache_released", ctypes.c_int64),  # whether it has given back what it can
        ("ticket", ctypes.c_int64),  # when it asked for the turn, or 0
        ("last_heartbeat", ctypes.c_double),  # when its process last ran
        ("last_in_queue", ctypes.c_double),  # when it last had a ticket
    )


class SharedMemoryTable:
    """Each rank's GPU memory, and a queue for turns that ignores dead or frozen ranks.

    Attributes:
        peers: the other ranks on this rank's card, and those that have not chosen one yet.
    """

    def __init__(self, memory: Any, count: int, local_rank: int) -> None:
        self._others = list((RankEntry * count).from_buffer(memory))
        self.own = self._others.pop(local_rank)
        self._local_rank = local_rank
        self.peers: list[RankEntry] = []

    def find_peers(self) -> None:
        self.peers = [row for row in self._others if row.card in (0, self.own.card)]

    def heartbeat(self) -> None:
        """Tell the others that this rank's process is running."""
        self.own.last_heartbeat = time.monotonic()
        if self.own.ticket:
            self.own.last_in_queue = self.own.last_heartbeat

    def _queued(self) -> list[RankEntry]:
        recent = time.monotonic() - _STALE_SECONDS
        return [row for row in self.peers if row.ticket and row.last_heartbeat > recent]

    def wait_for_turn(self) -> None:
        """Take a ticket, and wait until it is the earliest on this GPU, as in Lamport's bakery."""
        self.own.ticket = 1  # nobody passes a rank that is just drawing its ticket
        ticket = time.monotonic_ns() // 1024 * 1024 + self._local_rank
        self.own.ticket = ticket
        while True:
            ahead = sum(row.ticket < ticket for row in self._queued())
            if not ahead:
                return
            time.sleep(ahead * _POLL_SECONDS)

    def end_turn(self) -> None:
        self.own.ticket = 0

    def last_queue_time(self) -> float:
        """When a rank of this machine, on any card, last had the turn or waited for it."""
        return max(row.last_in_queue for row in (self.own, *self._others))
