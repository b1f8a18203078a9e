"""d2-syncbn demo: the PreciseBN bug and its fix, then one config on two numbers of devices."""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from detectron2.config import CfgNode
from tabulate import tabulate

from ...core.errors import InputError
from ...data.voc.reader import find_class_names
from ...engine.saving.checkpoint import fingerprint
from ...recipe.files import load_recipe
from ..common import start_here
from ..logs import CommandLog
from .hooks import QuietTrainer, compare_hooks

_STEPS = 6  # of the second part


def run(args: argparse.Namespace) -> None:
    if args.ranks < 2:
        raise InputError("--ranks is 1, and ranks can differ only if there are several. Use 2.")
    cfg = demo_config(args)
    print(f"1. PreciseBN after {args.iterations} training steps on {args.ranks} ranks", flush=True)
    start_here(compare_hooks, (cfg,), args.ranks)
    compare_rank_counts(cfg, args.ranks)
    print("\nAP figures and fingerprints differ between processors.")


def demo_config(args: argparse.Namespace) -> CfgNode:
    root = args.voc_root or _draw_data(Path(args.output_dir) / "data", args)
    cfg = load_recipe("demo_R_50_C4_narrow.yaml").cfg
    cfg.OUTPUT_DIR = args.output_dir
    cfg.DATASETS.VOC.ROOT = root
    cfg.DATASETS.TRAIN = (args.train_split,)
    cfg.DATASETS.TEST = (args.test_split,)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(find_class_names(root, args.train_split))
    cfg.SOLVER.MAX_ITER = args.iterations
    cfg.SOLVER.STEPS = ()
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


def _train(cfg: CfgNode) -> None:
    CommandLog(console=False)
    QuietTrainer(cfg).train()


def compare_rank_counts(cfg: CfgNode, ranks: int) -> None:
    cfg = cfg.clone()
    cfg.SOLVER.MAX_ITER = min(cfg.SOLVER.MAX_ITER, _STEPS)
    cfg.DATASETS.TEST = ()
    print(f"2. The weights' fingerprint after {cfg.SOLVER.MAX_ITER} steps", flush=True)
    fingerprints = {}
    with tempfile.TemporaryDirectory() as folder:
        runs = [(devices, count) for devices in (ranks, 1) for count in (0, ranks)]
        for devices, count in runs:
            cfg.SOLVER.VIRTUAL_RANKS = count
            cfg.OUTPUT_DIR = os.path.join(folder, f"{devices}_{count}")
            start_here(_train, (cfg,), devices, virtual_ranks=count)
        for devices, count in runs:
            path = os.path.join(folder, f"{devices}_{count}", "model_final.pth")
            weights = torch.load(path, weights_only=True)["model"]
            fingerprints[devices, count] = fingerprint(weights)
    table = []
    for count in (0, ranks):
        on_one = fingerprints[1, count]
        on_all = fingerprints[ranks, count]
        verdict = "the same" if on_one == on_all else "different"
        table.append([str(count or "0 (off)"), on_one, on_all, verdict])
    headers = ["SOLVER.VIRTUAL_RANKS", "--num-gpus 1", f"--num-gpus {ranks}", "weights"]
    print(f"\n{tabulate(table, headers, 'github', disable_numparse=True)}")
