"""Batch normalisation over the data of several ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from ..comm.collectives import get_world_size, sum_over
from ..comm.groups import GroupHandle
from ..errors import InputError
from .moments import (
    Moments,
    channel_moments,
    is_channels_last,
    pool,
    stats_dtype,
    values_per_channel,
)

WEIGHTINGS = ("elements", "ranks", "samples")


def rank_weight(x: Tensor, weighting: str) -> int:
    """How much this rank's batch counts in its group's statistics."""
    if x.numel() == 0:
        return 0
    if weighting == "elements":
        return values_per_channel(x)
    return x.shape[0] if weighting == "samples" else 1


class _Normalize(torch.autograd.Function):
    """Normalise by pooled statistics, and backpropagate through them.

    Each value of this rank has the weight ``share`` in the statistics. With z the normalised
    input, g the output's gradient and both sums taken over the whole group,

        dx = weight / std * (g - share * sum(g) - share * z * sum(g * z)).
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        var: Tensor,
        share: Tensor,
        eps: float,
        all_reduce: Callable[[Tensor], Tensor] | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, var)
        ctx.share, ctx.eps, ctx.all_reduce = share, eps, all_reduce
        return F.batch_norm(x, mean, var, weight, bias, False, 0.0, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, var = ctx.saved_tensors
        invstd = (var + ctx.eps).rsqrt()
        scale = invstd if weight is None else weight * invstd
        if x.numel() == 0:
            sum_gz, sum_g = torch.zeros_like(mean), torch.zeros_like(mean)
        else:
            if grad.stride() != x.stride():  # the kernel is slow on mixed layouts
                grad = torch.empty_like(x).copy_(grad)
            # The CPU kernel reads the first pair of statistics and the CUDA kernel the second.
            _, sum_gz, sum_g = torch.ops.aten.native_batch_norm_backward(
                grad, x, scale, mean, var, mean, invstd, False, ctx.eps, [False, True, True]
            )
        # Reduced even if this rank's input needs no gradient, since another rank's may.
        sums = torch.stack([sum_gz, sum_g])
        if ctx.all_reduce is not None:
            sums = ctx.all_reduce(sums)
        grad_x = None
        if ctx.needs_input_grad[0]:
            slope, offset = sums * (scale * -ctx.share)
            grad_x = F.batch_norm(x, mean, var, slope, offset, False, 0.0, ctx.eps)
            grad_x.addcmul_(grad, scale.view(-1, *[1] * (x.dim() - 2)))
        grad_weight = sum_gz if ctx.needs_input_grad[1] else None
        grad_bias = sum_g if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, None, None, None, None, None


class AnyDimBatchNorm(nn.BatchNorm2d):
    """Plain batch normalisation of input with 2 to 5 dimensions.

    The base class is the one that DDP, fvcore and detectron2 all recognise and accept.
    """

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.dim() > 5:
            raise ValueError(f"Expected (N, C, ...) input of 2 to 5 dimensions, got {input.dim()}.")


class SyncBatchNorm(AnyDimBatchNorm):
    """Batch normalisation whose training statistics are pooled over a process group.

    It takes (N, C, ...) input of 2 to 5 dimensions on any device. Shapes may differ between
    ranks, and may be empty. In training every rank of the group must call the layer, which costs
    one collective forward and one backward, and no host sync. In eval mode or in a group of one
    it is plain BN. A batch that is not finite leaves the group's running statistics unchanged.

    Args:
        process_group: the ranks to pool over. The default is the world.
        weighting: what a rank's batch counts for. ``"elements"``: its N*H*W values, which equals
            BN in one process on all the data. ``"ranks"``: the same as every other rank's, as in
            detectron2's ``naiveSyncBN``. ``"samples"``: its N, as in ``naiveSyncBN_N``. Like
            those two layers, the last two keep a biased running variance.

    The other arguments are those of `torch.nn.BatchNorm2d`.
    """

    # What `revert_sync_batchnorm` turns this layer into.
    _plain_type: type[nn.Module] = AnyDimBatchNorm
    # Set by `debug_sync_batchnorm`, and called with the direction before each collective.
    _monitor: Callable[[str], None] | None = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
        *,
        weighting: str = "elements",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if weighting not in WEIGHTINGS:
            raise InputError(f"weighting is {weighting!r}. Use one of {', '.join(WEIGHTINGS)}.")
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.weighting = weighting
        self.process_group = process_group

    @property
    def process_group(self) -> ProcessGroup | None:
        return self._group.get()

    @process_group.setter
    def process_group(self, group: ProcessGroup | None) -> None:
        self._group = GroupHandle(group)

    def extra_repr(self) -> str:
        ranks = "" if self._group.ranks is None else f", ranks={list(self._group.ranks)}"
        return f"{super().extra_repr()}, weighting={self.weighting!r}{ranks}"

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        self._check_input_dim(input)
        if input.shape[1] != self.num_features:
            raise ValueError(f"Expected {self.num_features} channels, got {tuple(input.shape)}.")
        dtype, count = stats_dtype(input), values_per_channel(input)
        weight, bias = (p if p is None else p.to(dtype) for p in (self.weight, self.bias))
        synced = get_world_size(self.process_group) > 1
        inaccurate_kernel = input.device.type == "cpu" and is_channels_last(input)
        if not synced and count > 1 and not inaccurate_kernel:
            return self._forward_alone(input, weight, bias)

        weighting = self.weighting if synced else "elements"
        moments = channel_moments(input)
        own_weight = torch.full_like(moments.weight, rank_weight(input, weighting))
        moments = Moments(own_weight, moments.mean, moments.var)
        if synced:
            if self._monitor is not None:
                self._monitor("forward")
            moments = pool(moments, self.process_group, self)
        total = moments.weight
        correction = total / (total - 1).clamp(min=1) if weighting == "elements" else 1.0
        self._track(moments.mean, moments.var * correction, moments.is_finite() & (total > 0))

        share = own_weight / (total.clamp(min=1) * max(count, 1))
        mean, var = moments.mean.to(dtype), moments.var.to(dtype)
        all_reduce = self._reduce_gradient_sums if synced else None
        return _Normalize.apply(input, weight, bias, mean, var, share, self.eps, all_reduce)

    def _forward_alone(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """torch's own training kernel, made to hand over the batch's statistics."""
        mean, var = (x.new_zeros(self.num_features, dtype=stats_dtype(x)) for _ in range(2))
        output = F.batch_norm(x, mean, var, weight, bias, True, 1.0, self.eps)
        self._track(mean, var, (mean + var).isfinite().all())
        return output

    def _reduce_gradient_sums(self, sums: Tensor) -> Tensor:
        if self._monitor is not None:
            self._monitor("backward")
        return sum_over(sums, self.process_group, self)

    def _track(self, mean: Tensor, var: Tensor, usable: Tensor) -> None:
        """Update the running statistics if ``usable``, without reading it on the host."""
        if not self.track_running_stats or self.running_mean is None:
            return
        assert self.running_var is not None and self.num_batches_tracked is not None
        self.num_batches_tracked.add_(usable)
        for running, batch in ((self.running_mean, mean), (self.running_var, var)):
            step = (batch - running).where(usable, 0.0)
            if self.momentum is None:
                running.add_(step / self.num_batches_tracked.clamp(min=1))
            else:
                running.add_(step, alpha=self.momentum)
