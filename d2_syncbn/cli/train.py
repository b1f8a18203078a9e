"""d2-syncbn train, which is also tools/train_net.py."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, LazyConfig
from detectron2.evaluation import verify_results
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils.collect_env import collect_env_info
from detectron2.utils.events import EventStorage, JSONWriter
from detectron2.utils.file_io import PathManager

from ..compat import get_logger
from ..core.comm.collectives import broadcast_object, failing_together, get_rank
from ..core.errors import Check, InputError
from ..engine.assembly import Trainer
from ..engine.saving.checkpoint import SafeCheckpointer, checkpoints_in
from ..engine.saving.folder import is_local, new_subfolder
from ..engine.saving.state import check_class_order, saved_class_names
from ..engine.saving.weights import check_weights, load_weights
from ..engine.trainer import SyncBNTrainer
from ..recipe.base import Settings, get_value, with_value
from ..recipe.lazy_config import LazyTrainer
from ..recipe.yaml_config import run_checks
from .common import find_config, launch_command, load_config
from .logs import RunLog
from .summary import PLOT, log_overview, log_summary

logger = get_logger(__name__)

_OWN_FILES = ("config.yaml", "config.yaml.pkl", "log.txt", "log.txt.rank*", PLOT)


def trainer_class(cfg: Any) -> type[Trainer]:
    return SyncBNTrainer if isinstance(cfg, CfgNode) else LazyTrainer


def run(args: argparse.Namespace) -> None:
    args.config_file = find_config(args.config_file)
    launch_command(_main, args, Settings.of(load_config(args.config_file, args.opts)).device)


def _main(args: argparse.Namespace) -> None:
    log = RunLog()
    (_evaluate if args.eval_only else _train)(load_config(args.config_file, args.opts), args, log)


def _train(cfg: Any, args: argparse.Namespace, log: RunLog) -> None:
    settings = Settings.of(cfg)
    torch.backends.cudnn.benchmark = settings.cudnn_benchmark
    trainer = trainer_class(cfg)(cfg, _more_checks=_weights_checks(settings, args))
    trainer.resume_or_load(args.resume)
    weights = trainer._take_over_folder(_OWN_FILES)
    _record(with_value(cfg, settings.key("weights"), weights), args, log)
    log_overview(trainer)
    trainer.train()
    if get_rank() == 0 and is_local(settings.output_dir):
        log_summary(trainer)


def _evaluate(cfg: Any, args: argparse.Namespace, log: RunLog) -> None:
    kind, settings = trainer_class(cfg), Settings.of(cfg)
    given, cfg = cfg, kind._prepare_config(cfg, training=False)
    checks = kind._all_checks(cfg, training=False) + _weights_checks(settings, args)
    run_checks([*checks, partial(check_test_set, cfg, "--eval-only")])
    model = kind._build_checked_model(cfg)
    finder = SafeCheckpointer(model, settings.output_dir)
    newest = args.resume and finder.find_resume_file(settings.checkpoint_prefix)
    weights = newest or settings.weights
    rest = load_weights(model, weights, settings.key("weights"), complete=True)
    check_class_order(saved_class_names(rest), kind._class_names(cfg, "test"), "Cannot evaluate")

    folder = evaluation_folder(settings.output_dir)
    cfg, given = (with_value(c, settings.key("output_dir"), folder) for c in (cfg, given))
    _record(with_value(given, settings.key("weights"), weights), args, log)
    results = kind.test(cfg, model)
    if get_rank() == 0 and folder:
        with EventStorage(int(rest.get("iteration", 0))) as storage:
            storage.put_scalars(**flatten_results_dict(results), smoothing_hint=False)
            writer = JSONWriter(os.path.join(folder, "metrics.json"))
            writer.write()
            writer.close()
        logger.info(f"The metrics are in {os.path.join(folder, 'metrics.json')}.")
    if get_rank() == 0 and not settings.is_lazy:
        verify_results(cfg, results)


def check_test_set(cfg: Any, flag: str) -> None:
    key = "DATASETS.TEST" if isinstance(cfg, CfgNode) else "dataloader.evaluator"
    if not get_value(cfg, key):
        raise InputError(f"{key} is empty, so {flag} has nothing to evaluate. Name a test set.")


def _weights_checks(settings: Settings, args: argparse.Namespace) -> list[Check]:
    """A run that has a checkpoint to resume from does not need its initial weights."""
    folder = Path(settings.output_dir)
    if args.resume and (
        not is_local(settings.output_dir)
        or os.path.exists(folder / "last_checkpoint")
        or checkpoints_in(folder, settings.checkpoint_prefix)
    ):
        return []
    key = settings.key("weights")
    return [partial(check_weights, settings.weights, key, required=args.eval_only)]


def evaluation_folder(folder: str) -> str:
    """OUTPUT_DIR, or a new subfolder of it if an evaluation would replace anything there."""
    used = (*_OWN_FILES, "metrics.json", "inference", "last_checkpoint", ".lock")
    with failing_together():
        if get_rank() == 0 and is_local(folder) and any(Path(folder, n).exists() for n in used):
            folder = str(new_subfolder(Path(folder), "eval"))
    return broadcast_object(folder, 0)


def _record(cfg: Any, args: argparse.Namespace, log: RunLog) -> None:
    """Start log.txt and write config.yaml. Until now, the run has written nothing."""
    folder = Settings.of(cfg).output_dir
    if not folder:
        return
    with failing_together():
        log.write_to(folder)
        logger.debug(f"Arguments: {args}\nEnvironment:\n{collect_env_info()}")
        path = os.path.join(folder, "config.yaml")
        if get_rank() == 0 and isinstance(cfg, CfgNode):
            with PathManager.open(path, "w") as file:
                file.write(cfg.dump())
        elif get_rank() == 0:
            LazyConfig.save(cfg, path)
        logger.debug(f"Config:\n{cfg.dump() if isinstance(cfg, CfgNode) else cfg}")
