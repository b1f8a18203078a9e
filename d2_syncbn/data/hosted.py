"""Loaders for the virtual ranks that one process hosts."""

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core.comm.collectives import get_rank, get_world_size
from ..core.comm.context import current
from ..core.errors import NeedsProcesses
from ..core.exact.processes import is_exact
from ..core.sampling.seeds import derive_seed, seeded_rng
from ..core.virtual.ranks import VirtualRanks


class HostedBatch(list[Any]):
    """The samples of all the virtual ranks that a process hosts."""

    sizes: list[int]

    def shares(self) -> list[list[Any]]:
        """Each virtual rank's own batch."""
        samples = iter(self)
        return [list(itertools.islice(samples, size)) for size in self.sizes]


def own_shares(batches: Iterable[HostedBatch]) -> Callable[[], Iterator[list[Any]]]:
    """Split batches by rank. Each hosted rank calls the result once, in turn, for its stream."""
    waiting: dict[int, deque[list[Any]]] = defaultdict(deque)
    stream = iter(batches)
    slots = itertools.count()

    def of_slot(slot: int) -> Iterator[list[Any]]:
        while True:
            if not waiting[slot]:
                batch = next(stream, None)
                if batch is None:
                    return
                for other, share in enumerate(batch.shares()):
                    waiting[other].append(share)
            share = waiting[slot].popleft()
            if share:
                yield share

    return lambda: of_slot(next(slots))


class RankLoaders:
    """The loaders that the hosted ranks built. Inside a virtual rank, it stands for that one's."""

    def __init__(self, loaders: dict[int, Any], virtual_ranks: int, seed: int) -> None:
        self._loaders = loaders
        self.virtual_ranks = virtual_ranks
        self._seed = seed
        self._running: dict[int, Iterator[Any]] = {}

    @property
    def own(self) -> Any:
        """Outside a virtual rank, it is the first hosted rank's."""
        return self._loaders[current.rank.number if current.rank else min(self._loaders)]

    def restart(self) -> None:
        """Drop the running rank's iterator."""
        assert current.rank is not None
        self._running.pop(current.rank.number, None)

    def __iter__(self) -> "RankLoaders":
        return self

    def __next__(self) -> Any:
        if current.rank is None:
            raise unused_ranks(self.virtual_ranks)
        if current.rank.number not in self._running:
            with starting_loader(self._seed):
                self._running[current.rank.number] = iter(self.own)
        return next(self._running[current.rank.number])


def starting_loader(seed: int) -> AbstractContextManager[None]:
    """A DataLoader draws its workers' seeds as it starts. Threads and processes draw the same."""
    return seeded_rng(derive_seed(seed, "loader", get_rank()))


def are_processes(count: int) -> bool:
    """Whether each of ``count`` virtual ranks is a process of this job, on the exact backend."""
    return count == get_world_size() and (count == 1 or is_exact(dist.group.WORLD))


def unused_ranks(count: int) -> NeedsProcesses:
    return NeedsProcesses(count, "the script takes its steps without the virtual ranks' threads")


def expect_virtual_step(owner: object, count: int) -> None:
    """While ``owner`` lives, refuse optimizer steps that are not those of ``count`` ranks."""
    before = VirtualRanks.backwards_so_far

    def check(*args: Any) -> None:
        if VirtualRanks.backwards_so_far == before and not are_processes(count):
            raise unused_ranks(count)

    weakref.finalize(owner, register_optimizer_step_pre_hook(check).remove)
