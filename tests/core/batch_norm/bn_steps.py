"""Seeded layers and batches, and one training step of a layer."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def sample(seed, shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator) * (1 + seed % 3) + seed % 2).to(dtype)


def uneven(rank):
    """An input and an output gradient whose shape differs from rank to rank."""
    shape = (2 + rank, 4, 3 + rank, 7 - rank)
    return sample(rank, shape), sample(10 + rank, shape)


def prepared(layer):
    for seed, parameter in enumerate(layer.parameters()):
        parameter.data.copy_(sample(seed, parameter.shape))
    return layer


def step(layer, x, grad, call=None):
    """Run on the layer's device, and return the results on the CPU."""
    device = next(iter(layer.state_dict().values())).device
    x = x.to(device, copy=True).requires_grad_()
    layer.zero_grad()
    y = (layer if call is None else call)(x)
    y.backward(grad.to(device))
    running = [b for name, b in layer.named_buffers() if "running" in name]
    return {
        "y": y.detach().cpu(),
        "dx": x.grad.cpu(),
        "dparameters": [p.grad.to("cpu", copy=True) for p in layer.parameters()],
        "running": [b.to("cpu", copy=True) for b in running],
    }


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        return func(*args, **(kwargs or {}))
