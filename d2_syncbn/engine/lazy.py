"""The trainer for LazyConfig files. The fields that it reads are in docs/config.md."""

import copy
from typing import Any

from detectron2.config import instantiate
from detectron2.data import DatasetCatalog
from detectron2.engine import default_writers
from detectron2.solver import LRMultiplier
from detectron2.utils.registry import locate
from omegaconf import DictConfig, OmegaConf, open_dict
from torch import nn

from ..data.catalog import adopt
from ..data.test_loader import build_test_loader
from ..evaluation.run import run_evaluation
from ..modeling.build import make_invariant, use_our_sync_bn
from ..modeling.invariant.parts import TWINS
from .hooks.precise_bn import precise_bn_seed
from .loop import Loop, seed_run
from .parallel import parallelize
from .step import Step


def _option(cfg: DictConfig, key: str, default: Any) -> Any:
    return OmegaConf.select(cfg, f"train.{key}", default=default)


def _target(node: DictConfig) -> Any:
    return locate(node._target_) if isinstance(node._target_, str) else node._target_


def build_lazy_model(cfg: DictConfig) -> nn.Module:
    """Also gives detectron2's VOC sets to our reader, since any part may load them."""
    for name in list(DatasetCatalog):
        adopt(name)
    cfg = copy.deepcopy(cfg)
    invariant = _option(cfg, "rank_invariant", False)
    if invariant:
        for node in (cfg.model, cfg.model.get("proposal_generator"), cfg.model.get("roi_heads")):
            if node is not None:
                node._target_ = TWINS.get(_target(node), node._target_)
    model = instantiate(cfg.model).to(cfg.train.device)
    if _option(cfg, "sync_bn", True):
        model = use_our_sync_bn(model, instantiate(_option(cfg, "sync_group", None)))
    if invariant:
        make_invariant(model)
    return model


def evaluate_lazy(cfg: DictConfig, model: nn.Module) -> dict[str, Any]:
    if cfg.dataloader.get("evaluator") is None:
        return {}
    loader = copy.deepcopy(cfg).dataloader.test
    if _option(cfg, "parallel", "DDP") == "FSDP" and _target(loader) is build_test_loader:
        loader.pad = True
    return run_evaluation(model, instantiate(loader), instantiate(cfg.dataloader.evaluator))


class LazyTrainer(Loop):
    def __init__(self, cfg: DictConfig) -> None:
        super().__init__()
        cfg = copy.deepcopy(cfg)
        train = cfg.train
        with open_dict(train):
            train.seed = seed_run(_option(cfg, "seed", -1))
        model = build_lazy_model(cfg)
        parallel = parallelize(model, _option(cfg, "parallel", "DDP"), **_option(cfg, "ddp", {}))

        hook_cfg = copy.deepcopy(cfg)  # before the model goes into cfg
        cfg.optimizer.params.model = model
        self.optimizer = instantiate(cfg.optimizer)
        self.scheduler = LRMultiplier(
            self.optimizer, instantiate(cfg.lr_multiplier), train.max_iter
        )
        amp_dtype = (
            _option(cfg, "amp.dtype", "auto") if _option(cfg, "amp.enabled", False) else None
        )
        step = Step(parallel, instantiate(cfg.dataloader.train), self.optimizer, amp_dtype)
        self.model = parallel
        self.set_up(step, seed=train.seed, max_iter=train.max_iter, output_dir=train.output_dir)

        eval_cfg = copy.deepcopy(hook_cfg)
        hook_cfg.train.seed = precise_bn_seed(train.seed)  # for a loader that refers to it
        if (precise_bn := _option(hook_cfg, "precise_bn", None)) is not None:
            precise_bn.model = parallel
        self.register_hooks(
            self.standard_hooks(
                instantiate(precise_bn),
                lambda: evaluate_lazy(eval_cfg, parallel),
                lambda: default_writers(train.output_dir, train.max_iter),
                eval_period=train.eval_period,
                log_period=train.log_period,
                **train.checkpointer,
            )
        )
