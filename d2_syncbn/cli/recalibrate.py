"""d2-syncbn recalibrate."""

import argparse
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.evaluation.testing import flatten_results_dict
from tabulate import tabulate

from ..core.batch_norm.kinds import live_bn_layers, running_stats
from ..core.batch_norm.moments import distance
from ..core.comm.collectives import failing_together, get_rank
from ..core.errors import InputError
from ..core.files import write_atomically
from ..core.memory.out_of_memory import check_caught_out_of_memory
from ..data.spec import without_part
from ..data.train_loader import TrainLoader
from ..engine.assembly import join_virtual_ranks, prepare_rank
from ..engine.saving.folder import METRICS
from ..engine.saving.weights import check_weights
from ..engine.virtual_step import repeatably
from ..migration.holdout import restore_holdout
from ..precise_bn_hook import recalibrate
from ..recipe import Recipe
from ..recipe.files import config_of_run
from ..recipe.preflight import check_run
from ..recipe.scoring import evaluate
from ..samplers import PaddedTrainingSampler, aspect_ratio_groups
from .common import (
    Job,
    check_other_file,
    check_replaceable,
    load_trained,
    note_written,
)
from .finished_run import choose_checkpoint
from .logs import CommandLog
from .plot import plot_layers
from .train import check_test_set, evaluation_folder, write_metrics

_LAYERS_SHOWN = 10


def run(args: argparse.Namespace) -> None:
    if not args.output.endswith(".pth"):
        raise InputError(f"--output is {args.output}. Give a name that ends in .pth.")
    job = _job_of(args)
    check_other_file(args.checkpoint, args.output)
    output = Path(args.output)
    check_replaceable(output.parent, [output.name, output.with_suffix(".png").name])
    job.launch(_main, job.recipe.virtual_ranks())


def _job_of(args: argparse.Namespace) -> Job:
    """A run's folder stands for its config and its checkpoint."""
    if not args.run and not args.config_file and args.opts:
        args.run = args.opts.pop(0)
    if not args.run and not (args.config_file and args.checkpoint):
        raise InputError("Give the OUTPUT_DIR of a run, or --config-file and --checkpoint.")
    args.config_file = args.config_file or config_of_run(Path(args.run))
    job = Job(args)
    args.checkpoint = args.checkpoint or str(choose_checkpoint(Path(args.run), job.recipe.settings))
    return job


def _configure(job: Job) -> Recipe:
    args = job.args
    join_virtual_ranks(job.recipe)
    recipe = job.recipe.for_inference()
    recipe = recipe.changed(output_dir=str(Path(args.output).with_suffix("")))
    if args.dataset:
        parts = {without_part(name): name for name in recipe.datasets().names("train")}
        recipe = recipe.changed(train_sets=[parts.get(name, name) for name in args.dataset])
    if not args.evaluate:
        recipe = recipe.changed(test_sets=[], evaluation=[], val_loss=False)
    checks = [partial(check_weights, args.checkpoint, "--checkpoint", required=True)]
    if args.evaluate:
        checks.append(partial(check_test_set, recipe, "--evaluate"))
    check_run(recipe, training=False, more=checks)
    return prepare_rank(recipe)


def _data(recipe: Recipe, args: argparse.Namespace) -> tuple[Iterable[Any], int]:
    """A plain shuffle of the training set, and how many images it has."""
    dicts, mapper, grouped, batches = recipe.calibration_data()
    _, classes = recipe.needs().get("classes", ("", None))
    _drop_foreign_labels(dicts, classes, masks=getattr(mapper, "use_instance_mask", False))
    size = recipe.batch_size or 0
    workers = recipe.num_workers or 0
    groups = aspect_ratio_groups(dicts) if grouped else None
    sampler = PaddedTrainingSampler(
        len(dicts), total_batch_size=size, seed=recipe.settings.seed, group_ids=groups
    )
    loader = TrainLoader(dicts, mapper, sampler, workers)
    budget = args.num_images or batches * size
    if args.exact or budget < 0:  # a NUM_ITER of -1 asks for an exact pass too
        budget = len(dicts)
    return loader.first_images(budget), budget


def _main(job: Job) -> None:
    CommandLog()
    recipe = _configure(job)
    with recipe.applied():
        _recalibrate(recipe, job.args)


def _recalibrate(recipe: Recipe, args: argparse.Namespace) -> None:
    model, rest = load_trained(
        recipe,
        args.checkpoint,
        "--checkpoint",
        trust=args.trust,
        for_test_sets=args.evaluate,
        needs_statistics=False,
    )
    restore_holdout(recipe.datasets(), rest)
    batches, budget = _data(recipe, args)
    if not live_bn_layers(model):
        raise InputError(
            "The model has no BN layer to recalibrate. Set its NORM keys to 'SyncBN' and "
            "MODEL.BACKBONE.FREEZE_AT to 0."
        )
    rest = {k: v for k, v in rest.items() if k not in ("matching_heuristics", "__author__")}
    old = {name: (m.clone(), v.clone()) for name, (m, v) in running_stats(model).items()}
    results = {}
    if args.evaluate:
        recipe = recipe.changed(output_dir=evaluation_folder(recipe.settings.output_dir))
        results["before"] = evaluate(recipe, model)
    with repeatably("precise_bn") if recipe.settings.virtual_ranks else nullcontext():
        report = recalibrate(model, batches, None)

    with failing_together():
        check_caught_out_of_memory()
    output = Path(args.output)
    new = running_stats(model)
    plot = output.with_suffix(".png")
    moved = {name: distance(*new[name], *old[name]) for name in report.counts}
    with failing_together():
        if get_rank() == 0:
            write_atomically(output, partial(torch.save, {**rest, "model": model.state_dict()}))
            note_written(output)
            _plot_changes(plot, moved)
    if args.evaluate:
        results["after"] = evaluate(recipe, model)
    if get_rank() == 0:
        if results:
            path = Path(recipe.settings.output_dir, METRICS)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_metrics(str(path), int(rest.get("iteration", 0)), [results])
        _print_summary(moved, results)
        print(f"Wrote {output} from {budget} images, and the plot {plot}.")


def _drop_foreign_labels(dicts: list[dict[str, Any]], classes: int | None, *, masks: bool) -> None:
    """Make another data set's labels fit the model. They only guide the sampling of ROIs here."""
    for record in dicts:
        objects = record.setdefault("annotations", [])
        if masks:
            objects[:] = [obj for obj in objects if "segmentation" in obj]
        if classes:
            for obj in objects:
                obj["category_id"] %= classes


def _plot_changes(path: Path, moved: Mapping[str, tuple[float, float]]) -> None:
    means, variances = zip(*moved.values())
    lines = {"mean, in units of sigma": means, "variance, relative": variances}
    plot_layers(path, list(moved), {"Change of statistics": lines})
    note_written(path)


def _print_summary(moved: Mapping[str, tuple[float, float]], results: Mapping[str, Any]) -> None:
    rows = [[name, *moved[name]] for name in sorted(moved, key=lambda name: -max(moved[name]))]
    headers = ["layers that moved most", "mean (sigma)", "variance (relative)"]
    print(tabulate(rows[:_LAYERS_SHOWN], headers, "pipe", floatfmt=".3g"))
    if results:
        before = flatten_results_dict(results["before"])
        after = flatten_results_dict(results["after"])
        totals = [key for key in before if "-" not in key.rpartition("/")[2]]  # not of one class
        rows = [[key, before[key], after[key]] for key in totals]
        print(tabulate(rows, ["metric", "before", "after"], "pipe", floatfmt=".2f"))
