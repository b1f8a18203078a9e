"""d2-syncbn demo."""

import argparse
import contextlib
import io
import itertools
import sys
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase, hooks
from detectron2.utils.logger import setup_logger
from tabulate import tabulate
from tqdm import tqdm

from ...core.comm.collectives import get_rank
from ...core.errors import InputError
from ...core.precise_bn.audit import audit_bn
from ...core.sampling.seeds import seeded_rng
from ...data.voc.reader import find_class_names
from ...engine.hooks.precise_bn import DistributedPreciseBN, precise_bn_config
from ...engine.trainer import SyncBNTrainer
from ..common import load_config, start_ranks
from ..plot import plot_layers
from .reference import InputReference

_HOOKS = {"detectron2's PreciseBN": hooks.PreciseBN, "DistributedPreciseBN": DistributedPreciseBN}
_HEADERS = ("hook", "layers that differ", "spread between ranks", "error against float64", "AP50")


def run(args: argparse.Namespace) -> None:
    if args.ranks < 2:
        raise InputError("--ranks is 1, and ranks can differ only if there are several. Use 2.")
    root = args.voc_root or _draw_data(Path(args.output_dir) / "data", args)
    cfg = load_config("demo_R_50_C4_narrow.yaml", [])
    cfg.OUTPUT_DIR, cfg.DATASETS.VOC.ROOT = args.output_dir, root
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (args.train_split,), (args.test_split,)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(find_class_names(root, args.train_split))
    cfg.SOLVER.MAX_ITER, cfg.SOLVER.STEPS = args.iterations, ()
    cfg.SOLVER.IMS_PER_BATCH = 2 * args.ranks
    cfg.TEST.PRECISE_BN.ENABLED = False  # both hooks are run below, where they are measured
    start_ranks(_main, (cfg,), "cpu", ranks=args.ranks)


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


class _Progress(HookBase):
    def before_train(self) -> None:
        self._bar = tqdm(total=self.trainer.max_iter, desc="Training", mininterval=2)

    def after_step(self) -> None:
        self._bar.update()
        if self._bar.n == self._bar.total:
            self._bar.close()


def _main(cfg: CfgNode) -> None:
    # Its console handler keeps the stream that it finds, so the log goes to log.txt alone.
    with contextlib.redirect_stdout(io.StringIO()):
        setup_logger(cfg.OUTPUT_DIR, get_rank())
    trainer = SyncBNTrainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.register_hooks([_Progress()] if get_rank() == 0 else [])
    trainer.train()

    loader = trainer.build_train_loader(precise_bn_config(trainer.cfg))
    batches = list(itertools.islice(loader, cfg.TEST.PRECISE_BN.NUM_ITER))
    measured = {name: _measure(trainer, hook, batches) for name, hook in _HOOKS.items()}
    if get_rank() == 0:
        _report(measured, Path(cfg.OUTPUT_DIR) / "layers.png")


def _measure(trainer: SyncBNTrainer, hook: type, batches: list[Any]) -> dict[str, Any]:
    """Training-mode forwards ignore running statistics, so each hook starts from the same model."""
    reference = InputReference(trainer.model)
    with seeded_rng(get_rank()), reference.watching():
        hook(0, trainer.model, batches, len(batches)).update_stats()
    audit, errors = audit_bn(trainer.model), reference.errors()
    results = trainer.test(trainer.cfg, trainer.model)
    return {
        "spread": {name: max(audit.spread.get(name, (0.0,))) for name in errors},
        "error": {name: max(error) for name, error in errors.items()},
        "differing": f"{len(audit.spread)} of {audit.num_layers}",
        "AP50": f"{results['bbox']['AP50']:.1f}" if results else "",
    }


def _report(measured: dict[str, dict[str, Any]], plot: Path) -> None:
    def worst(by_layer: dict[str, float]) -> str:
        return f"{max(by_layer.values()):.1e}" if any(by_layer.values()) else "0"

    rows = [
        [name, m["differing"], worst(m["spread"]), worst(m["error"]), m["AP50"]]
        for name, m in measured.items()
    ]
    titles = {"spread": "Spread between ranks", "error": "Error against float64"}
    panels = {
        title: {name: list(m[key].values()) for name, m in measured.items()}
        for key, title in titles.items()
    }
    plot_layers(plot, list(next(iter(measured.values()))["error"]), panels)
    sys.stderr.flush()
    print(f"\n{tabulate(rows, _HEADERS, 'github', disable_numparse=True)}\n")
    print("Spread and error are the worst over all means (in sigmas) and variances (relative).")
    print(f"Per-layer plot: {plot}")
