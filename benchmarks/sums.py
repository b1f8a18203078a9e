"""An all-reduce of 100 MB on the exact backend and on gloo, between the ranks of one machine."""

import argparse
from functools import partial

import torch
import torch.distributed as dist

from d2_syncbn.core.comm.collectives import PLAIN, quiet_gloo

from .common import interleaved, on_ranks, show


def _times() -> list[str]:
    values = torch.zeros(25_000_000)
    with quiet_gloo():
        groups = {"exact": None, "gloo": dist.new_group(group_desc=PLAIN)}
    sums = {name: partial(dist.all_reduce, values, group=group) for name, group in groups.items()}
    times = interleaved(sums, 15)
    milliseconds = [f"{1000 * timing.median:.0f}" for timing in times.values()]
    return [str(dist.get_world_size()), *milliseconds, times["gloo"].over(times["exact"])]


def run(args: argparse.Namespace) -> None:
    rows = [on_ranks(ranks, "cpu", _times) for ranks in (2, 4, 8)]
    show("A sum of 100 MB", ["ranks", "ours, ms", "gloo, ms", "our speed over gloo's"], rows)
