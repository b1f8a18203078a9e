"""Backpropagating through statistics that were pooled over ranks, once or twice."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .portable import Portable, Statistics

# Sums a tensor over the group, and may overwrite it. None stands for a group of one.
Reduce = Callable[[Tensor], Tensor] | None


class Normalize(torch.autograd.Function):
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
        stats: Statistics,
        eps: float,
        path: Portable,
        reduce: Reduce,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, stats.mean, stats.var)
        ctx.share = stats.share
        ctx.eps = eps
        ctx.path = path
        ctx.reduce = reduce
        return path.normalize(x, stats, weight, bias, eps)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, var = ctx.saved_tensors
        if grad.stride() != x.stride():  # the kernels want both in one layout
            grad = torch.empty_like(x).copy_(grad)
        stats = Statistics(mean, var, ctx.share)
        inputs = (grad, x, stats, weight, ctx.eps)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_x: Tensor | None
        if torch.is_grad_enabled():  # the caller passed create_graph=True
            grad_x, grad_weight, grad_bias = _differentiable_gradients(*inputs, ctx.reduce)
        else:
            grad_weight, grad_bias, sums = ctx.path.gradient_sums(*inputs)
            if ctx.reduce is not None:  # even without needs_x, since another rank may have it
                sums = ctx.reduce(sums)
            grad_x = ctx.path.input_gradient(*inputs, sums) if needs_x else None
        gradients = (
            grad_x if needs_x else None,
            grad_weight if needs_weight else None,
            grad_bias if needs_bias else None,
        )
        return *gradients, None, None, None, None


def normalize_differentiably(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stats: Statistics,
    eps: float,
    reduce: Reduce,
) -> Tensor:
    """What `Normalize` computes, in operators that `torch.func.grad` can transform."""
    y, _ = _standardize(x, stats, eps, reduce)
    y = y if weight is None else y * per_channel(weight, x)
    y = y if bias is None else y + per_channel(bias, x)
    return y.to(x.dtype)


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.dim() - 2))


def _standardize(x: Tensor, stats: Statistics, eps: float, reduce: Reduce) -> tuple[Tensor, Tensor]:
    mean, var = _PooledMoments.apply(x, *stats, reduce)
    invstd = per_channel((var + eps).rsqrt(), x)
    return (x - per_channel(mean, x)) * invstd, invstd


def _differentiable_gradients(
    grad: Tensor, x: Tensor, stats: Statistics, weight: Tensor | None, eps: float, reduce: Reduce
) -> tuple[Tensor, Tensor, Tensor]:
    z, invstd = _standardize(x, stats, eps, reduce)
    grad = grad.to(z.dtype)
    dims = [0, *range(2, x.dim())]
    sums = torch.stack([(grad * z).sum(dims), grad.sum(dims)])
    slope, offset = GroupSum.apply(sums, reduce) * stats.share
    scale = invstd if weight is None else invstd * per_channel(weight, x)
    grad_x = scale * (grad - per_channel(offset, x) - z * per_channel(slope, x))
    return grad_x, sums[0], sums[1]


class GroupSum(torch.autograd.Function):
    """A sum over the group. Its gradient is the sum of the ranks' gradients."""

    @staticmethod
    def forward(values: Tensor, reduce: Reduce) -> Tensor:
        return values.clone() if reduce is None else reduce(values.clone()).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.reduce = inputs[1]

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return GroupSum.apply(grad.contiguous(), ctx.reduce), None


class _PooledMoments(torch.autograd.Function):
    """The group's mean and variance, which are already known, as functions of this rank's x."""

    @staticmethod
    def forward(
        x: Tensor, mean: Tensor, var: Tensor, share: Tensor, reduce: Reduce
    ) -> tuple[Tensor, Tensor]:
        return mean.clone(), var.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        x, _, _, share, reduce = inputs
        mean, _ = output
        ctx.save_for_backward(x, mean, share)
        ctx.reduce = reduce

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad_mean: Tensor, grad_var: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, share = ctx.saved_tensors
        own = torch.stack([grad_mean, 2 * grad_var])
        offset, slope = GroupSum.apply(own, ctx.reduce) * share
        grad_x = per_channel(offset, x) + per_channel(slope, x) * (x - per_channel(mean, x))
        return grad_x, None, None, None, None
