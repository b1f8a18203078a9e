"""One optimisation step, on real or virtual ranks, with or without mixed precision."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from detectron2.engine import SimpleTrainer
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core.batch_norm.debug import watching_layers
from ..core.batch_norm.kinds import unwrap
from ..core.batch_norm.layer import SyncBatchNorm
from ..core.comm.collectives import get_rank, get_world_size
from ..core.comm.context import USE_REAL_RANKS, LayerNames
from ..core.errors import InputError
from ..core.sampling.seeds import derive_seed, seed_rng
from ..core.virtual.ranks import VirtualRanks
from ..data.hosted import RankLoaders, unused_ranks
from .parallel import device_of
from .step_report import StepReport, mean_over_ranks

T = TypeVar("T")


class Step(SimpleTrainer):
    """detectron2's ``SimpleTrainer`` and ``AMPTrainer`` in one, without their need for CUDA.

    Args:
        amp_dtype: "auto", "float16" or "bfloat16", or None for full precision.
    """

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[Any],
        optimizer: torch.optim.Optimizer,
        amp_dtype: str | None,
    ) -> None:
        super().__init__(model, data_loader, optimizer)
        self.rank_count, self._name_of = get_world_size(), LayerNames(unwrap(model))
        self._device = device_of(model).type
        if amp_dtype == "auto":
            amp_dtype = "bfloat16" if self._device == "cpu" else "float16"
        self._dtype = None if amp_dtype is None else getattr(torch, amp_dtype)
        self.grad_scaler = torch.amp.GradScaler(self._device, enabled=amp_dtype == "float16")

    def reseed(self, *parts: int | str) -> None:
        """Seed the global generators from ``parts`` and the rank."""
        seed_rng(derive_seed(*parts, get_rank()), device=True)

    def on_each_rank(self, function: Callable[[nn.Module], T]) -> list[T]:
        """Call ``function`` with the model, as each rank that this process runs."""
        return [function(unwrap(self.model))]

    def supervise(self, run_step: Callable[[], None]) -> None:
        """Call the trainer's ``run_step``, which a subclass may have overridden."""
        run_step()

    def run_step(self) -> None:
        assert self.model.training, "A hook left the model in eval mode."
        # This raises on every rank if the step went wrong on one, before the weights change.
        scalars = mean_over_ranks(self.forward_and_backward(), self.rank_count, self.iter)
        get_event_storage().put_scalars(**scalars)
        self.update_weights()

    def forward_and_backward(self) -> dict[int, StepReport]:
        """Fill the gradients, and report on each rank that this process runs."""
        (batch, seconds), layers = _timed_next(self._data_loader_iter), list[SyncBatchNorm]()
        with watching_layers(layers.append):
            losses = self.forward(batch)
        self.optimizer.zero_grad()
        self.scaled_total(losses).backward()
        calls = [(self._name_of(layer), layer._group.ranks or ()) for layer in layers]
        return {get_rank(): StepReport(losses, seconds, calls)}

    def forward(self, batch: Any) -> dict[str, Tensor]:
        # A scripted loss, such as RetinaNet's, rounds differently once the JIT has warmed up, which
        # would make a resumed run differ. That matters only where the kernels are repeatable.
        repeatable = self._device == "cpu" or torch.are_deterministic_algorithms_enabled()
        with (
            torch.autocast(self._device, self._dtype, enabled=self._dtype is not None),
            torch.jit.optimized_execution(not repeatable),
        ):
            losses = self.model(batch)
        return {"total_loss": losses} if isinstance(losses, Tensor) else losses

    def scaled_total(self, losses: Mapping[str, Any]) -> Tensor:
        return self.grad_scaler.scale(sum(losses.values()))

    def update_weights(self) -> None:
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "grad_scaler": self.grad_scaler.state_dict()}


def _timed_next(batches: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return next(batches), time.perf_counter() - start


class VirtualStep(Step):
    """Each virtual rank gets the batch and the seeds that the real rank of its number would."""

    def __init__(self, *parts: Any, count: int) -> None:
        super().__init__(*parts)
        self.rank_count, self.ranks = count, VirtualRanks(self.model, count)
        self._seed: tuple[int | str, ...] = ()
        self._may_update = False

    def reseed(self, *parts: int | str) -> None:
        """Hooks run once in a process, and all of them draw what those of rank 0 would."""
        self._seed = parts
        seed_rng(derive_seed(*parts, 0), device=True)

    def on_each_rank(self, function: Callable[[nn.Module], T]) -> list[T]:
        return self.ranks.each(function, seed=self._seed)

    def supervise(self, run_step: Callable[[], None]) -> None:
        """Refuse a ``run_step`` that updates weights itself, as its gradients are not averaged."""

        def check(*args: Any) -> None:
            if not self._may_update:
                raise unused_ranks(self.rank_count)

        before = VirtualRanks.backwards_so_far
        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(check))
            stack.enter_context(watching_layers(check))
            run_step()
        if VirtualRanks.backwards_so_far == before:
            check()

    def update_weights(self) -> None:
        self._may_update = True
        try:
            super().update_weights()
        finally:
            self._may_update = False

    def forward_and_backward(self) -> dict[int, StepReport]:
        loader, seconds = self._data_loader_iter, 0.0
        shares: list[Any] = [None] * len(self.ranks.hosted)
        if not isinstance(loader, RankLoaders):
            batch, seconds = _timed_next(loader)
            if not hasattr(batch, "shares"):
                raise InputError(
                    "The trainer's loader was replaced by one that shares its batches between "
                    f"processes. Return it from build_train_loader instead. {USE_REAL_RANKS}"
                )
            shares = batch.shares()

        def loss_fn(model: nn.Module, share: Any) -> Any:
            share, own_seconds = _timed_next(loader) if share is None else (share, seconds)
            losses = self.forward(share)
            return self.scaled_total(losses), (losses, own_seconds)

        self.optimizer.zero_grad()
        results = self.ranks.backward(loss_fn, shares, seed=self._seed)
        return {rank: StepReport(*extra) for rank, (_, extra) in zip(self.ranks.hosted, results)}
