"""The host's share of a step on virtual ranks. This needs only torch and torchvision.

A thin ResNet-50 has the real layers with 4 channels each, so it leaves almost nothing to compute.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models import resnet50

from d2_syncbn import VirtualRanks, convert_sync_batchnorm

from .report import Timing


def resnet(*, thin: bool, device: str = "cpu") -> nn.Module:
    torch.manual_seed(0)
    model = resnet50(num_classes=10)
    for name, layer in list(model.named_modules()) if thin else ():
        if isinstance(layer, nn.Conv2d):
            inputs = min(layer.in_channels, 4)
            small = nn.Conv2d(inputs, 4, layer.kernel_size, layer.stride, layer.padding, bias=False)
        elif isinstance(layer, nn.BatchNorm2d | nn.Linear):
            small = nn.BatchNorm2d(4) if name != "fc" else nn.Linear(4, 10)
        else:
            continue
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, small)
    return convert_sync_batchnorm(model).to(device)


def _loss(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    return model(images).square().mean()


def stepper(model: nn.Module, batches: list[torch.Tensor]) -> Callable[[], Any]:
    """A step that accumulates the batches."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def step() -> None:
        optimizer.zero_grad()
        for batch in batches:
            _loss(model, batch).backward()
        optimizer.step()

    return step


def thread_stepper(model: nn.Module, batches: list[torch.Tensor]) -> Callable[[], Any]:
    """A step with one virtual rank for each batch."""
    ranks = VirtualRanks(model, len(batches) * dist.get_world_size())
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def step() -> None:
        optimizer.zero_grad()
        ranks.backward(_loss, batches)
        optimizer.step()

    return step


@contextmanager
def in_every_rank(ranks: VirtualRanks, make: Callable[[], TorchDispatchMode]) -> Iterator[None]:
    """A dispatch mode sees only its own thread, so each hosted rank enters one."""
    modes = iter(ranks.each(lambda _: make().__enter__()))
    try:
        yield
    finally:
        ranks.each(lambda _: next(modes).__exit__(None, None, None))


def hand_over_ms(device: str, rounds: int = 31) -> Timing:
    """What 8 thin ranks in one process take beyond 8 plain passes, for each of their hand-overs.

    The plain passes run the layers' synced path too, as a world of one that sums nothing.
    """
    model = resnet(thin=True, device=device)
    batches = [torch.randn(2, 3, 32, 32, device=device)] * 8
    plain = resnet(thin=True, device=device)
    ranks = VirtualRanks(model, 8)
    layers = [layer for layer in plain.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in layers:
        layer._is_synced = lambda: True
        layer._sum = lambda direction, values: values
    times = []
    for _ in range(rounds + 3):
        start = time.perf_counter()
        model.zero_grad()
        ranks.backward(_loss, batches)
        middle = time.perf_counter()
        plain.zero_grad()
        for batch in batches:
            _loss(plain, batch).backward()
        extra = (middle - start) - (time.perf_counter() - middle)
        times.append(1000 * extra / (8 * (2 * len(layers) + 1)))
    return Timing(times[3:])
