"""d2-syncbn recalibrate."""

import argparse
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils.file_io import PathManager
from detectron2.utils.logger import setup_logger
from tabulate import tabulate
from torch import Tensor, nn

from ..core.batch_norm.kinds import live_bn_layers, running_stats
from ..core.batch_norm.moments import distance
from ..core.comm.collectives import failing_together, get_rank
from ..core.errors import InputError, some
from ..data.samplers import PaddedTrainingSampler
from ..data.train_loader import TrainLoader, training_dicts
from ..engine.checkpoint import SafeCheckpointer, write_atomically
from ..engine.hooks.precise_bn import recalibrate
from ..engine.loop import seed_run
from ..engine.preflight import check_weights, config_checks, run_checks
from ..engine.trainer import SyncBNTrainer
from ..modeling.build import build_model, inference_config
from .common import launch_command, load_yaml_config
from .plot import plot_layers

_LAYERS_SHOWN = 10


def run(args: argparse.Namespace) -> None:
    if not args.output.endswith(".pth"):
        raise InputError(f"--output is {args.output}. Give a name that ends in .pth.")
    paths = (args.checkpoint, args.output)
    if all(map(os.path.exists, paths)) and os.path.samefile(*paths):
        raise InputError("--output would overwrite --checkpoint. Give it another name.")
    launch_command(_main, args, load_yaml_config(args).MODEL.DEVICE)


def _configure(args: argparse.Namespace) -> CfgNode:
    cfg = inference_config(load_yaml_config(args))
    cfg.DATASETS.TRAIN = tuple(args.dataset or cfg.DATASETS.TRAIN)
    cfg.DATASETS.TEST = cfg.DATASETS.TEST if args.evaluate else ()
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False  # another domain may have no labels at all
    cfg.DATALOADER.PADDED_SAMPLER.SOURCE = "shuffle"
    cfg.OUTPUT_DIR = str(Path(args.output).with_suffix(""))
    weights = partial(check_weights, args.checkpoint, "--checkpoint", required=True)
    run_checks([*config_checks(cfg, training=False), weights])
    cfg.SEED = seed_run(cfg.SEED)
    return cfg


def _main(args: argparse.Namespace) -> None:
    setup_logger(distributed_rank=get_rank())
    cfg = _configure(args)
    dicts = training_dicts(cfg)
    model = build_model(cfg)
    rest = _load(model, args.checkpoint)
    _drop_foreign_labels(dicts, cfg)
    old = {name: (m.clone(), v.clone()) for name, (m, v) in running_stats(model).items()}
    results = {"before": SyncBNTrainer.test(cfg, model)} if args.evaluate else {}

    sampler = PaddedTrainingSampler(cfg, dicts)
    loader = TrainLoader(dicts, DatasetMapper(cfg, True), sampler, cfg.DATALOADER.NUM_WORKERS)
    budget = args.num_images or cfg.TEST.PRECISE_BN.NUM_ITER * cfg.SOLVER.IMS_PER_BATCH
    budget = len(dicts) if args.exact or budget < 0 else budget
    report = recalibrate(model, loader.first_images(budget), None)

    output, new = Path(args.output), running_stats(model)
    moved = {name: distance(*new[name], *old[name]) for name in report.counts}
    with failing_together():
        if get_rank() == 0:
            write_atomically(output, partial(torch.save, {**rest, "model": model.state_dict()}))
            means, variances = zip(*moved.values())
            lines = {"mean, in units of sigma": means, "variance, relative": variances}
            plot_layers(output.with_suffix(".png"), list(moved), {"Change of statistics": lines})
    if args.evaluate:
        results["after"] = SyncBNTrainer.test(cfg, model)
    if get_rank() == 0:
        _print_summary(moved, results)
        print(f"Wrote {output} from {budget} images, and the plot {output.with_suffix('.png')}.")


def _load(model: nn.Module, path: str) -> dict[str, Any]:
    """Fill the whole model, and return what else the checkpoint holds."""

    def floats() -> dict[str, Tensor]:
        return {k: v for k, v in model.state_dict().items() if v.is_floating_point()}

    with failing_together():
        if not live_bn_layers(model):
            raise InputError(
                "The model has no BN layer to recalibrate. Set its NORM keys to 'SyncBN' and "
                "MODEL.BACKBONE.FREEZE_AT to 0."
            )
        for tensor in floats().values():
            tensor.fill_(torch.nan)  # what loading leaves unfilled will show
        rest = SafeCheckpointer(model).load(PathManager.get_local_path(path), checkpointables=[])
        if unfilled := [name for name, tensor in floats().items() if tensor.isnan().any()]:
            raise InputError(
                f"{path} has no usable value for {some(unfilled)}. Give the config that it was "
                "trained with."
            )
    return {k: v for k, v in rest.items() if k not in ("matching_heuristics", "__author__")}


def _drop_foreign_labels(dicts: list[dict[str, Any]], cfg: CfgNode) -> None:
    """Boxes only guide the sampling of ROIs here, so another data set's classes need not fit."""
    classes = min(cfg.MODEL.ROI_HEADS.NUM_CLASSES, cfg.MODEL.RETINANET.NUM_CLASSES)
    for record in dicts:
        objects = record.setdefault("annotations", [])
        if cfg.MODEL.MASK_ON:
            objects[:] = [obj for obj in objects if "segmentation" in obj]
        for obj in objects:
            obj["category_id"] %= classes


def _print_summary(moved: Mapping[str, tuple[float, float]], results: Mapping[str, Any]) -> None:
    rows = [[name, *moved[name]] for name in sorted(moved, key=lambda name: -max(moved[name]))]
    headers = ["layers that moved most", "mean (sigma)", "variance (relative)"]
    print(tabulate(rows[:_LAYERS_SHOWN], headers, "pipe", floatfmt=".3g"))
    if results:
        before, after = (flatten_results_dict(results[when]) for when in ("before", "after"))
        rows = [[k, before[k], after[k]] for k in before if "-" not in k.rpartition("/")[2]]
        print(tabulate(rows, ["metric", "before", "after"], "pipe", floatfmt=".2f"))
