"""d2-syncbn recalibrate."""

import argparse
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, instantiate
from detectron2.evaluation.testing import flatten_results_dict
from tabulate import tabulate

from ..core.batch_norm.kinds import live_bn_layers, running_stats
from ..core.batch_norm.moments import distance
from ..core.comm.collectives import failing_together, get_rank
from ..core.errors import InputError
from ..data.mappers import build_train_mapper
from ..data.samplers import PaddedTrainingSampler, aspect_ratio_groups
from ..data.train_loader import TrainLoader, training_dicts
from ..engine.assembly import seed_run
from ..engine.hooks.precise_bn import recalibrate
from ..engine.saving.checkpoint import write_atomically
from ..engine.saving.state import check_class_order, saved_class_names
from ..engine.saving.weights import check_weights, load_weights
from ..recipe.base import Settings, get_value, with_value
from ..recipe.yaml_config import run_checks
from .common import launch_command, load_config
from .logs import RunLog
from .plot import plot_layers
from .train import check_test_set, evaluation_folder, trainer_class

_LAYERS_SHOWN = 10


def run(args: argparse.Namespace) -> None:
    if not args.output.endswith(".pth"):
        raise InputError(f"--output is {args.output}. Give a name that ends in .pth.")
    paths = (args.checkpoint, args.output)
    if all(map(os.path.exists, paths)) and os.path.samefile(*paths):
        raise InputError("--output would overwrite --checkpoint. Give it another name.")
    launch_command(_main, args, Settings.of(load_config(args.config_file, args.opts)).device)


def _configure(args: argparse.Namespace) -> Any:
    cfg = load_config(args.config_file, args.opts)
    kind, settings = trainer_class(cfg), Settings.of(cfg)
    changes: dict[str, Any] = {settings.key("output_dir"): str(Path(args.output).with_suffix(""))}
    if settings.is_lazy:
        if args.dataset:
            changes["dataloader.train.dataset.names"] = args.dataset
        if not args.evaluate:
            changes["dataloader.evaluator"] = None
    else:
        if args.evaluate or not args.dataset:
            cfg = kind._divide_data(cfg)
        changes["DATASETS.TRAIN"] = tuple(args.dataset or cfg.DATASETS.TRAIN)
        changes["DATASETS.TEST"] = cfg.DATASETS.TEST if args.evaluate else ()
        changes["DATALOADER.FILTER_EMPTY_ANNOTATIONS"] = False  # another domain may have no labels
    for key, value in changes.items():
        cfg = with_value(cfg, key, value)
    cfg = kind._prepare_config(cfg, training=False)
    checks = [partial(check_weights, args.checkpoint, "--checkpoint", required=True)]
    checks += [partial(check_test_set, cfg, "--evaluate")] * args.evaluate
    run_checks([*kind._all_checks(cfg, training=False), *checks])
    return with_value(cfg, settings.key("seed"), seed_run(settings.seed))


def _data(cfg: Any) -> tuple[TrainLoader, int]:
    """A plain shuffle of the training set, and the config's budget in batches."""
    if isinstance(cfg, CfgNode):
        dicts, mapper = training_dicts(cfg), build_train_mapper(cfg)
        classes = min(cfg.MODEL.ROI_HEADS.NUM_CLASSES, cfg.MODEL.RETINANET.NUM_CLASSES)
        size, workers = cfg.SOLVER.IMS_PER_BATCH, cfg.DATALOADER.NUM_WORKERS
        grouped, batches = cfg.DATALOADER.ASPECT_RATIO_GROUPING, cfg.TEST.PRECISE_BN.NUM_ITER
    else:
        node = cfg.dataloader.train
        if "names" in node.dataset:
            node.dataset.filter_empty = False
        dicts, mapper = instantiate(node.dataset), instantiate(node.mapper)
        classes = get_value(cfg, "model.roi_heads.num_classes") or cfg.model.get("num_classes")
        size, workers = node.total_batch_size, node.get("num_workers", 0)
        grouped, hook = node.get("aspect_ratio_grouping", True), cfg.train.get("precise_bn")
        batches = 200 if hook is None else hook.get("num_iter") or -1
    _drop_foreign_labels(dicts, classes, masks=getattr(mapper, "use_instance_mask", False))
    sampler = PaddedTrainingSampler(
        len(dicts),
        total_batch_size=size,
        seed=Settings.of(cfg).seed,
        group_ids=aspect_ratio_groups(dicts) if grouped else None,
    )
    return TrainLoader(dicts, mapper, sampler, workers, Settings.of(cfg).virtual_ranks), batches


def _main(args: argparse.Namespace) -> None:
    RunLog()
    cfg = _configure(args)
    kind, (loader, batches) = trainer_class(cfg), _data(cfg)
    model = kind._build_checked_model(cfg)
    if not live_bn_layers(model):
        raise InputError(
            "The model has no BN layer to recalibrate. Set its NORM keys to 'SyncBN' and "
            "MODEL.BACKBONE.FREEZE_AT to 0."
        )
    rest = load_weights(model, args.checkpoint, "--checkpoint", complete=True)
    rest = {k: v for k, v in rest.items() if k not in ("matching_heuristics", "__author__")}
    old = {name: (m.clone(), v.clone()) for name, (m, v) in running_stats(model).items()}
    results = {}
    if args.evaluate:
        check_class_order(
            saved_class_names(rest), kind._class_names(cfg, "test"), "Cannot evaluate"
        )
        settings = Settings.of(cfg)
        cfg = with_value(cfg, settings.key("output_dir"), evaluation_folder(settings.output_dir))
        results["before"] = kind.test(cfg, model)

    budget = args.num_images or batches * loader.sampler.total_batch_size
    budget = loader.num_images if args.exact or budget < 0 else budget
    report = recalibrate(model, loader.first_images(budget), None, loader.virtual_ranks)

    output, new = Path(args.output), running_stats(model)
    moved = {name: distance(*new[name], *old[name]) for name in report.counts}
    with failing_together():
        if get_rank() == 0:
            write_atomically(output, partial(torch.save, {**rest, "model": model.state_dict()}))
            means, variances = zip(*moved.values())
            lines = {"mean, in units of sigma": means, "variance, relative": variances}
            plot_layers(output.with_suffix(".png"), list(moved), {"Change of statistics": lines})
    if args.evaluate:
        results["after"] = kind.test(cfg, model)
    if get_rank() == 0:
        _print_summary(moved, results)
        print(f"Wrote {output} from {budget} images, and the plot {output.with_suffix('.png')}.")


def _drop_foreign_labels(dicts: list[dict[str, Any]], classes: int | None, *, masks: bool) -> None:
    """Make another data set's labels fit the model. They only guide the sampling of ROIs here."""
    for record in dicts:
        objects = record.setdefault("annotations", [])
        if masks:
            objects[:] = [obj for obj in objects if "segmentation" in obj]
        for obj in objects if classes else ():
            obj["category_id"] %= classes


def _print_summary(moved: Mapping[str, tuple[float, float]], results: Mapping[str, Any]) -> None:
    rows = [[name, *moved[name]] for name in sorted(moved, key=lambda name: -max(moved[name]))]
    headers = ["layers that moved most", "mean (sigma)", "variance (relative)"]
    print(tabulate(rows[:_LAYERS_SHOWN], headers, "pipe", floatfmt=".3g"))
    if results:
        before, after = (flatten_results_dict(results[when]) for when in ("before", "after"))
        rows = [[k, before[k], after[k]] for k in before if "-" not in k.rpartition("/")[2]]
        print(tabulate(rows, ["metric", "before", "after"], "pipe", floatfmt=".2f"))
