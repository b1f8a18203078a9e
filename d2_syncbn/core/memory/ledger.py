"""What the ranks of one machine tell each other about their GPUs, and their queue for turns."""

import ctypes
import time
from typing import Any

_STALE_SECONDS = 5.0
_POLL_SECONDS = 0.0003


class Row(ctypes.Structure):
    """One rank's entry, in memory that all share. Only that rank writes to it."""

    _fields_ = (
        ("card", ctypes.c_int64),  # a hash of its GPU's identity, or 0 until it has used one
        ("reserved", ctypes.c_int64),  # the bytes that it has taken from the card
        ("wanted", ctypes.c_int64),  # the bytes that it may need while it runs
        ("is_lean", ctypes.c_int64),  # whether it has given back what it can
        ("ticket", ctypes.c_int64),  # when it asked for the turn, or 0
        ("heard", ctypes.c_double),  # when its process last ran
        ("held_up", ctypes.c_double),  # when it last had a ticket
    )


class Ledger:
    """The earliest ticket on a card has the turn. That of a dead or frozen rank does not count.

    Attributes:
        mates: the other ranks on this rank's card, and those that have not chosen one yet.
    """

    def __init__(self, memory: Any, count: int, place: int) -> None:
        self._others = list((Row * count).from_buffer(memory))
        self.own = self._others.pop(place)
        self._place = place
        self.mates: list[Row] = []

    def find_mates(self) -> None:
        self.mates = [row for row in self._others if row.card in (0, self.own.card)]

    def beat(self) -> None:
        """Tell the others that this rank's process is running."""
        self.own.heard = time.monotonic()
        if self.own.ticket:
            self.own.held_up = self.own.heard

    def _queued(self) -> list[Row]:
        recent = time.monotonic() - _STALE_SECONDS
        return [row for row in self.mates if row.ticket and row.heard > recent]

    def wait_for_turn(self) -> None:
        """Lamport's bakery algorithm, with the clock for its numbers."""
        self.own.ticket = 1  # nobody passes a rank that is just drawing its ticket
        ticket = time.monotonic_ns() // 1024 * 1024 + self._place
        self.own.ticket = ticket
        while True:
            ahead = sum(row.ticket < ticket for row in self._queued())
            if not ahead:
                return
            time.sleep(ahead * _POLL_SECONDS)

    def end_turn(self) -> None:
        self.own.ticket = 0

    def last_held_up(self) -> float:
        """When a rank of this machine, on any card, last had the turn or waited for it."""
        return max(row.held_up for row in (self.own, *self._others))
