"""The trainer for YAML configs."""

from collections.abc import Iterable
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase
from detectron2.evaluation import DatasetEvaluator, verify_results
from detectron2.utils.logger import setup_logger
from torch import nn

from ..compat import get_logger
from ..config import editable_copy
from ..core.batch_norm.debug import debug_sync_batchnorm
from ..core.batch_norm.kinds import live_bn_layers
from ..core.comm.collectives import get_rank, get_world_size
from ..core.errors import InputError
from ..core.sampling.seeds import preserved_rng
from ..data.test_loader import build_test_loader
from ..data.train_loader import build_train_loader
from ..evaluation.build import build_evaluator
from ..evaluation.run import run_evaluation
from ..modeling.build import apply_sync_bn_config, build_model
from .hooks.precise_bn import (
    DistributedPreciseBN,
    PreciseBN,
    build_precise_bn_hook,
    hook_entry,
    precise_bn_config,
)
from .loop import Loop, seed_run
from .parallel import parallelize
from .preflight import config_checks, run_checks
from .step import Step

logger = get_logger(__name__)


class SyncBNTrainer(Loop, DefaultTrainer):
    """detectron2's ``DefaultTrainer``, made of d2_syncbn's pieces. Build it on every rank.

    It runs on GPUs or CPU ranks under DDP or FSDP, resumes exactly, and saves before it stops on
    SIGTERM. Its ``build_*`` methods can be overridden as usual.
    """

    def __init__(self, cfg: CfgNode) -> None:
        TrainerBase.__init__(self)  # DefaultTrainer's would insist on CUDA
        if not logger.parent or not logger.parent.hasHandlers():
            setup_logger(distributed_rank=get_rank())
        cfg = editable_copy(self.auto_scale_workers(cfg, get_world_size()))
        # A subclass with a loader of its own may not use the catalog's names at all.
        data, evaluators = (
            not self._overrides(f"build_{n}") for n in ("train_loader", "evaluator")
        )
        run_checks(config_checks(cfg, data=data, evaluators=evaluators))
        cfg.SEED = seed_run(cfg.SEED)
        cfg.freeze()
        self.cfg = cfg

        model = self.build_model(cfg)
        if self._overrides("build_model"):
            model = apply_sync_bn_config(cfg, model)
        if cfg.MODEL.SYNC_BN.DEBUG:
            debug_sync_batchnorm(model)
        parallel = parallelize(model, cfg.SOLVER.PARALLEL)
        optimizer = self.build_optimizer(cfg, model)
        amp_dtype = cfg.SOLVER.AMP.DTYPE if cfg.SOLVER.AMP.ENABLED else None
        step = Step(parallel, self.build_train_loader(cfg), optimizer, amp_dtype)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.set_up(step, seed=cfg.SEED, max_iter=cfg.SOLVER.MAX_ITER, output_dir=cfg.OUTPUT_DIR)
        self.register_hooks(self.build_hooks())

    @classmethod
    def _overrides(cls, method: str) -> bool:
        return next(base for base in cls.__mro__ if method in vars(base)) is not SyncBNTrainer

    def resume_or_load(self, resume: bool = True) -> None:
        """Continue from the newest whole checkpoint in OUTPUT_DIR, or else load MODEL.WEIGHTS."""
        self.restore(self.cfg.MODEL.WEIGHTS, resume=resume)

    def train(self) -> Any:
        """Train, and return the last evaluation's results, which only rank 0 has."""
        self.run()
        results = getattr(self, "_last_eval_results", None)
        if self.cfg.TEST.EXPECTED_RESULTS and get_rank() == 0:
            verify_results(self.cfg, results)
        return results

    def build_hooks(self) -> list[HookBase]:
        return self.standard_hooks(
            self._build_precise_bn_hook(),
            lambda: self.test(self.cfg, self.model),
            self.build_writers,
            eval_period=self.cfg.TEST.EVAL_PERIOD,
            log_period=20,
            period=self.cfg.SOLVER.CHECKPOINT_PERIOD,
        )

    def _build_precise_bn_hook(self) -> HookBase | None:
        cfg, loader = self.cfg, None
        if not cfg.TEST.PRECISE_BN.ENABLED or not live_bn_layers(self.model):
            return None
        if hook_entry(cfg) in (DistributedPreciseBN, PreciseBN):  # these take a subclass's loader
            with preserved_rng():
                loader = self.build_train_loader(precise_bn_config(cfg))
        return build_precise_bn_hook(cfg, self.model, data_loader=loader)

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        model = build_model(cfg)
        logger.info(f"Model:\n{model}")
        return model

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
        names = cfg.DATASETS.TEST
        evaluators = [evaluators] if isinstance(evaluators, DatasetEvaluator) else evaluators
        if evaluators is not None and len(evaluators) != len(names):
            raise InputError(f"Got {len(evaluators)} evaluators for {names}. Give one for each.")
        results: dict[str, Any] = {name: {} for name in names}
        for number, name in enumerate(names):
            logger.info(f"Evaluating on {name}.")
            loader = cls.build_test_loader(cfg, name)
            try:
                evaluator = evaluators[number] if evaluators else cls.build_evaluator(cfg, name)
            except NotImplementedError:
                logger.warning(f"build_evaluator has no evaluator for {name}, so it is skipped.")
                continue
            results[name] = run_evaluation(model, loader, evaluator)
        return results[names[0]] if len(names) == 1 else results
