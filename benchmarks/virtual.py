"""What virtual ranks cost beside DDP: time, bytes sent, and copies of the gradients."""

import argparse
import ctypes
import itertools
import math
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import build_optimizer
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from d2_syncbn import SyncBatchNorm, VirtualRanks, build_train_loader
from d2_syncbn.engine.parallel import parallelize
from d2_syncbn.engine.step import Step, VirtualStep

from .common import changed, detector, interleaved, on_ranks, peak_mib, show, voc_recipe

_M_MMAP_THRESHOLD = -3


class _Repeated(itertools.cycle):
    virtual_ranks: int


def _times(cfg: CfgNode, each: int, rounds: int) -> list[str]:
    """Both sides train on the same decoded images, ``each`` batches of two in a process."""
    count = each * comm.get_world_size()
    cfg = changed(cfg, "SOLVER.IMS_PER_BATCH", 2 * count, "SOLVER.BASE_LR", 1e-5)
    batch = next(build_train_loader(changed(cfg, "SOLVER.VIRTUAL_RANKS", count)))
    real, hosting, batches = detector(cfg), detector(cfg), _Repeated([batch])
    batches.virtual_ranks = count
    ddp = Step(
        parallelize(real, "DDP"), _Repeated(batch.shares()), build_optimizer(cfg, real), None
    )
    virtual = VirtualStep(hosting, batches, build_optimizer(cfg, hosting), None, count)
    contenders = {"ours": virtual.run_step, "DDP": lambda: [ddp.run_step() for _ in range(each)]}
    with EventStorage():
        times = interleaved(contenders, rounds)
    medians = (f"{timing.median:.2f}" for timing in times.values())
    return [str(count), *medians, times["ours"].over(times["DDP"])]


class _BytesSent(TorchDispatchMode):
    """Adds up what this process sends to the others in all of its collectives."""

    total = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        others = comm.get_world_size() - 1
        if func.namespace == "c10d" and "alltoall" in func.__name__:
            self.total += args[1].nbytes * others / (others + 1)
        elif func.namespace == "c10d" and "allgather" in func.__name__:
            self.total += args[1].nbytes * others
        elif func.namespace == "c10d":
            self.total += args[0][0].nbytes * 2 * others / (others + 1)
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

    with _BytesSent() as sent:
        backward()
    model.zero_grad()
    copies = peak_mib(backward, device) * 2**20 / size
    ring = 2 * size * (processes - 1) / processes
    ratio = f"{sent.total / ring:.3f}" if ring else ""
    return [
        str(count),
        str(processes),
        ratio,
        f"{copies:.2f}",
        f"{2 + math.log2(count / processes):.2f}",
    ]


def run(args: argparse.Namespace) -> None:
    cfg = voc_recipe(args, (192, 224, 256), rois=32)
    rows = [on_ranks(args.ranks, args.device, _times, cfg, *size) for size in ((1, 15), (4, 7))]
    headers = ["virtual ranks", "s a step", "DDP, s for the same work", "time over DDP"]
    show(f"A step of R50-C4 in {args.ranks} processes", headers, rows)
    cases = [(2, 2), (4, 4), (8, 8), (8, 1), (8, 2), (8, 3)]
    most = torch.cuda.device_count() if args.device == "cuda" else 8
    rows = [
        on_ranks(n, args.device, _traffic_and_copies, args.device, v) for v, n in cases if n <= most
    ]
    headers = ["V", "N", "bytes sent over a ring all-reduce", "copies of the gradients"]
    show("Process 0 in one backward", [*headers, "2 + log2(V/N)"], rows)
