"""What virtual ranks cost beside DDP: time, and copies of the gradients."""

import argparse
import ctypes
import subprocess
import sys
from functools import partial

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch import nn

from d2_syncbn import SyncBatchNorm, VirtualRanks, convert_sync_batchnorm
from d2_syncbn.core.comm.collectives import PLAIN
from d2_syncbn.engine.parallel import parallelize
from d2_syncbn.runner.replacements import use_exact_backend

from . import thin
from .common import interleaved, on_ranks, peak_mib, show

_M_MMAP_THRESHOLD = -3


def _times(device: str, is_thin: bool, each: int, rounds: int) -> list[str]:
    """All train on the same ``each`` batches of two images in a process."""
    pixels = 32 if is_thin else 192
    batches = [torch.randn(2, 3, pixels, pixels, device=device) for _ in range(each)]
    build = partial(thin.resnet, thin=is_thin, device=device)
    group = dist.new_group(group_desc=PLAIN)
    plain = convert_sync_batchnorm(build(), group)
    plain = nn.parallel.DistributedDataParallel(plain, process_group=group, broadcast_buffers=False)
    steps = {"DDP": thin.stepper(plain, batches), "threads": thin.thread_stepper(build(), batches)}
    if each == 1:
        use_exact_backend()
        steps["processes"] = thin.stepper(parallelize(build(), "DDP", like_threads=True), batches)
    times = interleaved(steps, rounds)
    plain_time = times.pop("DDP")
    ratios = [timing.over(plain_time) for timing in times.values()]
    return ["thin" if is_thin else "full", str(each), f"{1000 * plain_time.median:.0f}", *ratios]


def _time_under_run(ranks: int) -> None:
    run = [sys.executable, "-m", "d2_syncbn", "run", "--num-ranks", str(ranks), "--"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=gpu"]
    subprocess.run([*run, *torchrun, "-m", "benchmarks.under_run"], check=True)


def _copies(device: str, count: int) -> list[str]:
    """The model has 128 MiB of parameters, as R50-C4 has, and next to no activations."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # freed tensors leave resident memory
    layers = [part for _ in range(32) for part in (nn.Linear(1024, 1024), SyncBatchNorm(1024))]
    model = nn.Sequential(*layers).to(device)
    processes = comm.get_world_size()
    ranks = VirtualRanks(model, count)
    size = sum(p.nbytes for p in model.parameters())
    batches = [torch.randn(2, 1024, device=device) for _ in ranks.hosted]

    def backward() -> None:
        ranks.backward(lambda replica, x: replica(x).pow(3).mean(), batches)

    backward()
    model.zero_grad()
    copies = peak_mib(backward, device) * 2**20 / size
    return [str(count), str(processes), f"{copies:.2f}"]


def run(args: argparse.Namespace) -> None:
    sizes = (True, 1, 101), (False, 1, 21), (False, 4, 5)
    rows = [on_ranks(args.ranks, args.device, _times, args.device, *size) for size in sizes]
    headers = ["model", "ranks a process", "plain DDP, ms", "time as threads", "as processes"]
    show(f"A step of ResNet-50 in {args.ranks} processes", headers, rows)
    if args.device == "cpu":
        _time_under_run(args.ranks)
    torch.set_num_threads(1)
    hand_over = f"{thin.hand_over_ms(args.device).median:.2f}"
    show("8 thin ranks in one process", ["ms of host time for a hand-over"], [[hand_over]])
    cases = [(2, 2), (4, 4), (8, 8), (8, 1), (8, 2), (8, 3)]
    most = torch.cuda.device_count() if args.device == "cuda" else 8
    rows = [on_ranks(n, args.device, _copies, args.device, v) for v, n in cases if n <= most]
    headers = ["V", "N", "copies of the gradients"]
    show("Process 0 in one backward", headers, rows)
