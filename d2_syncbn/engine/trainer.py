"""The trainer for YAML configs."""

from collections.abc import Iterable, Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase
from detectron2.evaluation import DatasetEvaluator, PascalVOCDetectionEvaluator, verify_results
from torch import nn

from ..compat import get_logger
from ..config import editable_copy
from ..core.comm.collectives import get_rank, get_world_size
from ..core.errors import Check, InputError
from ..data.catalog import with_holdout_parts
from ..data.holdout import without_part
from ..data.test_loader import build_test_loader
from ..data.train_loader import build_train_loader
from ..evaluation.build import build_evaluator
from ..evaluation.run import run_evaluation
from ..extensions import provided
from ..modeling.build import apply_sync_bn_config, build_model, inference_config
from ..recipe.yaml_config import blaming_config, yaml_checks
from .assembly import Trainer
from .hooks.precise_bn import build_precise_bn_hook

logger = get_logger(__name__)


class SyncBNTrainer(Trainer, DefaultTrainer):
    """detectron2's ``DefaultTrainer``, made of d2_syncbn's pieces. Build it on every rank.

    It runs on GPUs or CPU ranks under DDP or FSDP, resumes exactly, and saves before it stops on
    SIGTERM. Its ``build_*`` methods can be overridden as usual.
    """

    @classmethod
    def _overrides(cls, method: str) -> bool:
        return next(base for base in cls.__mro__ if method in vars(base)) is not SyncBNTrainer

    @classmethod
    def _prepare_config(cls, cfg: CfgNode, *, training: bool) -> CfgNode:
        cfg = editable_copy(cfg) if training else inference_config(cfg)
        ranks = cfg.SOLVER.VIRTUAL_RANKS or get_world_size()
        if training and cfg.SOLVER.REFERENCE_WORLD_SIZE not in (0, ranks):
            with blaming_config("the scaled config", cfg, "SOLVER.REFERENCE_WORLD_SIZE"):
                cfg = cls.auto_scale_workers(cfg, ranks)
            logger.warning(
                f"SOLVER.REFERENCE_WORLD_SIZE changed the batch to {cfg.SOLVER.IMS_PER_BATCH} "
                "images, and with it the rate, the schedule and the images that PreciseBN sees."
            )
        cfg.freeze()
        return cfg

    @classmethod
    def _config_checks(cls, cfg: CfgNode, *, training: bool) -> list[Check]:
        # A subclass with a loader of its own may not use the catalog's names at all.
        data, evaluators = (not cls._overrides(f"build_{n}") for n in ("train_loader", "evaluator"))
        return yaml_checks(cfg, training=training, data=data, evaluators=evaluators)

    @classmethod
    def _divide_data(cls, cfg: CfgNode) -> CfgNode:
        cfg = with_holdout_parts(cfg)
        cfg.freeze()
        return cfg

    @classmethod
    def _dataset_names(cls, cfg: CfgNode, use: str) -> Sequence[str]:
        return cfg.DATASETS[use.upper()]

    @classmethod
    def _convert_model(cls, cfg: CfgNode, model: nn.Module) -> nn.Module:
        return apply_sync_bn_config(cfg, model) if cls._overrides("build_model") else model

    def _build_precise_bn_hook(self) -> HookBase | None:
        return build_precise_bn_hook(self.cfg, self.model)

    def train(self) -> Any:
        """Train, and return the last evaluation's results, which only rank 0 has."""
        results = super().train()
        if self.cfg.TEST.EXPECTED_RESULTS and get_rank() == 0:
            verify_results(self.cfg, results)
        return results

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        model = build_model(cfg)
        logger.debug(f"Model:\n{model}")
        return model

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: Any) -> Any:
        """The schedule of a module given to --import, such as DeepLab's, or else detectron2's."""
        return (provided("build_lr_scheduler") or super().build_lr_scheduler)(cfg, optimizer)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable[Any]:
        return build_train_loader(cfg)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Iterable[Any]:
        return build_test_loader(cfg, dataset_name)

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        return build_evaluator(cfg, dataset_name)

    @classmethod
    def test(cls, cfg: CfgNode, model: nn.Module, evaluators: Any = None) -> dict[str, Any]:
        """Evaluate on DATASETS.TEST. The loader's padding reaches no evaluator."""
        names = cls._divide_data(cfg).DATASETS.TEST
        evaluators = [evaluators] if isinstance(evaluators, DatasetEvaluator) else evaluators
        if evaluators is not None and len(evaluators) != len(names):
            raise InputError(f"Got {len(evaluators)} evaluators for {names}. Give one for each.")
        results: dict[str, Any] = {without_part(name): {} for name in names}
        for number, name in enumerate(names):
            logger.info(f"Evaluating on {name}.")
            loader = cls.build_test_loader(cfg, name)
            try:
                evaluator = evaluators[number] if evaluators else cls.build_evaluator(cfg, name)
            except NotImplementedError:
                logger.warning(f"build_evaluator has no evaluator for {name}, so it is skipped.")
                continue
            if name != without_part(name) and isinstance(evaluator, PascalVOCDetectionEvaluator):
                raise InputError(
                    f"detectron2's VOC evaluator would score {name!r} against the entire split. "
                    "Use d2_syncbn's VOCEvaluator with DATASETS.HOLDOUT."
                )
            results[without_part(name)] = run_evaluation(model, loader, evaluator)
        return next(iter(results.values())) if len(names) == 1 else results
