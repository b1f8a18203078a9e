"""The VOC recipe's 8 ranks on one GPU: the time and the peak memory of a step."""

import argparse
import gc
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.utils.events import EventStorage

from d2_syncbn import SyncBNTrainer, build_train_loader
from d2_syncbn.cli.demo.shapes import draw_dataset

from .common import changed, load_config, now, on_ranks, show

RECOMPUTE, AMP = ("SOLVER.RECOMPUTE", True), ("SOLVER.AMP.ENABLED", True)
VARIANTS = {
    "float32": (),
    "float32, `RECOMPUTE`": RECOMPUTE,
    "AMP": AMP,
    "AMP, `RECOMPUTE`": AMP + RECOMPUTE,
    "AMP, `DETERMINISTIC`": (*AMP, "SOLVER.DETERMINISTIC", True),  # last, since its switches stay
}


class _Trainer(SyncBNTrainer):
    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        mapper = DatasetMapper(cfg, True, augmentations=[T.Resize((800, 1200))])
        return build_train_loader(cfg, mapper=mapper)


def _measure(cfg: CfgNode) -> list[str]:
    gc.collect()  # the trainer of the set-up before
    step, times = _Trainer(cfg)._trainer, []
    batch = next(step.data_loader)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with EventStorage():
        for _ in range(7):
            start = now()
            step.forward_and_backward(batch)
            step.update_weights()
            times.append(now() - start)
    peaks = (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
    return [f"{statistics.median(times[2:]):.2f}", *(f"{peak / 2**30:.1f}" for peak in peaks)]


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        draw_dataset(Path(folder), {"train": 16})
        cfg = load_config("pascal_voc_R_50_C4_24k.yaml", ["SOLVER.VIRTUAL_RANKS", 8, "SEED", 0])
        cfg.OUTPUT_DIR, cfg.DATASETS.VOC.ROOT, cfg.DATALOADER.NUM_WORKERS = "", folder, 0
        cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("train",), ()
        rows = [
            [name, *on_ranks(1, "cuda", _measure, changed(cfg, *overrides))]
            for name, overrides in VARIANTS.items()
        ]
    headers = ["set-up", "s a step", "GiB allocated", "GiB reserved"]
    show(f"8 virtual ranks on one {torch.cuda.get_device_name()}", headers, rows)
