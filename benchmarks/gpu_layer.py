"""The layer's time on one GPU, beside nn.SyncBatchNorm. This needs no detectron2.

Every layer takes its path for two ranks, in torch's fake process group. Its collectives are
called and return at once, so the times hold everything but the communication itself.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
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
PORTABLE, TORCH = "ours without Triton", "nn.SyncBatchNorm"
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
    try:
        yield
    finally:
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
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        y = model(x)
    torch.autograd.grad(y, [x, *model.parameters()], grad)


def _compare(steps: dict[str, Callable[[], None]], dtype: torch.dtype, repeats: int) -> list[str]:
    """Contenders take turns, in bursts of steps that are queued without waiting for the GPU."""

    def burst(name: str) -> float:
        device = torch.device("cuda", torch.cuda.current_device())
        with on_path(paths.FALLBACK, device, dtype) if name == PORTABLE else nullcontext():
            start = time.perf_counter()
            for _ in range(repeats):
                steps[name]()
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    rounds = [{name: burst(name) for name in steps} for _ in range(10)][1:]
    wall = {name: Timing([times[name] for times in rounds]) for name in steps}
    events = [device_events(partial(burst, name)) for name in steps]
    return [
        " / ".join(f"{timing.median * 1e3:.2f}" for timing in wall.values()),
        wall[TORCH].over(wall["ours"]),
        " / ".join(f"{sum(e.device_time for e in each) / repeats / 1e3:.2f}" for each in events),
        " / ".join(f"{len(each) / repeats:.0f}" for each in events),
    ]


def _layer_row(shape: tuple[int, ...], dtype: torch.dtype, layout: Any) -> list[str]:
    x, grad = (torch.randn(shape, device="cuda").to(dtype, memory_format=layout) for _ in range(2))
    layers = {name: kind(shape[1]).cuda() for name, kind in KINDS.items()}
    steps = {n: partial(_step, m, x.requires_grad_(), grad, dtype) for n, m in layers.items()}
    return _compare(steps, dtype, repeats=10)


def _resnet_row(dtype: torch.dtype, layout: Any) -> list[str]:
    from torchvision.models import resnet50

    x = torch.randn(2, 3, 800, 1200, device="cuda").to(memory_format=layout).requires_grad_()
    grad = torch.randn(2, 1000, device="cuda", dtype=dtype)
    models = {n: resnet50(norm_layer=k).to("cuda", memory_format=layout) for n, k in KINDS.items()}
    return _compare({n: partial(_step, m, x, grad, dtype) for n, m in models.items()}, dtype, 2)


def run(args: argparse.Namespace) -> None:
    subjects = {str(shape): partial(_layer_row, shape) for shape in SHAPES}
    subjects["ResNet-50"] = partial(_resnet_row)
    with two_fake_ranks():
        rows = [
            [subject, str(dtype).removeprefix("torch."), name, *measure(dtype, layout)]
            for subject, measure in subjects.items()
            for dtype in (torch.float32, torch.float16)
            for name, layout in LAYOUTS.items()
        ]
    headers = ["input", "dtype", "layout", "ms", f"speed over {TORCH}", "ms on the GPU", "kernels"]
    where = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    show(f"Forward and backward on {where}: {' / '.join(KINDS)}", headers, rows)
