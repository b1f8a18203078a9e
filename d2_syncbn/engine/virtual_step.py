"""The step of SOLVER.VIRTUAL_RANKS. Saved runs go on with its seeds and its rounding."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from ..core.batch_norm.kinds import unwrap
from ..core.comm.collectives import get_rank
from ..core.sampling.seeds import derive_seed, seed_rng, seeded_rng
from .step import Step


@contextmanager
def repeatably(*seed: int | str) -> Iterator[None]:
    """Give this rank its own random numbers, and rounding that no warm-up of the JIT changes."""
    own_seed = derive_seed(*seed, get_rank())
    with seeded_rng(own_seed, device=True), torch.jit.optimized_execution(False):
        yield


class VirtualStep(Step):
    """Each rank has its own random numbers in a step, and rank 0's in the hooks.

    Args:
        seed: the run's, from which the loader's workers get theirs.
        wrap: wraps the model again, since DDP knows only the parameters that trained at the start.
    """

    _seed: tuple[int | str, ...] = ()
    _caches_casts = False  # the cache would add a weight's gradients in half precision

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[Any],
        optimizer: torch.optim.Optimizer,
        amp_dtype: str | None,
        *,
        seed: int,
        wrap: Callable[[nn.Module], nn.Module],
    ) -> None:
        self.loader_seed = seed
        with repeatably(seed, "loader"):
            super().__init__(model, data_loader, optimizer, amp_dtype)
        self._wrap = wrap
        self._averaged = self._trainable()

    def _trainable(self) -> set[int]:
        return {id(parameter) for parameter in self.model.parameters() if parameter.requires_grad}

    def reseed(self, *parts: int | str) -> None:
        self._seed = parts
        seed_rng(derive_seed(*parts, 0), device=True)

    def restart_batches(self) -> Iterator[Any]:
        with repeatably(self.loader_seed, "loader"):
            return super().restart_batches()

    def as_own_rank(self) -> AbstractContextManager[object]:
        return repeatably(*self._seed)

    def stepping(self) -> AbstractContextManager[object]:
        is_ddp = isinstance(self.model, nn.parallel.DistributedDataParallel)
        if is_ddp and not self._trainable() <= self._averaged:
            self.model = self._wrap(unwrap(self.model))
            self._averaged = self._trainable()
        return super().stepping()
