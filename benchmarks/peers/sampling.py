"""The sampler's wait at the start of an epoch, and the loader's seeding of a mapper."""

import argparse
import random
from itertools import islice
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper, build_detection_train_loader
from torch.utils.data import DistributedSampler, RandomSampler

from d2_syncbn import PaddedSampler, build_train_loader

from ..common import changed, voc_recipe
from .timing import compare


class _Mapper(DatasetMapper):
    """It holds two generators for each of 20 steps, as an albumentations pipeline does."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg, True)
        self.generators = [(random.Random(), np.random.default_rng()) for _ in range(20)]


def _mapping(args: argparse.Namespace) -> list[str]:
    cfg = changed(voc_recipe(args, (640,), rois=512), "SOLVER.IMS_PER_BATCH", 2)
    ours = iter(build_train_loader(cfg, mapper=_Mapper(cfg)))
    stock_cfg = changed(cfg, "DATALOADER.SAMPLER_TRAIN", "TrainingSampler")
    stock = iter(build_detection_train_loader(stock_cfg, mapper=_Mapper(cfg)))
    loads = [lambda batches=batches: list(islice(batches, 38)) for batches in (ours, stock)]
    work = "loading 76 images with a mapper that holds 40 generators"
    return compare(work, "detectron2's loader", *loads, rounds=5)


def _first_index() -> list[str]:
    items = range(14_000_000)
    ours = PaddedSampler(RandomSampler(items), num_replicas=8, rank=0)
    stock = DistributedSampler(items, num_replicas=8, rank=0)  # type: ignore[arg-type, var-annotated]
    work = "the first index of 14 million, on one of 8 ranks"
    return compare(
        work, "`DistributedSampler`", lambda: next(iter(ours)), lambda: next(iter(stock))
    )


def rows(args: argparse.Namespace, folder: Path) -> list[list[str]]:
    return [_first_index(), _mapping(args)]
