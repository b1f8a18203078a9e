"""Memory that the ranks of one machine share, and sums through it.

The memory is an anonymous file, so it needs no /dev/shm, and ends with its last process.
"""

import ctypes
import mmap
import os
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from .tree import reduce_rows, reduced

# Gives each rank's vector of integers as a row.
Stack = Callable[[Tensor], Tensor]

_MFD_CLOEXEC = 1
_TABLE_BYTES = 128 << 20


class Shared(NamedTuple):
    memory: mmap.mmap
    ranks: list[int]  # those that have it


def share_memory(stack: Stack, rank: int, size: int) -> Shared | None:
    """``size`` bytes of zeros for each machine. Every rank must call this.

    Each rank offers a file under a random name, and takes the first one that it can reach.
    """
    name = uuid.uuid4().int >> 65
    own = -1
    if sys.platform == "linux":  # conda's Python lacks os.memfd_create
        own = ctypes.CDLL(None).memfd_create(str(name).encode(), _MFD_CLOEXEC)
    if own >= 0:
        os.ftruncate(own, size)
    memory = None
    chosen = -1
    offers = stack(torch.tensor([os.getpid(), own, name], device="cpu")).tolist()
    for number, offer in enumerate(offers):
        memory = _open(*offer)
        if memory is not None:
            chosen = number
            break
    choices = stack(torch.tensor(chosen, device="cpu")).tolist()  # now all have opened theirs
    if own >= 0:
        os.close(own)
    if memory is None:
        return None
    return Shared(memory, [other for other, choice in enumerate(choices) if choice == chosen])


def _open(pid: int, descriptor: int, name: int) -> mmap.mmap | None:
    path = f"/proc/{pid}/fd/{descriptor}"
    with suppress(OSError):
        if str(name) in os.readlink(path):
            with open(path, "r+b") as file:
                return mmap.mmap(file.fileno(), 0)
    return None


class SharedSums:
    """All-reduces for a group that is on one machine, a bounded piece at a time.

    Each rank writes its piece to its row of a table. Each then reduces one column into the last
    row, which all read.
    """

    def __init__(self, memory: mmap.mmap, rank: int, size: int) -> None:
        cell = _TABLE_BYTES // (size + 1) // size // 64 * 64
        table = torch.frombuffer(memory, dtype=torch.uint8, count=(size + 1) * size * cell)
        self._table = table.view(size + 1, -1)
        self._rank = rank
        self._size = size

    @classmethod
    def among(cls, stack: Stack, rank: int, size: int) -> "SharedSums | None":
        """None unless all ranks are on one machine. Every rank must call this."""
        shared = share_memory(stack, rank, _TABLE_BYTES)
        if shared is None or len(shared.ranks) < size:
            return None
        with torch.inference_mode(False):
            return cls(shared.memory, rank, size)

    def all_reduce(self, flat: Tensor, op: str, host_barrier: Callable[[], None]) -> None:
        table = self._table.view(flat.dtype)
        for piece in flat.split(table.shape[1]):
            *rows, result = table[:, : len(piece)]
            rows[self._rank].copy_(piece)
            host_barrier()
            *cells, total = (row.tensor_split(self._size)[self._rank] for row in (*rows, result))
            # The cells are ours to overwrite, and a sum in place needs no fresh memory.
            total.copy_(reduce_rows(cells, Tensor.add_) if op == "SUM" else reduced(cells, op))
            host_barrier()
            piece.copy_(result)
