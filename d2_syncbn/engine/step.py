"""One optimisation step, on any device and with or without mixed precision."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from detectron2.engine import SimpleTrainer
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from ..config import check_choice
from ..core.batch_norm.kinds import unwrap
from ..core.comm.collectives import get_rank, get_world_size
from ..core.errors import InputError
from ..core.sampling.seeds import derive_seed, seed_rng
from ..core.virtual.ranks import VirtualRanks, run_on_replicas
from .parallel import device_of
from .step_report import LayerCalls, StepReport, mean_over_ranks

T = TypeVar("T")

AMP_DTYPES = ("auto", "float16", "bfloat16")


class Step(SimpleTrainer):
    """detectron2's ``SimpleTrainer`` and ``AMPTrainer`` in one, without their need for CUDA.

    Args:
        amp_dtype: one of ``AMP_DTYPES``, or None for full precision.
    """

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[Any],
        optimizer: torch.optim.Optimizer,
        amp_dtype: str | None,
    ) -> None:
        super().__init__(model, data_loader, optimizer)
        self.rank_count = get_world_size()
        self._device = device_of(model).type
        if amp_dtype == "auto":
            amp_dtype = "bfloat16" if self._device == "cpu" else "float16"
        if amp_dtype is not None:
            check_choice(amp_dtype, AMP_DTYPES, "SOLVER.AMP.DTYPE")
        self._dtype = None if amp_dtype is None else getattr(torch, amp_dtype)
        self.grad_scaler = torch.amp.GradScaler(self._device, enabled=amp_dtype == "float16")

    @property
    def module(self) -> nn.Module:
        return unwrap(self.model)

    def reseed(self, *parts: int | str) -> None:
        """Seed the global generators from ``parts`` and the rank."""
        seed_rng(derive_seed(*parts, get_rank()), device=True)

    def on_each_rank(self, function: Callable[[nn.Module], T]) -> list[T]:
        """Call ``function`` with the model of each rank that this process runs."""
        return [function(self.module)]

    def run_step(self) -> None:
        assert self.model.training, "A hook left the model in eval mode."
        start = time.perf_counter()
        batch = next(self._data_loader_iter)
        data_time = time.perf_counter() - start
        reports = self.forward_and_backward(batch)
        # This raises on every rank if the step went wrong on one, before the weights change.
        scalars = mean_over_ranks(reports, self.rank_count, data_time, self.iter)
        get_event_storage().put_scalars(**scalars)
        self.update_weights()

    def forward_and_backward(self, batch: Any) -> dict[int, StepReport]:
        """Fill the gradients, and report on each rank that this process runs."""
        with LayerCalls(self.module) as calls:
            losses = self.forward(self.model, batch)
        self.optimizer.zero_grad()
        self.scaled_total(losses).backward()
        return {get_rank(): StepReport(losses, calls.names, calls.groups)}

    def forward(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        # A scripted loss, such as RetinaNet's, rounds differently once the JIT has warmed up, which
        # would make a resumed run differ. That matters only where the kernels are repeatable.
        repeatable = self._device == "cpu" or torch.are_deterministic_algorithms_enabled()
        with (
            torch.autocast(self._device, self._dtype, enabled=self._dtype is not None),
            torch.jit.optimized_execution(not repeatable),
        ):
            losses = model(batch)
        return {"total_loss": losses} if isinstance(losses, Tensor) else losses

    def scaled_total(self, losses: Mapping[str, Any]) -> Tensor:
        return self.grad_scaler.scale(sum(losses.values()))

    def update_weights(self) -> None:
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "grad_scaler": self.grad_scaler.state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load the scaler. `OptimizerState` restores the optimizer, since it knows the config."""
        if state_dict.get("grad_scaler"):
            self.grad_scaler.load_state_dict(state_dict["grad_scaler"])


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
