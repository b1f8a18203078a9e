"""How much of a shared GPU one rank holds, and how much it may hold. Sizes are in bytes."""

import zlib
from typing import Any

import torch

from ..devices import gpu_uuid
from .memory_table import SharedMemoryTable
from .workload import MARGIN, Workload

# These are fractions of a rank's equal share of the card.
_FIRST_BUDGET = 3 / 4  # what ranks that sync in a step use until they have seen all their layers
_BUDGET = 1 / 1.15  # what they use from then on
_WORTH_EMPTYING = 1 / 32


class MemoryBudget:
    """Reads the rank's allocator, publishes its figures, and derives limits from all ranks'.

    Attributes:
        workload: the one that the rank is running.
        usable: the card without the CUDA contexts and other programs.
        wants_entire_gpu: whether the others are to free all that they can.
    """

    def __init__(self, memory_table: SharedMemoryTable) -> None:
        self._table = memory_table
        self.device: torch.device | None = None
        self.workload = Workload()
        self.allocated = 0
        self.reserved = 0
        self.usable = 0
        self.wants_entire_gpu = False
        self._allocations = 0
        self._most_allocated = 0
        self._unfreeable_cache = 0  # what emptying the cache could not free

    def set_device(self, device: torch.device) -> None:
        self.device = device
        self._table.own.card = 1 + zlib.crc32(gpu_uuid(device.index).encode())

    def _stats(self) -> Any:
        assert self.device is not None
        return torch._C._cuda_memoryStats(self.device.index)  # without the cost of its wrappers

    def count_allocations(self) -> int:
        return self._stats()["allocation"]["all"]["allocated"]

    def read_allocator(self, offloaded: int, *, is_one_layer: bool) -> None:
        """Update the workload's figures, and publish them to the other ranks.

        Args:
            is_one_layer: whether at most one layer has run since the last reading.
        """
        stats = self._stats()
        reserved = stats["reserved_bytes"]["all"]["current"]
        allocated = stats["allocated_bytes"]["all"]["current"]
        most_allocated = stats["allocated_bytes"]["all"]["peak"]
        allocations = stats["allocation"]["all"]["allocated"]
        workload = self.workload
        own = self._table.own
        if reserved > self.reserved:  # otherwise it may be the cache of other work
            workload.peak_reserved = max(workload.peak_reserved, reserved)
            workload.peak_demand = max(workload.peak_demand, reserved)
        workload.peak_demand = max(workload.peak_demand, allocated + offloaded)
        if is_one_layer:
            highest = most_allocated if most_allocated > self._most_allocated else allocated
            growth = max(reserved - self.reserved, highest - self.allocated)
            workload.max_memory_growth = max(workload.max_memory_growth, growth)
        if allocations != self._allocations:
            own.cache_released = False
        self._allocations = allocations
        self.allocated = allocated
        self._most_allocated = most_allocated
        self.reserved = reserved
        own.reserved = reserved
        own.wanted = self.usable if self.wants_entire_gpu else int(workload.wanted())

    def measure_usable(self) -> None:
        """Find the ranks on this GPU, and how much of it they can use together."""
        self._table.find_peers()
        free, _ = torch.cuda.mem_get_info(self.device)
        self.usable = free + self.reserved + self.reserved_by_peers()

    def reserved_by_peers(self) -> int:
        return sum(row.reserved for row in self._table.peers)

    def equal_share(self) -> float:
        return self.usable / (1 + len(self._table.peers))

    def max_wanted(self) -> int:
        """What the next rank to run may need, which is the most that any rank wants."""
        return max(row.wanted for row in (self._table.own, *self._table.peers))

    def idle_limit(self) -> float:
        """What a waiting rank may hold while another one runs."""
        return (self.usable - self.max_wanted()) / max(len(self._table.peers), 1)

    def bytes_over_idle_limit(self) -> float:
        """What this rank must offload before it waits."""
        return self.allocated + self._unfreeable_cache - self.idle_limit()

    def running_limit(self, *, in_forward: bool) -> float:
        """What this rank may hold while it runs, leaving room for its largest layer."""
        workload = self.workload
        if not workload.syncs_in_step:
            return self.usable - self.reserved_by_peers() - MARGIN * workload.max_memory_growth
        budget = _FIRST_BUDGET if workload.is_profiling and in_forward else _BUDGET
        return min(budget * self.equal_share(), self.idle_limit()) - workload.max_memory_growth

    def exceeds_equal_share(self) -> bool:
        """Whether any rank wants more than that, or this one would without offloading."""
        return max(self.max_wanted(), MARGIN * self.workload.peak_demand) > self.equal_share()

    def is_half_full(self) -> bool:
        return self.reserved + self.reserved_by_peers() > self.usable / 2

    def peers_have_memory_to_release(self) -> bool:
        limit = self.idle_limit()
        return any(row.reserved > limit and not row.cache_released for row in self._table.peers)

    def is_cache_worth_emptying(self) -> bool:
        cache = self.reserved - self.allocated
        return cache - self._unfreeable_cache > _WORTH_EMPTYING * self.equal_share()

    def note_emptied_cache(self) -> None:
        """Call this after emptying the cache and reading the allocator."""
        self._unfreeable_cache = self.reserved - self.allocated
