"""Host syncs, operator calls and memory of a step and a PreciseBN batch, on simulated GPUs.

`gpu_cost` runs this module under tests/simulated_cuda. The counts are those of rank 0's process.
"""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, hooks

from d2_syncbn import DistributedPreciseBN, SyncBNTrainer
from d2_syncbn.cli.demo.shapes import draw_dataset
from d2_syncbn.core.batch_norm.kinds import unwrap

from .common import changed, first_batches, load_config, on_ranks, show


class Counts(NamedTuple):
    syncs: int
    own_syncs: int  # those outside the model's forward
    calls: int
    peak_mib: float


def _counters() -> dict[str, int]:
    from simulated_device import counters

    return counters()


class _InForward:
    """Counts the host syncs in the model's forward."""

    syncs = 0

    @staticmethod
    def enter(*args: Any) -> None:
        _InForward.syncs -= _counters()["host_syncs"]

    @staticmethod
    def leave(*args: Any) -> None:
        _InForward.syncs += _counters()["host_syncs"]


class _Count(HookBase):
    """Notes the counters at the start of each iteration."""

    def before_train(self) -> None:
        self.seen: list[dict[str, int]] = []

    def before_step(self) -> None:
        self.seen.append({**_counters(), "inside": _InForward.syncs})


class _Ours(SyncBNTrainer):
    def build_writers(self) -> list[Any]:
        return []


class _Stock(DefaultTrainer):
    build_model = SyncBNTrainer.build_model
    build_train_loader = SyncBNTrainer.build_train_loader
    build_writers = _Ours.build_writers


def step_counts(cfg: CfgNode, is_stock: bool = False) -> Counts:
    """Of the third iteration, with its hooks."""
    cfg = changed(cfg, "SOLVER.MAX_ITER", 5, "TEST.PRECISE_BN.ENABLED", False, "DATASETS.TEST", ())
    cfg.MODEL.SYNC_BN.ENABLED = not is_stock
    trainer = _Stock(cfg) if is_stock else _Ours(cfg)
    unwrap(trainer.model).register_forward_pre_hook(_InForward.enter)
    unwrap(trainer.model).register_forward_hook(_InForward.leave)
    count = _Count()
    trainer.register_hooks([count])
    trainer.train()
    first, second = count.seen[2:4]
    syncs, inside, calls = (second[k] - first[k] for k in ("host_syncs", "inside", "launches"))
    return Counts(syncs, syncs - inside, calls, second["peak"] / 2**20)


def _batch_counts(cfg: CfgNode, is_stock: bool) -> list[int]:
    """What a third batch adds to a pass of two."""
    model = SyncBNTrainer.build_model(changed(cfg, "MODEL.SYNC_BN.ENABLED", not is_stock))
    hook: Callable[..., Any] = hooks.PreciseBN if is_stock else DistributedPreciseBN
    batches = first_batches(cfg, 3)
    seen = []
    for count in (2, 2, 3):
        hook(0, model, batches, count).update_stats()
        seen.append(_counters())
    return [seen[2][key] - 2 * seen[1][key] + seen[0][key] for key in ("host_syncs", "launches")]


def main() -> None:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        draw_dataset(Path(folder), {"train": 16})
        cfg = load_config("demo_R_50_C4_narrow.yaml", ["OUTPUT_DIR", folder])
        cfg.MODEL.DEVICE = "cuda"
        cfg.MODEL.ROI_HEADS.NUM_CLASSES = 3
        cfg.DATASETS.VOC.ROOT = folder
        cfg.DATASETS.TRAIN = ("train",)
        rows = []
        for name, is_stock, count in (
            ("detectron2's trainer and layer", True, 0),
            ("ours", False, 0),
            ("ours, 8 virtual ranks", False, 8),
        ):
            ranks = count or 2
            sized = changed(cfg, "SOLVER.IMS_PER_BATCH", 2 * ranks, "SOLVER.VIRTUAL_RANKS", count)
            *counts, peak = on_ranks(2, "cuda", step_counts, sized, is_stock, num_ranks=ranks)
            rows.append([name, *counts, f"{peak:.0f}"])
        headers = ["step", "host syncs", "outside the forward", "operator calls", "peak MiB"]
        show("A step of the demo's model on 2 simulated GPUs, in one process", headers, rows)
        rows = [
            [name, *on_ranks(2, "cuda", _batch_counts, cfg, is_stock)]
            for name, is_stock in (("detectron2's", True), ("ours", False))
        ]
        show("A PreciseBN batch there", ["hook", "host syncs", "operator calls"], rows)


if __name__ == "__main__":
    main()
