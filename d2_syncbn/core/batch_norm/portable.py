"""The steps of synchronised BN in torch operators: for any device, and the kernels' reference."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .moments import Moments, cast, channel_moments, merge, stats_dtype, values_per_channel


class Local(NamedTuple):
    """One rank's batch, before pooling."""

    values: int  # per channel
    weight: int  # what the batch counts for in its group
    mean: Tensor  # (C,), float64
    var: Tensor  # (C,), float64
    message: Tensor | None = None  # set by a path that computes it along with the moments


class Statistics(NamedTuple):
    """What a batch is normalised by."""

    mean: Tensor  # (C,), float32 or wider
    var: Tensor  # (C,), float32 or wider
    share: Tensor  # (), float64: the weight that each of this rank's values has in them


class RunningStats(NamedTuple):
    """A layer's running statistics, and how to update them."""

    mean: Tensor
    var: Tensor
    batches: Tensor
    momentum: float | None
    unbiased: bool = False

    def update(self, mean: Tensor, var: Tensor, usable: Tensor) -> None:
        """Take in a batch's statistics if ``usable``, without reading that flag on the host."""
        self.batches.add_(usable)
        for running, batch in ((self.mean, mean), (self.var, var)):
            step = (batch - running).where(usable, 0.0)
            if self.momentum is None:
                running.add_(step / self.batches.clamp(min=1))
            else:
                running.add_(step, alpha=self.momentum)

    def update_if_finite(self, mean: Tensor, var: Tensor, *, may_read: bool) -> None:
        """If the host ``may_read`` the values, the usual case needs no masks."""
        is_usual = self.momentum is not None and self.mean.dtype == self.var.dtype == mean.dtype
        if may_read and is_usual and math.isfinite(mean.dot(var).item()):
            self.batches.add_(1)
            torch._foreach_lerp_([self.mean, self.var], [mean, var], self.momentum)
        else:
            self.update(mean, var, (mean + var).isfinite().all())


class Portable:
    """Each method is one step between two collectives. None of them communicates."""

    def measure(self, x: Tensor, weight: int) -> Local:
        return Local(values_per_channel(x), weight, *channel_moments(x))

    def message(self, local: Local) -> Tensor:
        """What the group sums: the weight, and the weighted first and second raw moments.

        In float64 that leaves a relative error in the variance of about 1e-16 * mean^2 / var.
        """
        square = torch.addcmul(local.var, local.mean, local.mean)
        return torch.cat([square.new_ones(1), local.mean, square]) * local.weight

    def finish(
        self, local: Local, sums: Tensor | None, dtype: torch.dtype, running: RunningStats | None
    ) -> Statistics:
        """Turn the group's summed message into statistics, and update ``running`` with them.

        A rank that is alone passes no ``sums``. If no rank has any weight, each keeps its own
        moments. Statistics that are not finite leave ``running`` unchanged.
        """
        weight = local.mean.new_full((), local.weight)
        total = weight
        mean = local.mean
        var = local.var
        if sums is not None:
            total = sums[0]
            mean, square = (sums[1 : 1 + 2 * len(mean)] / total).chunk(2)
            var = torch.addcmul(square, mean, mean, value=-1).clamp(min=0)
            seen = total > 0
            mean = mean.where(seen, local.mean)
            var = var.where(seen, local.var)
        if running is not None:
            tracked = var * (total / (total - 1).clamp(min=1)) if running.unbiased else var
            self.track(running, mean, tracked, (mean + var).isfinite().all() & (total > 0))
        share = weight / (total.clamp(min=1) * max(local.values, 1))
        return Statistics(mean.to(dtype), var.to(dtype), share)

    def track(self, running: RunningStats, mean: Tensor, var: Tensor, usable: Tensor) -> None:
        running.update(mean, var, usable)

    def normalize(
        self, x: Tensor, stats: Statistics, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        dtype = stats_dtype(x)
        weight = cast(weight, dtype)
        bias = cast(bias, dtype)
        return F.batch_norm(x, stats.mean, stats.var, weight, bias, False, 0.0, eps)

    def gradient_sums(
        self, grad: Tensor, x: Tensor, stats: Statistics, weight: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the weight and the bias, and a (2, C) copy for the group to sum."""
        mean, var, _ = stats
        if x.numel() == 0:
            sum_gz = torch.zeros_like(mean)
            sum_g = torch.zeros_like(mean)
        else:
            invstd = (var + eps).rsqrt()
            # The CPU kernel reads the first pair of statistics and the CUDA kernel the second.
            # Neither sum depends on the weight, but both kernels want one.
            _, sum_gz, sum_g = torch.ops.aten.native_batch_norm_backward(
                grad, x, invstd, mean, var, mean, invstd, False, eps, [False, True, True]
            )
        return sum_gz, sum_g, torch.stack([sum_gz, sum_g])

    def input_gradient(
        self,
        grad: Tensor,
        x: Tensor,
        stats: Statistics,
        weight: Tensor | None,
        eps: float,
        sums: Tensor,
    ) -> Tensor:
        """``sums`` are the group's. The formula is in `functions.Normalize`."""
        invstd = (stats.var + eps).rsqrt()
        scale = invstd if weight is None else weight.to(invstd.dtype) * invstd
        slope, offset = sums * (scale * -stats.share)
        result = F.batch_norm(x, stats.mean, stats.var, slope, offset, False, 0.0, eps)
        return result.addcmul_(grad, scale.view(-1, *[1] * (x.dim() - 2)))

    def accumulate(self, total: Moments, dropped: Tensor, local: Local) -> None:
        """Merge a batch into ``total`` in place, or count it in ``dropped`` if it is not finite."""
        finite = (local.mean + local.var).isfinite().all()
        batch = (local.mean.new_full((), local.values), local.mean, local.var)
        merged = merge(total, Moments(*(part.where(finite, 0.0) for part in batch)))
        for old, new in zip(total, merged):
            old.copy_(new)
        dropped.add_(~finite)
