"""Repeatable kernels, made of operators that have one. Each has its operator's signature."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..comm.collectives import get_rank

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_NO_REDUCTION, _MEAN = range(2)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALVES else tensor


@cache
def _announce(operator: Any) -> None:
    if get_rank() == 0:
        print(f"{operator} has no repeatable GPU kernel, so it runs on the host.", file=sys.stderr)


def on_host(operator: Any) -> Callable[..., Any]:
    """A kernel that runs the CPU's, on one thread and in at least single precision."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        _announce(operator)
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        device = next(tensor.device for tensor in tensors if tensor.is_cuda)
        half = next((tensor.dtype for tensor in tensors if tensor.dtype in _HALVES), None)
        half = None if kwargs.get("dtype") else half  # the caller has chosen the result's type
        moved = tree_map_only(Tensor, lambda tensor: widened(tensor.cpu()), args)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            results = operator(*moved, **kwargs)
        finally:
            torch.set_num_threads(threads)

        def back(result: Tensor) -> Tensor:
            return result.to(device, half if result.dtype == torch.float32 else None)

        return tree_map_only(Tensor, back, results)

    return kernel


def nll_loss2d_forward(
    scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """Only the sum over the pixels makes atomic adds."""
    rows = scores.movedim(1, -1).flatten(0, -2)
    classes = target.flatten()
    losses, nothing = aten.nll_loss_forward(rows, classes, weight, _NO_REDUCTION, ignore_index)
    if reduction == _NO_REDUCTION:
        return losses.view(target.shape), nothing
    counts = classes != ignore_index
    weights = counts if weight is None else widened(weight)[classes * counts] * counts
    total_weight = weights.sum()
    total = widened(losses).sum()
    result = total / total_weight if reduction == _MEAN else total
    return result.to(scores.dtype), total_weight.to(scores.dtype)


def _bin_means(bins: int, size: int, like: Tensor) -> Tensor:
    """The (bins, size) matrix that averages each bin of adaptive pooling along one axis."""
    number = torch.arange(bins, device=like.device)[:, None]
    pixel = torch.arange(size, device=like.device)
    # Bin i covers the pixels from floor(i * size / bins) to before ceil((i + 1) * size / bins).
    inside = ((pixel + 1) * bins > number * size) & (pixel * bins < (number + 1) * size)
    weights = inside.to(like.dtype)
    return weights / weights.sum(1, keepdim=True)


def adaptive_avg_pool2d_backward(grad: Tensor, features: Tensor) -> Tensor:
    wide = widened(grad)
    rows = _bin_means(grad.shape[-2], features.shape[-2], wide)
    columns = _bin_means(grad.shape[-1], features.shape[-1], wide)
    return torch.empty_like(features).copy_(rows.T @ wide @ columns)


def max_unpool(values: Tensor, indices: Tensor, size: list[int], *unused: Any) -> Tensor:
    """torch refuses the CPU's kernel too."""
    first = -len(size)
    result = values.new_zeros(*values.shape[:first], *size)
    result.flatten(first).scatter_(-1, indices.flatten(first), values.flatten(first))
    return result


def cudnn_grid_sampler_backward(features: Tensor, grid: Tensor, grad: Tensor) -> Any:
    """cuDNN serves only bilinear sampling with zeros around and aligned corners."""
    return aten.grid_sampler_2d_backward(grad, features, grid, 0, 0, True, [True, True])
