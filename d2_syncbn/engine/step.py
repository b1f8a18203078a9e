"""One optimisation step, on any device and with or without mixed precision."""

import math
import time
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

import torch
from detectron2.engine import SimpleTrainer
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from ..config import check_choice
from ..core.comm.collectives import all_gather_objects
from .parallel import device_of, load_optimizer_state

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
        self._device = device_of(model).type
        if amp_dtype == "auto":
            amp_dtype = "bfloat16" if self._device == "cpu" else "float16"
        if amp_dtype is not None:
            check_choice(amp_dtype, AMP_DTYPES, "SOLVER.AMP.DTYPE")
        self._dtype = None if amp_dtype is None else getattr(torch, amp_dtype)
        self.grad_scaler = torch.amp.GradScaler(self._device, enabled=amp_dtype == "float16")

    def run_step(self) -> None:
        assert self.model.training, "A hook left the model in eval mode."
        start = time.perf_counter()
        batch = next(self._data_loader_iter)
        data_time = time.perf_counter() - start
        with (
            torch.autocast(self._device, self._dtype, enabled=self._dtype is not None),
            # A scripted loss, such as RetinaNet's, rounds differently once the JIT has warmed up,
            # which would make a resumed run differ. GPU kernels are not repeatable anyway.
            torch.jit.optimized_execution(self._device != "cpu"),
        ):
            losses = self.model(batch)
        if isinstance(losses, Tensor):
            losses = {"total_loss": losses}
        self.optimizer.zero_grad()
        self.grad_scaler.scale(sum(losses.values())).backward()
        self._record(losses, data_time)
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()

    def _record(self, losses: Mapping[str, Tensor], data_time: float) -> None:
        """Every rank sees the mean losses, so all stop before a diverged step is applied."""
        mine = {name: loss.item() for name, loss in losses.items()}
        all_losses, data_times = zip(*all_gather_objects((mine, data_time)))
        for rank, values in enumerate(all_losses):
            if not math.isfinite(sum(values.values())):
                raise FloatingPointError(
                    f"The loss is not finite at iteration {self.iter} on rank {rank}: {values}. "
                    "Lower SOLVER.BASE_LR, or check the data."
                )
        means = {name: fmean(rank.get(name, 0.0) for rank in all_losses) for name in mine}
        scalars = {"data_time": max(data_times), **means, "total_loss": sum(means.values())}
        get_event_storage().put_scalars(**scalars)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "grad_scaler": self.grad_scaler.state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        load_optimizer_state(self.optimizer, state_dict["optimizer"])
        if state_dict.get("grad_scaler"):
            self.grad_scaler.load_state_dict(state_dict["grad_scaler"])
