"""The samplers beside ignite's, and the loader beside detectron2's."""

import argparse
import itertools
import time
import tracemalloc
from collections import deque
from functools import partial
from typing import Any

import numpy as np
from detectron2.data import build_detection_train_loader
from torch.utils.data import RandomSampler

from d2_syncbn import PaddedSampler, PaddedTrainingSampler, build_train_loader

from .common import changed, interleaved, peer, show, voc_recipe

INDICES = 10_000_000
COCO_IMAGES = 118_287
BATCHES = 25


def _exhaust(items: Any, count: int | None = None) -> None:
    deque(itertools.islice(items, count), maxlen=0)


def _epoch() -> None:
    ignite = peer("ignite.distributed", "pytorch-ignite").DistributedProxySampler
    inner = RandomSampler(range(INDICES))
    samplers = {"PaddedSampler": PaddedSampler(inner, 8, 0), "ignite": ignite(inner, 8, 0)}
    times = interleaved({name: partial(_exhaust, s) for name, s in samplers.items()}, rounds=5)
    rows = []
    for name, sampler in samplers.items():
        tracemalloc.start()
        _exhaust(sampler)
        rows.append([name, f"{times[name].median:.2f}", tracemalloc.get_traced_memory()[1] >> 20])
        tracemalloc.stop()
    show(f"An epoch of {INDICES:,} indices, one rank of 8", ["sampler", "s", "peak MiB"], rows)


def _seek() -> None:
    rng = np.random.default_rng(0)
    rows = []
    options = {"total_batch_size": 16, "seed": 0, "group_ids": rng.random(COCO_IMAGES) < 0.75}
    for name, factors in (("shuffle", None), ("repeat_factor", 1 + rng.random(COCO_IMAGES) ** 8)):
        sampler = PaddedTrainingSampler(COCO_IMAGES, repeat_factors=factors, **options)
        start = time.perf_counter()
        sampler.global_batch(90_000)
        rows.append([name, f"{(time.perf_counter() - start) * 1e3:.0f}"])
    show(f"Seeking to iteration 90,000 of {COCO_IMAGES:,} images", ["source", "ms"], rows)


def _throughput(args: argparse.Namespace) -> None:
    rows = []
    for workers in (0, 2):
        cfg = voc_recipe(args, tuple(range(480, 801, 32)), rois=512)
        cfg.DATALOADER.NUM_WORKERS = workers
        cfg.SOLVER.IMS_PER_BATCH = 4
        ours = build_train_loader(cfg)
        cfg = changed(cfg, "DATALOADER.SAMPLER_TRAIN", "TrainingSampler")
        stock = iter(build_detection_train_loader(cfg))
        work = {n: partial(_exhaust, it, BATCHES) for n, it in (("ours", ours), ("stock", stock))}
        t = interleaved(work, rounds=21)
        rates = [f"{4 * BATCHES / timing.median:.0f}" for timing in t.values()]
        rows.append([workers, *rates, t["stock"].over(t["ours"])])
        del ours, stock, work
    headers = ["workers", "ours", "detectron2", "speed"]
    show("Images per second from the training loader", headers, rows)


def run(args: argparse.Namespace) -> None:
    _epoch()
    _seek()
    _throughput(args)
