"""A ResNet-50 and its step. This needs only torch and torchvision.

A thin ResNet-50 has the real layers with 4 channels each, so it leaves almost nothing to compute.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchvision.models import resnet50

from d2_syncbn import convert_sync_batchnorm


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
