"""What virtual ranks cost beside DDP."""

import argparse
import subprocess
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from d2_syncbn import convert_sync_batchnorm
from d2_syncbn.core.comm.collectives import PLAIN
from d2_syncbn.core.exact.install import use_exact_backend
from d2_syncbn.engine.parallel import parallelize

from . import thin
from .common import interleaved, on_ranks, show


def _times(device: str, is_thin: bool, rounds: int) -> list[str]:
    """Both train on the same two images in a process."""
    pixels = 32 if is_thin else 192
    batches = [torch.randn(2, 3, pixels, pixels, device=device)]
    build = partial(thin.resnet, thin=is_thin, device=device)
    group = dist.new_group(group_desc=PLAIN)
    plain = convert_sync_batchnorm(build(), group)
    plain = nn.parallel.DistributedDataParallel(plain, process_group=group, broadcast_buffers=False)
    use_exact_backend()
    models = {"plain": plain, "virtual": parallelize(build(), "DDP", virtual=True)}
    times = interleaved({name: thin.stepper(m, batches) for name, m in models.items()}, rounds)
    ratio = times["virtual"].over(times["plain"])
    return ["thin" if is_thin else "full", f"{1000 * times['plain'].median:.0f}", ratio]


def _time_under_run(ranks: int) -> None:
    run = [sys.executable, "-m", "d2_syncbn", "run", "--num-ranks", str(ranks), "--"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=gpu"]
    subprocess.run([*run, *torchrun, "-m", "benchmarks.under_run"], check=True)


def run(args: argparse.Namespace) -> None:
    sizes = (True, 101), (False, 21)
    rows = [on_ranks(args.ranks, args.device, _times, args.device, *size) for size in sizes]
    headers = ["model", "plain DDP, ms", "time as virtual ranks"]
    show(f"A step of ResNet-50 in {args.ranks} processes", headers, rows)
    if args.device == "cpu":
        _time_under_run(args.ranks)
