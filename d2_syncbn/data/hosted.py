"""Loaders for the virtual ranks that one process hosts."""

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core.comm.context import USE_PROCESSES, current
from ..core.errors import InputError
from ..core.sampling.seeds import preserved_rng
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
    stream, slots = iter(batches), itertools.count()

    def of_slot(slot: int) -> Iterator[list[Any]]:
        while waiting[slot] or (batch := next(stream, None)) is not None:
            for other, share in enumerate(() if waiting[slot] else batch.shares()):  # type: ignore[union-attr]
                waiting[other].append(share)
            if share := waiting[slot].popleft():
                yield share

    return lambda: of_slot(next(slots))


class RankLoaders:
    """The loaders that the hosted ranks built. Inside a virtual rank, it stands for that one's."""

    def __init__(self, loaders: dict[int, Any], virtual_ranks: int) -> None:
        self._loaders, self.virtual_ranks = loaders, virtual_ranks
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
            with preserved_rng():  # a DataLoader draws here, which a real rank's does before a step
                self._running[current.rank.number] = iter(self.own)
        return next(self._running[current.rank.number])


def unused_ranks(count: int) -> InputError:
    return InputError(
        f"SOLVER.VIRTUAL_RANKS is {count}, but this script takes its steps without the virtual "
        "ranks, so the result would depend on the number of processes. Use SyncBNTrainer's own "
        "run_step, and do any other work in hooks. In a loop of your own, pass batch.shares() to "
        f"VirtualRanks.backward. {USE_PROCESSES}"
    )


def expect_virtual_step(owner: object, count: int) -> None:
    """While ``owner`` lives, refuse optimizer steps until `VirtualRanks.backward` has run."""
    before = VirtualRanks.backwards_so_far

    def check(*args: Any) -> None:
        if VirtualRanks.backwards_so_far == before:
            raise unused_ranks(count)

    weakref.finalize(owner, register_optimizer_step_pre_hook(check).remove)
