"""Operators that the CPU lacks, or that must draw from the device's generator."""

from functools import wraps

import _simulated_cuda as native
import torch
from torch.utils._pytree import tree_map_only

_aten = torch.library.Library("aten", "IMPL")


def operator(function):
    _aten.impl(function.__name__, function, "CUDA")


def single_kernel(function):
    """CUDA does this without temporary tensors, so ours take no room on the card."""

    def on_device(result, like):
        made = torch.empty_like(result, device=like.device)
        native.on_host(made, True).copy_(result)
        return made

    @wraps(function)
    def on_host(x, *args):
        aliases = tree_map_only(torch.Tensor, lambda t: native.on_host(t, True), (x, *args))
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        with torch.autocast("cpu", enabled=False):
            results = function(*aliases)
        torch.set_num_threads(threads)
        return tree_map_only(torch.Tensor, lambda result: on_device(result, x), results)

    operator(on_host)


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def others(x):
    return [0, *range(2, x.dim())]


def per_channel(vector, x):
    return vector.view(1, -1, *[1] * (x.dim() - 2))


@operator
def _use_cudnn_ctc_loss(*args):
    return False


@operator
def native_dropout(x, p, train):
    share = 1 if train is False else 1 - p
    keep = torch.empty_like(x).bernoulli_(share)
    return x * keep / share, keep.bool()


@single_kernel
def batch_norm_update_stats(x, running_mean, running_var, momentum):
    """CUDA's kernel is accurate, and the CPU's is not."""
    moments = torch.var_mean(x.double(), others(x), correction=0)
    var, mean = (value.to(wide(x).dtype) for value in moments)
    if running_mean is not None:
        count = x.numel() / x.shape[1]
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((var * count / (count - 1)).to(running_var.dtype), momentum)
    return mean, var


@single_kernel
def batch_norm_stats(x, eps):
    var, mean = torch.var_mean(wide(x), others(x), correction=0)
    return mean, (var + eps).rsqrt()


@single_kernel
def batch_norm_gather_stats_with_counts(
    x, means, invstds, running_mean, running_var, momentum, eps, counts
):
    counts = counts.to(means.dtype)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    var = ((invstds**-2 - eps + (means - mean) ** 2) * counts).sum(0) / total
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((var * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (var + eps).rsqrt()


@single_kernel
def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    y = (x - per_channel(mean, x)) * per_channel(invstd if weight is None else invstd * weight, x)
    return (y if bias is None else y + per_channel(bias, x)).to(x.dtype)


@single_kernel
def batch_norm_backward_reduce(dy, x, mean, invstd, weight, input_g, weight_g, bias_g):
    sum_dy = wide(dy).sum(others(x))
    sum_dy_xmu = (dy * (x - per_channel(mean, x))).sum(others(x))
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()


@single_kernel
def batch_norm_backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    total = counts.sum()
    slope = per_channel(invstd**2 * sum_dy_xmu / total, x)
    dx = dy - per_channel(sum_dy / total, x) - (x - per_channel(mean, x)) * slope
    return (dx * per_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


def add_softmax(name):
    """CUDA's kernels can widen half-precision input as they go, and the CPU's cannot."""
    forward_kernel = getattr(torch.ops.aten, name).out
    backward_kernel = getattr(torch.ops.aten, f"{name}_backward_data").out

    def forward(x, dim, half_to_float):
        x = x.float() if half_to_float else x
        return forward_kernel(x, dim, False, out=x.new_empty(x.shape))

    def backward(dy, y, dim, input_dtype):
        out = {"grad_input" if name == "_softmax" else "out": dy.new_empty(dy.shape)}
        return backward_kernel(dy, y, dim, dy.dtype, **out).to(input_dtype)

    _aten.impl(name, forward, "CUDA")
    _aten.impl(f"{name}_backward_data", backward, "CUDA")


add_softmax("_softmax")
add_softmax("_log_softmax")
