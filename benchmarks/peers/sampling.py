"""The sampler's wait at the start of an epoch."""

import argparse
from pathlib import Path

from torch.utils.data import DistributedSampler, RandomSampler

from d2_syncbn import PaddedSampler

from .timing import compare


def rows(args: argparse.Namespace, folder: Path) -> list[list[str]]:
    items = range(14_000_000)
    ours = PaddedSampler(RandomSampler(items), num_replicas=8, rank=0)
    stock = DistributedSampler(items, num_replicas=8, rank=0)  # type: ignore[arg-type, var-annotated]
    work = "the first index of 14 million, on one of 8 ranks"
    return [
        compare(work, "`DistributedSampler`", lambda: next(iter(ours)), lambda: next(iter(stock)))
    ]
