"""One optimisation step, with or without mixed precision."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from statistics import fmean
from typing import Any

import torch
from detectron2.engine import SimpleTrainer
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from ..compat import restart_loader
from ..core.batch_norm.identity import check_meetings
from ..core.comm import collectives as comm
from ..core.errors import Diverged
from ..core.memory.out_of_memory import check_caught_out_of_memory
from ..core.sampling.seeds import derive_seed, seed_rng
from .parallel import device_of

_MAX_LOSSES = 60  # with more losses, or other names on some rank, the reports are pickled


def mean_over_ranks(
    losses: Mapping[str, Tensor], data_time: float, iteration: int
) -> dict[str, float]:
    """The scalars to log. It costs one host sync and one collective. Every rank must call this."""
    mine = _as_floats(losses)
    check_meetings()  # the GPU has caught up, and no weight has changed yet
    data_times, by_rank = _exchange(mine, data_time)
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
    losses: dict[str, float], data_time: float
) -> tuple[list[float], list[dict[str, float]]]:
    """Every rank's data time and losses.

    Each rank fills its own row of a table of zeros, so a sum gathers them. A row holds the data
    time, a checksum of the losses' names, and their values.
    """
    if comm.get_world_size() == 1:
        return [data_time], [losses]
    table = torch.zeros(comm.get_world_size(), 2 + _MAX_LOSSES, dtype=torch.float64)
    own = [data_time, comm.checksum(list(losses)), *list(losses.values())[:_MAX_LOSSES]]
    table[comm.get_rank(), : len(own)] = torch.tensor(own, dtype=table.dtype)
    rows = comm.all_reduce_host(table).tolist()
    data_times = [row[0] for row in rows]
    checksums = {row[1] for row in rows}
    if len(checksums) > 1 or len(losses) > _MAX_LOSSES:
        return data_times, comm.all_gather_objects(losses)
    return data_times, [dict(zip(losses, row[2:])) for row in rows]


def _as_floats(losses: Mapping[str, Tensor]) -> dict[str, float]:
    """Read the values, once for each device: a model may mix CPU and GPU losses."""
    by_device = defaultdict(list)
    for loss in losses.values():
        by_device[loss.device].append(loss.detach().reshape(()))
    values = {device: iter(torch.stack(found).tolist()) for device, found in by_device.items()}
    return {name: next(values[loss.device]) for name, loss in losses.items()}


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
        self._device = device_of(model).type
        if amp_dtype == "auto":
            amp_dtype = "bfloat16" if self._device == "cpu" else "float16"
        self._dtype = None if amp_dtype is None else getattr(torch, amp_dtype)
        self.grad_scaler = torch.amp.GradScaler(self._device, enabled=amp_dtype == "float16")

    def reseed(self, *parts: int | str) -> None:
        """Seed the global generators from ``parts`` and the rank."""
        seed_rng(derive_seed(*parts, comm.get_rank()), device=True)

    def as_own_rank(self) -> AbstractContextManager[object]:
        """The context of work that each rank does on its own data, such as a PreciseBN pass."""
        return nullcontext()

    def restart_batches(self) -> Iterator[Any]:
        """Start and return a new iterator over the loader, whose position has changed."""
        restart_loader(self)
        return self._data_loader_iter

    def stepping(self) -> AbstractContextManager[object]:
        """The context of the trainer's ``run_step``, which a subclass may have overridden."""
        return self.as_own_rank()

    def run_step(self) -> None:
        assert self.model.training, "A hook left the model in eval mode."
        start = time.perf_counter()
        batch = next(self._data_loader_iter)
        data_time = time.perf_counter() - start
        losses = self.forward(batch)
        self.optimizer.zero_grad()
        self.backward(losses)
        check_caught_out_of_memory()
        # This raises on every rank if the step went wrong on one, before the weights change.
        get_event_storage().put_scalars(**mean_over_ranks(losses, data_time, self.iter))
        self.update_weights()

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

    def backward(self, losses: Mapping[str, Any]) -> None:
        self.grad_scaler.scale(sum(losses.values())).backward()

    def update_weights(self) -> None:
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "grad_scaler": self.grad_scaler.state_dict()}
