"""Per-channel means and variances: of one tensor, of a stream of tensors, and across ranks."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..comm.collectives import all_reduce_host

_BLOCK = 1 << 17  # values; a block and its temporary fit in a core's L2 cache
_LONG_ROW = 256  # values; from here on, summing along a row vectorises well
_SHORT_SUM = 64  # values; a naive float32 sum of this many is good to about 1e-6


class Moments(NamedTuple):
    """The mean and population variance of each channel, in float64, and the weight they carry."""

    weight: Tensor  # (), or (C,) if the channels have seen different data
    mean: Tensor  # (C,)
    var: Tensor  # (C,)

    @classmethod
    def empty(cls, channels: int, device: torch.device) -> "Moments":
        zeros = torch.zeros(channels, dtype=torch.float64, device=device)
        return cls(zeros.new_zeros(()), zeros, zeros.clone())


def values_per_channel(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def stats_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def cast(parameter: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return parameter if parameter is None or parameter.dtype == dtype else parameter.to(dtype)


def is_channels_last(x: Tensor) -> bool:
    has_adjacent_channels = x.stride(1) == 1 or x.shape[1] == 1  # which is much faster to ask
    return has_adjacent_channels and x.movedim(1, -1).is_contiguous()


def channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The float64 mean and population variance of an (N, C, ...) tensor. Zeros if it is empty."""
    if x.numel() == 0:
        return Moments.empty(x.shape[1], x.device)[1:]
    if x.device.type == "cpu":
        mean, var = _blocked_mean_var(x.detach())
    else:
        mean, var = torch.batch_norm_update_stats(x.detach(), None, None, 0.0)
    return mean.double(), var.double()


def _blocked_mean_var(x: Tensor) -> tuple[Tensor, Tensor]:
    """The moments of cache-sized blocks, merged in float64.

    torch's fused CPU kernel is not vectorised on NCHW input. On channels_last input it is, but
    it sums naively in float32, which over a whole batch can put a variance off by 2e-3.
    """
    samples, channels = x.shape[:2]
    if is_channels_last(x):
        return _column_mean_var(x.movedim(1, -1).reshape(-1, channels))
    if x.numel() <= _BLOCK:  # too small for vectorising to pay
        return torch.batch_norm_update_stats(x.to(stats_dtype(x)).contiguous(), None, None, 0)
    x = x.reshape(samples, channels, -1)
    if x.shape[2] < _LONG_ROW and samples >= 16:
        mean, var = _column_mean_var(x.flatten(1))
        return _merge_equal_parts(mean.view(channels, -1), var.view(channels, -1), dim=1)
    mean, var = _row_mean_var(x.flatten(0, 1))
    return _merge_equal_parts(mean.view(samples, -1), var.view(samples, -1), dim=0)


def _row_mean_var(matrix: Tensor) -> tuple[Tensor, Tensor]:
    height, width = matrix.shape
    rows = max(1, _BLOCK // width)
    sums = matrix.new_empty((2, height, 1), dtype=stats_dtype(matrix))
    scratch = sums.new_empty((rows, width))
    for block, total, scatter in zip(matrix.split(rows), sums[0].split(rows), sums[1].split(rows)):
        torch.sum(block, 1, keepdim=True, dtype=sums.dtype, out=total)
        deviation = torch.sub(block, total, alpha=1 / width, out=scratch[: len(block)])
        torch.sum(deviation.mul_(deviation), 1, keepdim=True, out=scatter)
    mean, var = sums.double() / width
    return mean, var


def _column_mean_var(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and variance by column. Short rows are joined, so that each sum has few terms."""
    height, width = matrix.shape
    fold = max(1, 2 * _BLOCK // (_SHORT_SUM * width))
    whole = height - height % (_SHORT_SUM * fold)
    dtype = stats_dtype(matrix)
    if whole == 0:  # torch's ordinary sums are cascaded, and so stay accurate
        mean = matrix.mean(0, dtype=dtype)
        return mean.double(), (matrix - mean).square_().mean(0).double()
    strips = matrix[:whole].reshape(-1, _SHORT_SUM, fold * width)
    parts = [torch.batch_norm_update_stats(strip.to(dtype), None, None, 0) for strip in strips]
    means = torch.cat([mean for mean, _ in parts]).double().view(-1, width)
    variances = torch.cat([var for _, var in parts]).double().view(-1, width)
    mean, var = _merge_equal_parts(means, variances, dim=0)
    if whole == height:
        return mean, var
    rest = Moments(mean.new_tensor(height - whole), *_column_mean_var(matrix[whole:]))
    total = merge(Moments(mean.new_tensor(whole), mean, var), rest)
    return total.mean, total.var


def _merge_equal_parts(means: Tensor, variances: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    mean = means.mean(dim, keepdim=True)
    return mean.squeeze(dim), (means - mean).square_().add_(variances).mean(dim)


def merge(a: Moments, b: Moments) -> Moments:
    """The moments of two sets taken together. No term is negative, so nothing cancels."""
    weight = a.weight + b.weight
    share = b.weight / weight.clamp(min=1)
    delta = b.mean - a.mean
    var = (1 - share) * (a.var + share * delta.square()) + share * b.var
    return Moments(weight, a.mean + share * delta, var)


def pool_layers(layers: list[Moments], group: ProcessGroup | None) -> list[Moments]:
    """Merge many layers' moments over ``group``. Every rank must call this.

    They are on the CPU, and have a weight for each channel. The means are reduced first and the
    deviations from them second, so nothing cancels.
    """
    weight, mean, var = (torch.cat(parts) for parts in zip(*layers))
    total, sums = all_reduce_host(torch.stack([weight, weight * mean]), group=group)
    pooled_mean = sums / total.clamp(min=1)
    scatter = all_reduce_host(weight * (var + (mean - pooled_mean).square()), group=group)
    table = torch.stack([total, pooled_mean, scatter / total.clamp(min=1)])
    parts = table.split([len(m.mean) for m in layers], dim=1)
    return [Moments(*part) for part in parts]


def distance(mean: Tensor, var: Tensor, ref_mean: Tensor, ref_var: Tensor) -> tuple[float, float]:
    """The largest difference of a mean in units of sigma, and of a variance relative to it."""
    scale = ref_var.double().clamp(min=1e-12)  # a dead channel has no variance
    return (
        ((mean.double() - ref_mean).abs() / scale.sqrt()).max().item(),
        ((var.double() - ref_var).abs() / scale).max().item(),
    )
