"""What virtual ranks cost beside DDP: time, bytes sent, and copies of the gradients."""

import argparse
import ctypes
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from d2_syncbn import SyncBatchNorm, VirtualRanks

from . import thin
from .common import interleaved, on_ranks, peak_mib, show

_M_MMAP_THRESHOLD = -3


def _times(device: str, is_thin: bool, each: int, rounds: int) -> list[str]:
    steps = thin.steppers(each, 32 if is_thin else 192, device, thin=is_thin)
    times = interleaved(steps, rounds)
    return [
        f"{'thin' if is_thin else 'full'} ResNet-50",
        str(each),
        " / ".join(f"{1000 * timing.median:.0f}" for timing in times.values()),
        times["ours"].over(times["DDP"]),
        " / ".join(str(thin.collectives_of(step)) for step in steps.values()),
    ]


class _BytesSent(TorchDispatchMode):
    """Adds up what this process sends to the others in all of its collectives."""

    def __init__(self, sizes: list[float]) -> None:
        super().__init__()
        self.sizes = sizes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        others = dist.get_world_size() - 1 if dist.is_initialized() else 0
        if func.namespace == "c10d" and "alltoall" in func.__name__:
            self.sizes.append(args[1].nbytes * others / (others + 1))
        elif func.namespace == "c10d" and "allgather" in func.__name__:
            self.sizes.append(args[1].nbytes * others)
        elif func.namespace == "c10d":
            self.sizes.append(args[0][0].nbytes * 2 * others / (others + 1))
        return func(*args, **(kwargs or {}))


def _traffic_and_copies(device: str, count: int) -> list[str]:
    """The model has 128 MiB of parameters, as R50-C4 has, and next to no activations."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # freed tensors leave resident memory
    layers = [part for _ in range(32) for part in (nn.Linear(1024, 1024), SyncBatchNorm(1024))]
    model, processes = nn.Sequential(*layers).to(device), comm.get_world_size()
    ranks, size = VirtualRanks(model, count), sum(p.nbytes for p in model.parameters())
    batches = [torch.randn(2, 1024, device=device) for _ in ranks.hosted]

    def backward() -> None:
        ranks.backward(lambda replica, x: replica(x).pow(3).mean(), batches)

    sent: list[float] = []
    with thin.in_every_rank(ranks, lambda: _BytesSent(sent)):
        backward()
    model.zero_grad()
    copies = peak_mib(backward, device) * 2**20 / size
    ring = 2 * size * (processes - 1) / processes
    ratio = f"{sum(sent) / ring:.3f}" if ring else ""
    return [
        str(count),
        str(processes),
        ratio,
        f"{copies:.2f}",
    ]


def run(args: argparse.Namespace) -> None:
    sizes = (True, 1, 101), (False, 1, 21), (False, 4, 9)
    rows = [on_ranks(args.ranks, args.device, _times, args.device, *size) for size in sizes]
    headers = ["model", "ranks a process", "ms: ours / DDP", "time over DDP", "collectives"]
    show(f"A step in {args.ranks} processes", headers, rows)
    torch.set_num_threads(1)
    hand_over = f"{thin.hand_over_ms(args.device).median:.2f}"
    show("8 thin ranks in one process", ["ms of host time for a hand-over"], [[hand_over]])
    cases = [(2, 2), (4, 4), (8, 8), (8, 1), (8, 2), (8, 3)]
    most = torch.cuda.device_count() if args.device == "cuda" else 8
    rows = [
        on_ranks(n, args.device, _traffic_and_copies, args.device, v) for v, n in cases if n <= most
    ]
    headers = ["V", "N", "bytes sent over a ring all-reduce", "copies of the gradients"]
    show("Process 0 in one backward", headers, rows)
