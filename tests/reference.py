"""What one process computes in float64. Nothing here comes from d2_syncbn."""

from collections import defaultdict

import torch
from torch import nn
from torch.utils._pytree import tree_flatten


def bn_layers(model):
    return {
        n: m for n, m in model.named_modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)
    }


def columns(x):
    """(N, C, ...) as (C, all the rest), in float64."""
    return x.transpose(0, 1).flatten(1).double()


def record_inputs(model):
    seen = defaultdict(list)
    for name, layer in bn_layers(model).items():
        layer.register_forward_pre_hook(
            lambda _, args, name=name: seen[name].append(columns(args[0].detach()).clone())
        )
    return seen


def statistics(model):
    return {
        name: (layer.running_mean.clone(), layer.running_var.clone())
        for name, layer in bn_layers(model).items()
        if layer.running_mean is not None
    }


def pooled(inputs_by_rank):
    names = {name for inputs in inputs_by_rank for name in inputs}
    joined = {n: torch.cat([x for r in inputs_by_rank for x in r.get(n, [])], 1) for n in names}
    return {name: (x.mean(1), x.var(1, correction=0)) for name, x in joined.items()}


def worst_error(actual, expected):
    """Of a mean in units of sigma, or of a variance relative to it."""
    assert expected
    errors = []
    for name, (mean, var) in expected.items():
        errors += [(actual[name][0] - mean).abs() / var.sqrt(), (actual[name][1] / var - 1).abs()]
    return torch.cat(errors).max().item()


def identical(a, b):
    """Whether two nests of containers hold the same keys and the same bits."""
    (left, left_layout), (right, right_layout) = tree_flatten(a), tree_flatten(b)
    return left_layout == right_layout and all(_bits(x) == _bits(y) for x, y in zip(left, right))


def _bits(value):
    """torch.equal and == take -0.0 for 0.0 and 1 for 1.0, and never take a NaN for itself."""
    if torch.is_tensor(value):
        data = value.detach().cpu().contiguous().view(-1).view(torch.uint8)
        return value.dtype, value.shape, data.clone().numpy().tobytes()
    return value.hex() if isinstance(value, float) else (type(value), value)
