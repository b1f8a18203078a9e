"""Train on BCCD on 1 rank, on 2, and moved from 4 to 1 midway, with and without virtual ranks."""

import argparse
import tempfile
from contextlib import suppress
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from matplotlib.figure import Figure

from d2_syncbn import SyncBNTrainer
from d2_syncbn.core.batch_norm.kinds import unwrap
from d2_syncbn.engine.saving.checkpoint import fingerprint

from .common import changed, data_folder, load_config, on_ranks, pretrained, show

SPLITS = {"1 rank": (1,), "2 ranks": (2,), "4 ranks, then 1": (4, 1)}
_SMOOTHING = 10


class _Midway(Exception):
    pass


class _StopMidway(HookBase):
    def before_step(self) -> None:
        if self.trainer.iter == self.trainer.max_iter // 2:
            raise _Midway


def _run(cfg: CfgNode, stops: bool) -> tuple[list[float], Any, str]:
    trainer = SyncBNTrainer(cfg)
    results = None
    trainer.register_hooks([_StopMidway()] if stops else [])
    trainer.resume_or_load()
    with suppress(_Midway):
        results = trainer.train()
    curve = [value for value, _ in trainer.storage.history("total_loss").values()]
    return curve, results, fingerprint(unwrap(trainer.model).state_dict())


def run(args: argparse.Namespace) -> None:
    cfg = load_config("bccd_R_18_FPN.yaml", ["MODEL.DEVICE", args.device, "SEED", 0])
    cfg.DATASETS.VOC.ROOT = data_folder(args, "bccd")
    cfg.MODEL.WEIGHTS = pretrained("resnet18.a1_in1k")
    cfg.SOLVER.CHECKPOINT_PERIOD = cfg.SOLVER.MAX_ITER // 2
    cfg.SOLVER.DETERMINISTIC = args.device == "cuda"
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    rows = []
    for count, axes in zip((4, 0), figure.subplots(1, 2, sharey=True)):
        for (name, parts), width in zip(SPLITS.items(), (5, 2.5, 1) if count else (1, 1, 1)):
            curve = []
            with tempfile.TemporaryDirectory() as folder:
                variant = changed(cfg, "SOLVER.VIRTUAL_RANKS", count, "OUTPUT_DIR", folder)
                for ranks in parts:
                    stops = ranks != parts[-1]
                    part, results, digest = on_ranks(ranks, args.device, _run, variant, stops)
                    curve += part
            scores = (f"{results['bbox'][metric]:.4f}" for metric in ("AP50", "AP"))
            rows.append([count, name, f"`{digest}`", *scores])
            print(*rows[-1], flush=True)
            smooth = np.convolve(curve, np.ones(_SMOOTHING) / _SMOOTHING, "valid")
            axes.plot(range(_SMOOTHING, len(curve) + 1), smooth, linewidth=width, label=name)
        axes.set_title(f"SOLVER.VIRTUAL_RANKS {count or '0 (off)'}", loc="left", fontsize=11)
        axes.set_xlabel("iteration")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.axes[0].set_ylabel(f"total loss, mean of {_SMOOTHING} steps")
    figure.savefig(args.output_dir / "elastic.png", dpi=110)
    show(
        "BCCD on other rank counts", ["virtual ranks", "run on", "fingerprint", "AP50", "AP"], rows
    )
