"""d2-syncbn train, which is also tools/train_net.py."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import default_setup
from detectron2.evaluation import verify_results

from ..core.comm.collectives import get_rank
from ..engine.checkpoint import SafeCheckpointer
from ..engine.lazy import LazyTrainer, build_lazy_model, evaluate_lazy
from ..engine.preflight import Check, check_weights, config_checks, run_checks
from ..engine.trainer import SyncBNTrainer
from ..modeling.build import inference_config
from .common import find_config, launch_command, load_config


def run(args: argparse.Namespace) -> None:
    args.config_file = find_config(args.config_file)
    cfg = load_config(args.config_file, args.opts)
    launch_command(_main, args, cfg.MODEL.DEVICE if isinstance(cfg, CfgNode) else cfg.train.device)


def _main(args: argparse.Namespace) -> None:
    cfg = load_config(args.config_file, args.opts)
    default_setup(cfg, args)
    (_run_yaml if isinstance(cfg, CfgNode) else _run_lazy)(cfg, args)


def _weights_check(path: str, key: str, output_dir: str, args: argparse.Namespace) -> list[Check]:
    folder = Path(output_dir)
    if args.resume and ((folder / "last_checkpoint").exists() or any(folder.glob("model_*.pth"))):
        return []
    return [partial(check_weights, path, key, required=args.eval_only)]


def _run_yaml(cfg: CfgNode, args: argparse.Namespace) -> None:
    weights = _weights_check(cfg.MODEL.WEIGHTS, "MODEL.WEIGHTS", cfg.OUTPUT_DIR, args)
    run_checks([*config_checks(cfg, training=not args.eval_only), *weights])
    if not args.eval_only:
        trainer = SyncBNTrainer(cfg)
        trainer.resume_or_load(args.resume)
        trainer.train()
        return
    cfg = inference_config(cfg)
    model = SyncBNTrainer.build_model(cfg)
    SafeCheckpointer(model, cfg.OUTPUT_DIR).load_weights(cfg.MODEL.WEIGHTS, resume=args.resume)
    results = SyncBNTrainer.test(cfg, model)
    if get_rank() == 0:
        verify_results(cfg, results)


def _run_lazy(cfg: Any, args: argparse.Namespace) -> None:
    weights, output_dir = cfg.train.init_checkpoint, cfg.train.output_dir
    run_checks(_weights_check(weights, "train.init_checkpoint", output_dir, args))
    if not args.eval_only:
        trainer = LazyTrainer(cfg)
        trainer.restore(weights, resume=args.resume)
        trainer.run()
        return
    cfg.train.sync_group = None  # groups matter only in training, and may not fit these ranks
    model = build_lazy_model(cfg)
    SafeCheckpointer(model, output_dir).load_weights(weights, resume=args.resume)
    evaluate_lazy(cfg, model)
