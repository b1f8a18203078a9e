"""Train on BCCD with detectron2's components and with ours, three seeds each."""

import argparse
import statistics
import tempfile
from typing import Any

import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.utils import comm

from d2_syncbn import SyncBNTrainer, audit_bn, build_precise_bn_hook
from d2_syncbn.core.batch_norm.kinds import running_stats

from .common import changed, data_folder, load_config, now, on_ranks, pretrained, show

STOCK = ("MODEL.SYNC_BN.ENABLED", False, "DATALOADER.SAMPLER_TRAIN", "TrainingSampler")
STOCK += ("TEST.PRECISE_BN.NAME", "PreciseBN")


def _run(cfg: CfgNode) -> dict[str, Any]:
    start = now()
    trainer = SyncBNTrainer(changed(cfg, "TEST.PRECISE_BN.ENABLED", False))
    trainer.checkpointer.logger.disabled = True
    trainer.resume_or_load(resume=False)
    results = {"running averages": trainer.train()}
    model = trainer.model
    build_precise_bn_hook(cfg, model).update_stats()
    seconds = now() - start
    audit = audit_bn(model)
    if cfg.TEST.PRECISE_BN.NAME == "PreciseBN":
        buffers = [buffer for pair in running_stats(model).values() for buffer in pair]
        own = [buffer.clone() for buffer in buffers]
        for rank in range(comm.get_world_size()):
            for buffer, value in zip(buffers, own):
                dist.broadcast(buffer.copy_(value), rank)
            results[f"stock PreciseBN, rank {rank}"] = trainer.test(cfg, model)
        ours = changed(cfg, "TEST.PRECISE_BN.NAME", "DistributedPreciseBN")
        build_precise_bn_hook(ours, model).update_stats()
    results["our PreciseBN"] = trainer.test(cfg, model)
    return {"results": results, "seconds": seconds, "differing": len(audit.spread)}


def run(args: argparse.Namespace) -> None:
    cfg = load_config("bccd_R_18_FPN.yaml", ["MODEL.DEVICE", args.device])
    cfg.DATASETS.VOC.ROOT = data_folder(args, "bccd")
    cfg.MODEL.WEIGHTS = pretrained("resnet18.a1_in1k")
    runs: dict[str, list[dict[str, Any]]] = {"stock": [], "ours": []}
    for seed in range(3):
        for name, overrides in (("stock", STOCK), ("ours", ())):
            with tempfile.TemporaryDirectory() as folder:
                variant = changed(cfg, *overrides, "SEED", seed, "OUTPUT_DIR", folder)
                runs[name].append(on_ranks(args.ranks, args.device, _run, variant))

    def seeds(values: list[float], digits: int = 1) -> str:
        each = ", ".join(f"{value:.{digits}f}" for value in values)
        return f"{statistics.fmean(values):.{digits}f} ({each})"

    rows = [
        [
            name,
            kind,
            *(seeds([r["results"][kind]["bbox"][m] for r in done]) for m in ("AP50", "AP")),
        ]
        for name, done in runs.items()
        for kind in done[0]["results"]
    ]
    show("BCCD test: mean (seeds 0, 1, 2)", ["trained with", "statistics", "AP50", "AP"], rows)
    rows = [
        [name, *(seeds([r[key] for r in done], 0) for key in ("seconds", "differing"))]
        for name, done in runs.items()
    ]
    show("BCCD runs", ["components", "wall time, s", "layers that differ"], rows)
