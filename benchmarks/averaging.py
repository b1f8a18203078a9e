"""BCCD with validation loss, averaged weights and early stopping, three seeds."""

import argparse
import statistics

from detectron2.config import CfgNode
from detectron2.utils import comm

from d2_syncbn import AverageWeights, SyncBNTrainer, build_precise_bn_hook
from d2_syncbn.cli.summary import log_summary
from d2_syncbn.engine.hooks.schedule import hooks_of

from .common import changed, data_folder, load_config, on_ranks, pretrained, show

ALL_THREE = ("TEST.VAL_LOSS", True, "SOLVER.EMA_DECAY", 0.98, "TEST.PATIENCE", 2)
ALL_THREE += ("TEST.BEST_METRIC", "val/total_loss", "TEST.EVAL_PERIOD", 50)
ALL_THREE += ("DATASETS.TRAIN", ("train",), "DATASETS.TEST", ("val",))
ALL_THREE += ("SOLVER.MAX_ITER", 400, "SOLVER.STEPS", (), "TEST.PRECISE_BN.NUM_ITER", 25)


def _run(cfg: CfgNode) -> tuple[int, dict[str, dict]]:
    """The split that decides when to stop is not the one that is reported."""
    trainer = SyncBNTrainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.train()
    if comm.is_main_process():
        log_summary(trainer)
    test = changed(cfg, "DATASETS.TEST", ("test",))
    [average] = hooks_of(trainer, AverageWeights)
    results = {"the average, precise statistics": trainer.test(test, trainer.model)}
    average.apply(False)
    build_precise_bn_hook(cfg, trainer.model).update_stats()
    results["the trained weights, precise statistics"] = trainer.test(test, trainer.model)
    average.apply(True)
    results["the average, with those statistics copied"] = trainer.test(test, trainer.model)
    return trainer.max_iter, results


def run(args: argparse.Namespace) -> None:
    cfg = load_config("bccd_R_18_FPN.yaml", ["MODEL.DEVICE", args.device, *ALL_THREE])
    cfg.DATASETS.VOC.ROOT = data_folder(args, "bccd")
    cfg.MODEL.WEIGHTS = pretrained("resnet18.a1_in1k")
    done = []
    for seed in range(3):
        seeded = changed(cfg, "SEED", seed, "OUTPUT_DIR", str(args.output_dir / f"average_{seed}"))
        done.append(on_ranks(args.ranks, args.device, _run, seeded))
        _show(done)  # a seed takes long, so the table is printed after each


def _show(done: list[tuple[int, dict[str, dict]]]) -> None:
    ends, runs = zip(*done)

    def cell(kind: str, metric: str) -> str:
        values = [results[kind]["bbox"][metric] for results in runs]
        return f"{statistics.fmean(values):.1f} ({', '.join(f'{v:.1f}' for v in values)})"

    rows = [[kind, cell(kind, "AP50"), cell(kind, "AP")] for kind in runs[0]]
    show(f"BCCD test after {ends} iterations: mean (each seed)", ["model", "AP50", "AP"], rows)
