"""d2-syncbn demo."""

import argparse
from pathlib import Path

from detectron2.config import CfgNode

from ...core.errors import InputError
from ...data.voc.reader import find_class_names
from ..common import load_config, start_ranks
from .hooks import compare_hooks
from .rank_counts import compare_rank_counts


def run(args: argparse.Namespace) -> None:
    if args.ranks < 2:
        raise InputError("--ranks is 1, and ranks can differ only if there are several. Use 2.")
    cfg = demo_config(args)
    print(f"1. PreciseBN after {args.iterations} training steps on {args.ranks} ranks", flush=True)
    start_ranks(compare_hooks, (cfg,), "cpu", ranks=args.ranks)
    compare_rank_counts(cfg, args.ranks)
    print("\nAP figures and fingerprints differ between processors.")


def demo_config(args: argparse.Namespace) -> CfgNode:
    root = args.voc_root or _draw_data(Path(args.output_dir) / "data", args)
    cfg = load_config("demo_R_50_C4_narrow.yaml", [])
    cfg.OUTPUT_DIR, cfg.DATASETS.VOC.ROOT = args.output_dir, root
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (args.train_split,), (args.test_split,)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(find_class_names(root, args.train_split))
    cfg.SOLVER.MAX_ITER, cfg.SOLVER.STEPS = args.iterations, ()
    cfg.SOLVER.IMS_PER_BATCH = 2 * args.ranks
    cfg.TEST.PRECISE_BN.ENABLED = False  # the demo runs both hooks itself, to measure them
    return cfg


def _draw_data(root: Path, args: argparse.Namespace) -> str:
    try:
        from .shapes import draw_dataset
    except ImportError:
        raise InputError(
            "Drawing the demo's data needs OpenCV. Run `pip install opencv-python-headless`, or "
            "give --voc-root."
        ) from None
    draw_dataset(root, {args.train_split: 96, args.test_split: 24})
    return str(root)
