"""One optimisation step, on real or virtual ranks, with or without mixed precision."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import torch
from detectron2.engine import SimpleTrainer
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from ..compat import restart_loader
from ..core.batch_norm.identity import check_meetings
from ..core.batch_norm.kinds import unwrap
from ..core.comm import collectives as comm
from ..core.errors import Diverged
from ..core.sampling.seeds import derive_seed, seed_rng
from ..data.hosted import RankLoaders
from .parallel import device_of

T = TypeVar("T")
_MAX_LOSSES = 60  # with more losses, or other names on some rank, the reports are pickled


class StepReport(NamedTuple):
    """One rank's step."""

    losses: Mapping[str, Tensor]
    data_time: float


def mean_over_ranks(
    reports: Mapping[int, StepReport], rank_count: int, iteration: int
) -> dict[str, float]:
    """The scalars to log. It costs one host sync and one collective. Every rank must call this.

    Args:
        reports: by rank, for the ranks that this process runs.
    """
    mine = _as_floats(reports)
    check_meetings()  # the GPU has caught up, and no weight has changed yet
    data_times, by_rank = _exchange(reports, mine, rank_count)
    for rank, own in enumerate(by_rank):
        if not math.isfinite(sum(own.values())):
            raise Diverged(
                f"The loss is not finite at iteration {iteration} on rank {rank}: {own}. Lower "
                "SOLVER.BASE_LR, or check the data."
            )
    all_names = dict.fromkeys(itertools.chain(*by_rank))
    means = {name: fmean(own.get(name, 0.0) for own in by_rank) for name in all_names}
    return {"data_time": max(data_times), **means, "total_loss": sum(means.values())}


def _exchange(
    reports: Mapping[int, StepReport], losses: Mapping[int, dict[str, float]], rank_count: int
) -> tuple[list[float], list[dict[str, float]]]:
    """Every rank's data time and losses.

    Each rank fills its own row of a table of zeros, so a sum gathers them. A row holds the data
    time, a checksum of the losses' names, and their values.
    """
    table = torch.zeros(rank_count, 2 + _MAX_LOSSES, dtype=torch.float64)
    for rank, own in losses.items():
        values = list(own.values())[:_MAX_LOSSES]
        row = [reports[rank].data_time, comm.checksum(list(own)), *values]
        table[rank, : len(row)] = torch.tensor(row, dtype=table.dtype)
    rows = comm.all_reduce_host(table).tolist()
    data_times = [row[0] for row in rows]
    checksums = {row[1] for row in rows}
    names = next(iter(losses.values()))
    if len(checksums) > 1 or len(names) > _MAX_LOSSES:
        return data_times, _gather(losses)
    return data_times, [dict(zip(names, row[2:])) for row in rows]


def _as_floats(reports: Mapping[int, StepReport]) -> dict[int, dict[str, float]]:
    """Read the values, once for each device: a model may mix CPU and GPU losses."""
    by_device = defaultdict(list)
    for report in reports.values():
        for loss in report.losses.values():
            by_device[loss.device].append(loss.detach().reshape(()))
    values = {device: iter(torch.stack(found).tolist()) for device, found in by_device.items()}
    return {
        rank: {name: next(values[loss.device]) for name, loss in report.losses.items()}
        for rank, report in reports.items()
    }


def _gather(by_rank: Mapping[int, Any]) -> list[Any]:
    return [value for part in comm.all_gather_objects(list(by_rank.values())) for value in part]


class Step(SimpleTrainer):
    """detectron2's ``SimpleTrainer`` and ``AMPTrainer`` in one, without their need for CUDA.

    Args:
        amp_dtype: "auto", "float16" or "bfloat16", or None for full precision.
    """

    model: nn.Module
    _caches_casts = True

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[Any],
        optimizer: torch.optim.Optimizer,
        amp_dtype: str | None,
    ) -> None:
        super().__init__(model, data_loader, optimizer)
        # Starting a DataLoader draws a random number. detectron2's main would start it inside the
        # first step, and so shift that step's sampling.
        _ = self._data_loader_iter
        self.rank_count = comm.get_world_size()
        self._device = device_of(model).type
        if amp_dtype == "auto":
            amp_dtype = "bfloat16" if self._device == "cpu" else "float16"
        self._dtype = None if amp_dtype is None else getattr(torch, amp_dtype)
        self.grad_scaler = torch.amp.GradScaler(self._device, enabled=amp_dtype == "float16")

    def reseed(self, *parts: int | str) -> None:
        """Seed the global generators from ``parts`` and the rank."""
        seed_rng(derive_seed(*parts, comm.get_rank()), device=True)

    def on_each_rank(self, function: Callable[[nn.Module], T]) -> list[T]:
        """Call ``function`` with the model, as each rank that this process runs."""
        return [function(unwrap(self.model))]

    def restart_batches(self) -> Iterator[Any]:
        """Give the step a new iterator over its loader, whose place has changed, and return it."""
        if isinstance(self.data_loader, RankLoaders):
            self.data_loader.restart()
        restart_loader(self)
        return self._data_loader_iter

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
        batch, seconds = timed_next(self._data_loader_iter)
        losses = self.forward(batch)
        self.optimizer.zero_grad()
        self.scaled_total(losses).backward()
        return {comm.get_rank(): StepReport(losses, seconds)}

    def forward(self, batch: Any) -> dict[str, Tensor]:
        # A scripted loss, such as RetinaNet's, rounds differently once the JIT has warmed up, which
        # would make a resumed run differ. That matters only where the kernels are repeatable.
        repeatable = self._device == "cpu" or torch.are_deterministic_algorithms_enabled()
        autocast = torch.autocast(
            self._device,
            dtype=self._dtype,
            enabled=self._dtype is not None,
            cache_enabled=self._caches_casts,
        )
        with autocast, torch.jit.optimized_execution(not repeatable):
            losses = self.model(batch)
        return {"total_loss": losses} if isinstance(losses, Tensor) else losses

    def scaled_total(self, losses: Mapping[str, Any]) -> Tensor:
        return self.grad_scaler.scale(sum(losses.values()))

    def update_weights(self) -> None:
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "grad_scaler": self.grad_scaler.state_dict()}


def timed_next(batches: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    batch = next(batches)
    return batch, time.perf_counter() - start
