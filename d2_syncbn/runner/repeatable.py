"""Forms of common functions that have no deterministic CUDA kernel, made of ones that have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _as_rows(loss: Callable[..., Tensor], input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """A loss over (N, C, ...) scores, as one over rows. Only the former sums with atomic adds."""
    if input.dim() <= 2 or target.shape != input.shape[:1] + input.shape[2:]:
        return loss(input, target, **options)
    rows = input.movedim(1, -1).flatten(0, -2)
    result = loss(rows, target.flatten(), **options)
    return result.view(target.shape) if result.dim() else result


def _bin_means(bins: int, size: int, like: Tensor) -> Tensor:
    """The (bins, size) matrix that averages each bin of adaptive pooling along one axis."""
    number = torch.arange(bins, device=like.device)[:, None]
    pixel = torch.arange(size, device=like.device)
    # Bin i covers the pixels from floor(i * size / bins) to before ceil((i + 1) * size / bins).
    inside = ((pixel + 1) * bins > number * size) & (pixel * bins < (number + 1) * size)
    weights = inside.to(like.dtype)
    return weights / weights.sum(1, keepdim=True)


def _adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    sizes = (output_size, output_size) if isinstance(output_size, int) else tuple(output_size)
    if sizes == (1, 1) or not input.requires_grad:  # torch's own is repeatable then
        return F.adaptive_avg_pool2d(input, output_size)
    height, width = input.shape[-2:]
    with torch.autocast(input.device.type, enabled=False):
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        rows = _bin_means(sizes[0] or height, height, wide)
        columns = _bin_means(sizes[1] or width, width, wide)
        return (rows @ wide @ columns.T).to(input.dtype)


REPEATABLE: dict[Any, Callable[..., Tensor]] = {
    F.cross_entropy: partial(_as_rows, F.cross_entropy),
    F.nll_loss: partial(_as_rows, F.nll_loss),
    F.adaptive_avg_pool2d: _adaptive_avg_pool2d,
}
