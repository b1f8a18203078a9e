"""The step of a run with SOLVER.VIRTUAL_RANKS."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..core.comm.collectives import get_rank
from ..core.comm.virtual.ranks import VirtualRanks, run_on_replicas
from ..core.errors import InputError
from ..core.sampling.seeds import derive_seed, seed_rng
from .step import Step
from .step_report import StepReport

T = TypeVar("T")


def check_loader(loader: object, count: int, what: str) -> None:
    if getattr(loader, "virtual_ranks", 0) != count:
        raise InputError(
            f"{what} shares its batches between processes, and this run has {count} virtual "
            "ranks. Use d2_syncbn's build_train_loader with DATALOADER.SAMPLER_TRAIN "
            f"PaddedTrainingSampler. Without a YAML config, pass it virtual_ranks={count}."
        )


class VirtualStep(Step):
    """Each virtual rank gets the batch and the seeds that the real rank of its number would."""

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[Any],
        optimizer: torch.optim.Optimizer,
        amp_dtype: str | None,
        count: int,
    ) -> None:
        check_loader(data_loader, count, "The training loader")
        super().__init__(model, data_loader, optimizer, amp_dtype)
        self.rank_count, self._ranks = count, VirtualRanks(model, count)
        self._seed: tuple[int | str, ...] = ()

    def reseed(self, *parts: int | str) -> None:
        """Hooks run once in a process, and all of them draw what those of rank 0 would."""
        self._seed = parts
        seed_rng(derive_seed(*parts, 0), device=True)

    def on_each_rank(self, function: Callable[[nn.Module], T]) -> list[T]:
        return run_on_replicas(self._ranks, function, self._seed)

    def forward_and_backward(self, batch: Any) -> dict[int, StepReport]:
        reports = {}

        def loss_fn(replica: nn.Module, share: Any) -> Tensor:
            losses = self.forward(replica, share)
            reports[get_rank()] = StepReport({name: loss.detach() for name, loss in losses.items()})
            return self.scaled_total(losses)

        self.optimizer.zero_grad()
        self._ranks.backward(loss_fn, batch.shares(), seed=self._seed)
        return dict(sorted(reports.items()))
