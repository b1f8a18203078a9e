"""How PreciseBN's sampling error falls with the number of images."""

import argparse
import statistics

from detectron2.config import CfgNode
from matplotlib.figure import Figure

from d2_syncbn import PaddedTrainingSampler, build_train_loader, update_bn_stats
from d2_syncbn.core.batch_norm.kinds import running_stats
from d2_syncbn.data.train_loader import training_dicts
from d2_syncbn.modeling.bn_forward import choose_forward

from .common import changed, data_folder, detector, load_config, on_ranks, pretrained, show

BUDGETS = (16, 32, 64, 128, 256, 512)
DRAWS = 3
LONG_PASS = 8192


def _measure(cfg: CfgNode) -> dict[str, list[float]]:
    model = detector(cfg)
    dicts = training_dicts(cfg)

    def statistics_from(images: int, draw: int = 0) -> list[tuple]:
        seeded = changed(cfg, "SEED", images + draw)
        # With replacement: a small set would otherwise be exhausted, which flatters the error.
        sampler = PaddedTrainingSampler(seeded, dicts, weights=[1.0] * len(dicts))
        batches = build_train_loader(seeded, sampler=sampler).first_images(images)
        update_bn_stats(model, batches, None, forward=choose_forward(model))
        return [(m.double().cpu(), v.double().cpu()) for m, v in running_stats(model).values()]

    truth = statistics_from(LONG_PASS)
    curves: dict[str, list[float]] = {}
    for images in BUDGETS:
        means = []
        variances = []
        draws = [pair for draw in range(DRAWS) for pair in statistics_from(images, draw)]
        for (mean, var), (true_mean, true_var) in zip(draws, truth * DRAWS):
            alive = true_var > 1e-8
            means += ((mean - true_mean).abs() / true_var.sqrt())[alive].tolist()
            variances += (var / true_var - 1).abs()[alive].tolist()
        for name, errors in (("mean (sigma)", means), ("variance (relative)", variances)):
            cuts = statistics.quantiles(errors, n=100)
            curves.setdefault(f"{name}, median channel", []).append(cuts[49])
            curves.setdefault(f"{name}, 99th percentile", []).append(cuts[98])
    return curves


def run(args: argparse.Namespace) -> None:
    cfg = load_config("bccd_R_18_FPN.yaml", ["MODEL.DEVICE", args.device, "SEED", 0])
    cfg.DATASETS.VOC.ROOT = data_folder(args, "voc-sample/VOC2007")
    cfg.MODEL.WEIGHTS = pretrained("resnet18.a1_in1k")
    cfg.MODEL.FPN.NORM = ""
    cfg.INPUT.MIN_SIZE_TRAIN = (96, 128, 160)
    cfg.SOLVER.IMS_PER_BATCH = 16
    curves = on_ranks(args.ranks, args.device, _measure, cfg)
    rows = [[n, *(f"{c[i]:.4f}" for c in curves.values())] for i, n in enumerate(BUDGETS)]
    show(f"Error against a pass of {LONG_PASS} images", ["images", *curves], rows)

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for n, (name, errors) in enumerate(curves.items()):
        axes.loglog(BUDGETS, errors, "o--" if n % 2 else "o-", color=f"C{n // 2}", label=name)
    axes.set_xticks(BUDGETS, map(str, BUDGETS))
    axes.set_xticks([], minor=True)
    axes.set(xlabel="images in the pass", ylabel=f"error against {LONG_PASS} images")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=2, fontsize=9)
    figure.savefig(args.output_dir / "budget.png", dpi=110)
