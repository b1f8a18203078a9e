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


def steppers(each: int, pixels: int, device: str, *, thin: bool) -> dict[str, Callable[[], Any]]:
    """Both train on the same ``each`` batches of two images in a process."""
    real, hosting = (resnet(thin=thin, device=device) for _ in range(2))
    processes = dist.get_world_size() if dist.is_initialized() else 1
    ranks = VirtualRanks(hosting, each * processes)
    if processes > 1:
        real = nn.parallel.DistributedDataParallel(real, broadcast_buffers=False)
    batches = [torch.randn(2, 3, pixels, pixels, device=device) for _ in range(each)]
    optimizers = [torch.optim.SGD(model.parameters(), 1e-6) for model in (hosting, real)]

    def ours() -> None:
        optimizers[0].zero_grad()
        ranks.backward(_loss, batches)
        optimizers[0].step()

    def ddp() -> None:
        optimizers[1].zero_grad()
        for batch in batches:
            _loss(real, batch).backward()
        optimizers[1].step()

    return {"ours": ours, "DDP": ddp}


@contextmanager
def in_every_rank(ranks: VirtualRanks, make: Callable[[], TorchDispatchMode]) -> Iterator[None]:
    """A dispatch mode sees only its own thread, so each hosted rank enters one."""
    modes = iter(ranks.each(lambda _: make().__enter__()))
    try:
        yield
    finally:
        ranks.each(lambda _: next(modes).__exit__(None, None, None))


def collectives_of(step: Callable[[], Any]) -> int:
    """By the process groups' own counters."""
    groups = list(dist.distributed_c10d._world.pg_map)
    before = sum(group._get_sequence_number_for_group() for group in groups)
    step()
    return sum(group._get_sequence_number_for_group() for group in groups) - before


def hand_over_ms(device: str, rounds: int = 31) -> Timing:
    """What 8 thin ranks in one process take beyond 8 plain passes, for each of their hand-overs.

    The plain passes run the layers' synced path too, as a world of one that sums nothing.
    """
    model, batches = (
        resnet(thin=True, device=device),
        [torch.randn(2, 3, 32, 32, device=device)] * 8,
    )
    plain, ranks = resnet(thin=True, device=device), VirtualRanks(model, 8)
    layers = [layer for layer in plain.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in layers:
        layer._is_synced, layer._sum = (lambda: True), (lambda direction, values: values)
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
