"""d2-syncbn train, which is also tools/train_net.py."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils.collect_env import collect_env_info
from detectron2.utils.events import EventStorage, JSONWriter

from ..compat import get_logger
from ..core.comm.collectives import failing_together, get_rank, on_rank_0
from ..core.errors import Check, InputError
from ..data.checks import note_overlaps
from ..engine.hooks.validation import ValidationLoss
from ..engine.saving.checkpoint import SafeCheckpointer
from ..engine.saving.folder import METRICS, new_subfolder
from ..engine.saving.search import LAST_CHECKPOINT, list_checkpoints
from ..engine.saving.weights import check_weights
from ..engine.trainer import SyncBNTrainer
from ..migration.holdout import restore_holdout
from ..recipe import Recipe
from ..recipe.preflight import check_run
from ..recipe.scoring import evaluate
from ..recipe.settings import is_local
from .common import Job, load_trained
from .logs import CommandLog
from .summary import PLOT, log_overview, log_summary

logger = get_logger(__name__)

_OWN_FILES = ("config.yaml", "config.yaml.pkl", "log.txt", "log.txt.rank*", PLOT)


def run(args: argparse.Namespace) -> None:
    job = Job(args)
    if args.eval_only:  # the scores do not depend on the number of ranks
        job.launch(_evaluate)
    else:
        job.launch(_train, job.recipe.virtual_ranks())


class _Trainer(SyncBNTrainer):
    """Also checks the initial weights, and starts log.txt once the folder is the run's."""

    run_files = _OWN_FILES

    def __init__(self, job: Job) -> None:
        self._args = job.args
        self._imports = job.args.imports
        self._log = CommandLog()
        super().__init__(job.recipe.cfg)

    def more_checks(self, recipe: Recipe) -> list[Check]:
        return [*_weights_checks(recipe, self._args), partial(_check_best_metric, recipe)]

    def before_train(self) -> None:
        _start_log(self._log, self.recipe, self._args)
        log_overview(self)
        super().before_train()


def _train(job: Job) -> None:
    trainer = _Trainer(job)
    args = job.args
    trainer.resume_or_load(args.resume, resume_from=args.resume_from, trust=args.trust)
    trainer.train()
    if get_rank() == 0 and is_local(trainer.settings.output_dir):
        log_summary(trainer)


def _evaluate(job: Job) -> None:
    log = CommandLog()
    args = job.args
    recipe = job.recipe.for_inference()
    settings = recipe.settings
    has_sets = partial(check_test_set, recipe, "--eval-only")
    check_run(recipe, training=False, more=[*_weights_checks(recipe, args), has_sets])
    validation = ValidationLoss(recipe.cfg) if settings.val_loss else None
    finder = SafeCheckpointer(None, settings.output_dir)
    weights = args.resume_from
    if args.resume and not weights:
        weights = finder.find_resume_file(settings.checkpoint_prefix, to_resume=False)
    weights = weights or settings.weights
    with recipe.applied():
        model, rest = load_trained(
            recipe, weights, recipe.key("weights"), trust=args.trust, for_test_sets=True
        )
        restore_holdout(recipe.datasets(), rest)
        on_rank_0(partial(note_overlaps, recipe.datasets()))
        folder = evaluation_folder(settings.output_dir)
        recipe = recipe.changed(output_dir=folder)
        _start_log(log, recipe, args)
        if folder:
            dumped = job.recipe.with_class_counts().changed(output_dir=folder, weights=weights)
            on_rank_0(partial(dumped.save, os.path.join(folder, "config.yaml")))
        results = {**evaluate(recipe, model), **recipe.test_with_augmentation(model)}
        losses = validation.measure(model) if validation else {}
    if get_rank() == 0 and folder:
        iteration = int(rest.get("iteration", 0))
        write_metrics(os.path.join(folder, METRICS), iteration, [results, losses])
    if get_rank() == 0:
        recipe.verify_results(results)


def write_metrics(path: str, iteration: int, parts: list[dict[str, Any]]) -> None:
    with EventStorage(iteration) as storage:
        for part in parts:
            storage.put_scalars(**flatten_results_dict(part), smoothing_hint=False)
        writer = JSONWriter(path)
        writer.write()
        writer.close()
    logger.info(f"The metrics are in {path}.")


def _check_best_metric(recipe: Recipe) -> None:
    """Refuse a validation loss as the best metric if the run would never log it."""
    metric = recipe.settings.best_metric
    if "/val/" in f"/{metric}" and "loss" in metric and not recipe.settings.val_loss:
        raise InputError(
            f"{recipe.key('best_metric')} is {metric!r}, which is logged only with "
            f"{recipe.key('val_loss')}. Set that to True."
        )


def check_test_set(recipe: Recipe, flag: str) -> None:
    key = recipe.key("evaluation")
    if not recipe.get(key):
        raise InputError(f"{key} is empty, so {flag} has nothing to evaluate. Name a test set.")


def _weights_checks(recipe: Recipe, args: argparse.Namespace) -> list[Check]:
    """A run that has a checkpoint to resume from does not need its initial weights."""
    settings = recipe.settings
    folder = Path(recipe.settings.output_dir)
    if args.resume_from is not None:
        return [partial(_check_resume_file, args.resume_from)]
    if args.resume and (
        not is_local(settings.output_dir)
        or os.path.exists(folder / LAST_CHECKPOINT)
        or list_checkpoints(folder, settings.checkpoint_prefix)
    ):
        return []
    return [
        partial(check_weights, settings.weights, recipe.key("weights"), required=args.eval_only)
    ]


def _check_resume_file(path: str) -> None:
    if "://" not in path and not os.path.isfile(path):
        raise InputError(f"--resume-from is {path!r}, which is not a file. Give a checkpoint.")


def evaluation_folder(folder: str) -> str:
    """OUTPUT_DIR, or a new subfolder of it if an evaluation would replace anything there."""
    used = (*_OWN_FILES, METRICS, "inference", LAST_CHECKPOINT, ".lock")

    def choose() -> str:
        is_used = is_local(folder) and any(Path(folder, name).exists() for name in used)
        return str(new_subfolder(Path(folder), "eval")) if is_used else folder

    return on_rank_0(choose)


def _start_log(log: CommandLog, recipe: Recipe, args: argparse.Namespace) -> None:
    with failing_together():
        folder = recipe.settings.output_dir
        if folder:
            log.write_to(folder)
            config = "\n".join(f"  {key}: {value}" for key, value in recipe.as_text().items())
            logger.debug(
                f"Arguments: {args}\nEnvironment:\n{collect_env_info()}\nConfig:\n{config}"
            )
