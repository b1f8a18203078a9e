"""A PreciseBN pass of R50-FPN, beside detectron2's hook on naiveSyncBN. c4_head has R50-C4."""

import argparse
import ctypes
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import hooks

from d2_syncbn import DistributedPreciseBN

from .common import (
    changed,
    detector,
    first_batches,
    interleaved,
    load_config,
    on_ranks,
    peak_mib,
    show,
    voc_recipe,
)


def _passes(cfg: CfgNode) -> dict[str, Callable[[list[Any]], object]]:
    ours = detector(cfg)
    stock = detector(changed(cfg, "MODEL.SYNC_BN.ENABLED", False))
    return {
        "ours": lambda data: DistributedPreciseBN(0, ours, data, len(data)).update_stats(),
        "stock": lambda data: hooks.PreciseBN(0, stock, data, len(data)).update_stats(),
    }


def _time(cfg: CfgNode) -> list[str]:
    batches = first_batches(cfg, 2)
    passes = {name: partial(work, batches) for name, work in _passes(cfg).items()}
    t = interleaved(passes, rounds=11)
    times = " / ".join(f"{timing.median / len(batches):.2f}" for timing in t.values())
    return [times, t["stock"].over(t["ours"])]


def _memory(cfg: CfgNode) -> list[str]:
    """Needs fresh ranks: tensors that fill the holes of a used heap stay resident once freed."""
    ctypes.CDLL(None).mallopt(-3, 1 << 17)  # M_MMAP_THRESHOLD: each tensor has its own mapping
    batch = first_batches(cfg, 1)
    passes = _passes(cfg).values()
    for work in passes:
        work(batch)  # loads the kernels
    return [
        " / ".join(f"{peak_mib(partial(work, data), cfg.MODEL.DEVICE):.0f}" for work in passes)
        for data in (batch, batch * 8)
    ]


def run(args: argparse.Namespace) -> None:
    fpn = voc_recipe(args, (384,), rois=512)
    path = files("detectron2") / "model_zoo/configs/COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"
    zoo = load_config(str(path), []).MODEL
    for node in ("ANCHOR_GENERATOR", "FPN", "RPN", "ROI_HEADS", "ROI_BOX_HEAD"):
        fpn.MODEL[node] = zoo[node]
    fpn.MODEL.BACKBONE.NAME = zoo.BACKBONE.NAME
    fpn.MODEL.RESNETS.OUT_FEATURES = zoo.RESNETS.OUT_FEATURES
    times = on_ranks(args.ranks, args.device, _time, fpn)
    peaks = on_ranks(args.ranks, args.device, _memory, fpn)
    rows = [["R50-FPN", *times, *peaks]]
    headers = ["model", "s a batch: ours / stock", "speed"]
    headers += ["peak MiB, 1 batch", "8 batches"]
    show(f"A PreciseBN pass on {args.ranks} ranks", headers, rows)
