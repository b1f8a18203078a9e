"""The layer's time on one GPU, beside nn.SyncBatchNorm. This needs no detectron2.

Every layer takes its path for two ranks, in torch's fake process group. Its collectives are
called and return at once, so the times hold everything but the communication itself.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from d2_syncbn import SyncBatchNorm
from d2_syncbn.core.batch_norm import paths
from d2_syncbn.core.batch_norm.portable import Portable

from .report import Timing, show

# The stem, res4 and the C4 head of the VOC recipe, for 2 images of 800x1200 and 1,024 ROIs.
SHAPES = ((2, 64, 400, 600), (2, 1024, 50, 75), (1024, 2048, 7, 7))
LAYOUTS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}
PORTABLE = "ours without Triton"
TORCH = "nn.SyncBatchNorm"
KINDS: dict[str, Callable[[int], nn.Module]] = {
    "ours": SyncBatchNorm,
    PORTABLE: SyncBatchNorm,
    TORCH: nn.SyncBatchNorm,
    "unsynced": nn.BatchNorm2d,
}


@contextmanager
def two_fake_ranks() -> Iterator[None]:
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def on_path(path: Portable, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    before = dict(paths.chosen)
    paths.chosen[device, dtype] = path
    paths._agreed[device, dtype, None] = True  # meta tensors have no flag to read
    try:
        yield
    finally:
        del paths._agreed[device, dtype, None]
        paths.chosen.clear()
        paths.chosen.update(before)


def device_events(work: Callable[[], object]) -> list[Any]:
    """The kernels, copies and fills that ``work`` runs on the GPU."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]


def _step(model: nn.Module, x: Tensor, grad: Tensor, dtype: torch.dtype) -> None:
    with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
        y = model(x)
    torch.autograd.grad(y, [x, *model.parameters()], grad)


def _compare(models: dict[str, nn.Module], x: Tensor, grad: Tensor, repeats: int) -> list[str]:
    """Contenders take turns, in bursts of steps that are queued without waiting for the GPU."""
    if x.is_cpu:  # nn.SyncBatchNorm takes only GPU tensors
        models = {**models, TORCH: models["unsynced"]}

    def burst(name: str) -> float:
        with paths.pinned("torch" if name == PORTABLE else "auto"):
            start = time.perf_counter()
            for _ in range(repeats):
                _step(models[name], x.requires_grad_(), grad, grad.dtype)
            if x.is_cuda:
                torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    rounds = [{name: burst(name) for name in models} for _ in range(10)][1:]
    wall = {name: Timing([times[name] for times in rounds]) for name in models}
    events = [device_events(partial(burst, name)) if x.is_cuda else [] for name in models]
    return [
        " / ".join(f"{timing.median * 1e3:.2f}" for timing in wall.values()),
        wall[TORCH].over(wall["ours"]),
        " / ".join(f"{sum(e.device_time for e in each) / repeats / 1e3:.2f}" for each in events),
        " / ".join(f"{len(each) / repeats:.0f}" for each in events),
    ]


def _layer_row(shape: tuple[int, ...], device: str, dtype: torch.dtype, layout: Any) -> list[str]:
    x, grad = (torch.randn(shape, device=device).to(dtype, memory_format=layout) for _ in range(2))
    return _compare({name: kind(shape[1]).to(device) for name, kind in KINDS.items()}, x, grad, 10)


def _resnet_row(shape: tuple[int, ...], device: str, dtype: torch.dtype, layout: Any) -> list[str]:
    from torchvision.models import resnet18, resnet50

    build = resnet18 if device == "cpu" else resnet50
    models = {n: build(norm_layer=k).to(device, memory_format=layout) for n, k in KINDS.items()}
    x = torch.randn(shape, device=device).to(memory_format=layout)
    return _compare(models, x, torch.randn(len(x), 1000, device=device, dtype=dtype), 2)


def run(args: argparse.Namespace, *, tiny: bool = False) -> None:
    """With ``tiny`` it runs on the CPU, which checks this code and measures nothing of use."""
    device, images = ("cpu", (2, 3, 32, 32)) if tiny else ("cuda", (2, 3, 800, 1200))
    subjects = {str(shape): partial(_layer_row, shape) for shape in ([images] if tiny else SHAPES)}
    subjects["ResNet"] = partial(_resnet_row, images)
    with two_fake_ranks():
        rows = [
            [subject, str(dtype).removeprefix("torch."), name, *measure(device, dtype, layout)]
            for subject, measure in subjects.items()
            for dtype in (torch.float32, torch.float16)[: 1 if tiny else 2]
            for name, layout in LAYOUTS.items()
        ]
    headers = ["input", "dtype", "layout", "ms", f"speed over {TORCH}", "ms on the GPU", "kernels"]
    show(f"Forward and backward: {' / '.join(KINDS)}", headers, rows)
