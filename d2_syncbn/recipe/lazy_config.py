"""The trainer for LazyConfig files. The fields that it reads are in docs/config.md."""

import copy
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.data import DatasetCatalog
from detectron2.engine import HookBase
from detectron2.solver import LRMultiplier
from detectron2.utils.registry import locate
from omegaconf import DictConfig
from torch import nn

from ..compat import get_logger
from ..core.comm.collectives import get_world_size
from ..core.errors import Check, InputError, some
from ..core.virtual.scheduler import call_on_virtual_ranks
from ..data.catalog import adopt
from ..data.checks import dataset_checks
from ..data.samplers import check_batch_size
from ..data.train_loader import build_train_loader
from ..engine.assembly import Trainer
from ..engine.hooks.precise_bn import has_layers_to_update, precise_bn_seed
from ..evaluation.run import run_evaluation
from ..modeling.build import make_invariant, use_our_sync_bn
from ..modeling.invariant.parts import TWINS
from .base import Settings, get_value, with_value
from .yaml_config import check_minimum

logger = get_logger(__name__)


def _target(node: DictConfig) -> Any:
    return locate(node._target_) if isinstance(node._target_, str) else node._target_


def dataset_names(cfg: DictConfig, loader: str) -> list[str]:
    """The catalog names that the "train" or "test" loader reads, as far as the config shows."""
    dataset = get_value(cfg, f"dataloader.{loader}.dataset")
    names = dataset.get("names") if isinstance(dataset, DictConfig) else None
    return [names] if isinstance(names, str) else list(names or ())


def _sync_group(cfg: DictConfig, virtual_ranks: int) -> Any:
    node = get_value(cfg, "train.sync_group")
    if node is not None and virtual_ranks:
        return call_on_virtual_ranks(virtual_ranks, lambda: instantiate(node))
    return instantiate(node)


def _check_registered(name: str) -> None:
    if name not in DatasetCatalog:
        raise InputError(
            f"The data set {name!r} is not registered. Register it in the config file. Registered: "
            f"{some(sorted(DatasetCatalog), 20)}."
        )


def _check_present(cfg: DictConfig, key: str) -> None:
    if get_value(cfg, key) is None:
        raise InputError(f"The config has no {key}. See pascal_voc_R_50_C4_24k.py for an example.")


class LazyTrainer(Trainer):
    """Makes the parts of a run by instantiating the fields of detectron2's lazy training script."""

    @classmethod
    def _prepare_config(cls, cfg: DictConfig, *, training: bool) -> DictConfig:
        for name in list(DatasetCatalog):  # any field may load a VOC set, so all get our reader
            adopt(name)
        if not training:  # sync groups may not fit the ranks of an evaluation
            return with_value(cfg, "train.sync_group", None)
        cfg = copy.deepcopy(cfg)
        for key in ("dataloader.train", "train.precise_bn.data_loader"):
            node, count = get_value(cfg, key), Settings.of(cfg).virtual_ranks
            if count and isinstance(node, DictConfig) and _target(node) is build_train_loader:
                node.virtual_ranks = count
        return cfg

    @classmethod
    def _config_checks(cls, cfg: DictConfig, *, training: bool) -> list[Check]:
        needed = ["model", *(("dataloader.train", "optimizer", "lr_multiplier") * training)]
        checks: list[Check] = [partial(_check_present, cfg, key) for key in needed]
        for key in ("dataloader.train.num_workers", "dataloader.test.num_workers"):
            checks.append(partial(check_minimum, get_value(cfg, key) or 0, 0, key))
        key = "dataloader.train.total_batch_size"
        ranks = Settings.of(cfg).virtual_ranks or get_world_size()
        if training and (size := get_value(cfg, key)) is not None:
            checks.append(partial(check_batch_size, size, ranks, key))
        keys = ("model.roi_heads.num_classes", "model.num_classes")
        counts = ((key, count) for key in keys if (count := get_value(cfg, key)) is not None)
        return checks + dataset_checks(
            dataset_names(cfg, "train") if training else (),
            dataset_names(cfg, "test") if get_value(cfg, "dataloader.evaluator") else (),
            prepare=_check_registered,
            class_count=next(counts, None),
        )

    @classmethod
    def _dataset_names(cls, cfg: DictConfig, use: str) -> Sequence[str]:
        return dataset_names(cfg, use)

    @classmethod
    def build_model(cls, cfg: DictConfig) -> nn.Module:
        """Build the model of a LazyConfig and convert its synced layers."""
        cfg, settings = copy.deepcopy(cfg), Settings.of(cfg)
        parts = (cfg.model, cfg.model.get("proposal_generator"), cfg.model.get("roi_heads"))
        for node in parts if settings.rank_invariant else ():
            if node is not None:
                node._target_ = TWINS.get(_target(node), node._target_)
        model = instantiate(cfg.model).to(settings.device)
        if settings.sync_bn:
            model = use_our_sync_bn(model, _sync_group(cfg, settings.virtual_ranks))
        if settings.rank_invariant:
            make_invariant(model)
        logger.debug(f"Model:\n{model}")
        return model

    @classmethod
    def build_optimizer(cls, cfg: DictConfig, model: nn.Module) -> torch.optim.Optimizer:
        cfg = copy.deepcopy(cfg)
        cfg.optimizer.params.model = model
        return instantiate(cfg.optimizer)

    @classmethod
    def build_lr_scheduler(cls, cfg: DictConfig, optimizer: torch.optim.Optimizer) -> Any:
        return LRMultiplier(optimizer, instantiate(cfg.lr_multiplier), cfg.train.max_iter)

    @classmethod
    def build_train_loader(cls, cfg: DictConfig) -> Iterable[Any]:
        return instantiate(cfg.dataloader.train)

    def _build_precise_bn_hook(self) -> HookBase | None:
        # A loader that refers to train.seed gets a stream of its own.
        cfg = with_value(self.cfg, "train.seed", precise_bn_seed(self.seed))
        node = get_value(cfg, "train.precise_bn")
        if node is None or not has_layers_to_update(self.model):
            return None
        node.model = self.model
        return instantiate(node)

    @classmethod
    def test(cls, cfg: DictConfig, model: nn.Module) -> dict[str, Any]:
        if get_value(cfg, "dataloader.evaluator") is None:
            return {}
        loader, evaluator = (instantiate(cfg.dataloader[part]) for part in ("test", "evaluator"))
        return run_evaluation(model, loader, evaluator)
