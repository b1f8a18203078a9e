"""The trainer, which puts a run together from a `Recipe`."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, default_writers, hooks
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils.events import EventWriter
from detectron2.utils.logger import setup_logger
from torch import nn

from ..compat import get_logger, period_of, registered_hooks
from ..core.batch_norm.kinds import unwrap
from ..core.comm.collectives import broadcast_object, get_rank
from ..core.errors import Check, InputError
from ..evaluation.inference import keeping_modes
from ..precise_bn_hook import DistributedPreciseBN
from ..recipe import Recipe, recipe_of
from ..recipe.preflight import check_run
from ..recipe.scoring import check_scoring, evaluate
from ..recipe.yaml_checks import check_test_augmentation
from .assembly import build_step, has_own_data, join_virtual_ranks, prepare_rank
from .hooks.audit import AuditBN
from .hooks.average import AverageWeights
from .hooks.best import KeepBest
from .hooks.checkpoints import SaveCheckpoints, WriteMetrics
from .hooks.schedule import hooks_of
from .hooks.validation import ProgressPrinter, ValidationLoss
from .resumable import ResumableLoop
from .saving.checkpoint import SafeCheckpointer
from .saving.folder import RunFolder
from .saving.output_dir_guard import OutputDirGuard
from .saving.rank_state import with_rank_0_weights
from .saving.scheduler import CheckpointScheduler
from .saving.state import RunState

logger = get_logger(__name__)


class SyncBNTrainer(ResumableLoop, DefaultTrainer):
    """detectron2's ``DefaultTrainer``, made of d2_syncbn's pieces. Build it on every rank.

    It takes a YAML config or a LazyConfig, runs on GPUs or CPU ranks under DDP or FSDP,
    resumes exactly, and saves before it stops on SIGTERM. Its ``build_*`` methods can be
    overridden as usual.
    """

    run_files: ClassVar[tuple[str, ...]] = ()  # patterns of more files that belong to a run
    _imports: Sequence[str] = ()  # the modules that --import has named

    def __init__(self, cfg: Any) -> None:
        TrainerBase.__init__(self)  # DefaultTrainer's would insist on CUDA
        if not logger.parent or not logger.parent.hasHandlers():
            setup_logger(distributed_rank=get_rank())
        given = recipe_of(cfg).with_values({})
        join_virtual_ranks(given)
        recipe = given.for_training()
        is_own = partial(has_own_data, self, recipe)
        data = check_run(recipe, training=True, more=self.more_checks(recipe), has_own_data=is_own)
        given = given.with_class_counts()
        recipe = prepare_rank(recipe.with_class_counts())
        self.recipe = recipe
        self.cfg = recipe.cfg
        self.settings = recipe.settings
        self.seed = self.settings.seed
        self.max_iter = self.settings.max_iter
        self._folder = RunFolder(self.settings.output_dir)
        self._evaluation: HookBase | None = None
        proxy = weakref.proxy(self)
        with recipe.applied():
            self._step = build_step(self, recipe)
            self._trainer = self._step  # detectron2's name for it, which scripts may reassign
            self.scheduler = self.build_lr_scheduler(self.cfg, self.optimizer)
            self.checkpointer = SafeCheckpointer(
                self.model, self.settings.output_dir, trainer=proxy
            )
            self.checkpointer.while_writing = partial(_with_scored_weights, proxy)
            self.run_state = RunState(proxy, broadcast_object(data))
            self.checkpoint_scheduler = CheckpointScheduler(
                self.checkpointer, self.run_state, self.settings
            )
            self._output_dir_guard = OutputDirGuard(
                self._folder,
                self.run_state.setup,
                given=given,
                recipe=recipe,
                run_files=self.run_files,
                imports=self._imports,
            )
            self.register_hooks(self.build_hooks())

    def more_checks(self, recipe: Recipe) -> Iterable[Check]:
        """Checks whose errors are listed with those of the config."""
        return ()

    def build_hooks(self) -> list[HookBase]:
        settings = self.settings
        listed = [hooks.IterationTimer(), hooks.LRScheduler()]
        if settings.ema_decay:
            listed.append(AverageWeights(settings.ema_decay))
        self._precise_bn = self._build_precise_bn_hook()
        if self._precise_bn is not None:
            listed.append(self._precise_bn)
            if not isinstance(self._precise_bn, DistributedPreciseBN):
                listed.append(AuditBN(period_of(self._precise_bn, settings.eval_period)))
        checkpoints = SaveCheckpoints(
            self.checkpointer,
            settings.checkpoint_period,
            max_to_keep=settings.max_checkpoints or None,
            file_prefix=settings.checkpoint_prefix,
        )
        listed.append(checkpoints)
        listed += self._scoring_hooks()
        if get_rank() == 0:
            trainer = weakref.proxy(self)
            listed.append(WriteMetrics(lambda: trainer.build_writers(), settings.log_period))
        return listed

    def _scoring_hooks(self) -> list[HookBase]:
        self._evaluation = hooks.EvalHook(self.settings.eval_period, self._evaluate)
        listed = [self._evaluation]
        if self.settings.val_loss:
            listed.append(ValidationLoss(self.cfg))
        if self.settings.best_metric:
            listed.append(KeepBest(self.recipe))
        augments = self.recipe.test_augmentation
        if augments and not hasattr(self, "test_with_TTA"):  # a script with that method calls it
            check_test_augmentation(self.cfg)
            listed.append(hooks.EvalHook(0, self._evaluate_with_augmentation))
        return listed

    def build_writers(self) -> list[EventWriter]:
        printer, *files = default_writers(self.settings.output_dir, self.max_iter)
        return [ProgressPrinter(self.max_iter) if self.settings.val_loss else printer, *files]

    def _scored(self, test: Callable[[], Any]) -> Any:
        """Run ``test`` on the model that is saved, apart from what PreciseBN leaves in it."""
        buffers = self._precise_bn is None or bool(self.settings.virtual_ranks)
        with keeping_modes(self.model), with_rank_0_weights(unwrap(self.model), buffers=buffers):
            return test()

    def _evaluate(self) -> Any:
        """Hooks on all ranks can read rank 0's results, and `train` returns this rank's own."""
        self._own_results = self._scored(lambda: self.test(self.cfg, self.model))
        self._last_eval_results = broadcast_object(self._own_results)
        return self._last_eval_results

    def _evaluate_with_augmentation(self) -> Any:
        return self._scored(lambda: self.recipe.test_with_augmentation(self.model, type(self)))

    def _take_over_folder(self) -> None:
        """Make the last checks, and only then touch what an earlier run left in OUTPUT_DIR."""
        if not isinstance(self.checkpointer, SafeCheckpointer):
            raise InputError(
                f"The trainer's checkpointer was replaced by a {type(self.checkpointer).__name__}, "
                "which cannot save the run's state. Use that one only to load MODEL.WEIGHTS."
            )
        self._folder.lock()
        if not self.start_iter:
            self.recipe.check_new_run(self._step.data_loader)
        if self._evaluation in registered_hooks(self):
            with self.recipe.applied():
                check_scoring(self.recipe, self.model, type(self))
        for hook in hooks_of(self, DistributedPreciseBN):
            hook.check_setup()
        self._output_dir_guard.prepare_output_dir(self.start_iter, self.checkpointer.written)

    def train(self) -> Any:
        """Train, and return the last evaluation's results, which only rank 0 has."""
        try:
            self._take_over_folder()
            with self.recipe.applied():
                self._iterate()
        finally:
            self._folder.close()
        of_users_hook = getattr(self, "_last_eval_results", None)
        results = getattr(self, "_own_results", of_users_hook)
        if get_rank() == 0 and results is not None:
            self.recipe.verify_results(results)
        return results

    @classmethod
    def build_model(cls, cfg: Any) -> nn.Module:
        return recipe_of(cfg).build_model()

    @classmethod
    def build_optimizer(cls, cfg: Any, model: nn.Module) -> torch.optim.Optimizer:
        return recipe_of(cfg).build_optimizer(model)

    @classmethod
    def build_lr_scheduler(cls, cfg: Any, optimizer: torch.optim.Optimizer) -> Any:
        return recipe_of(cfg).build_lr_scheduler(optimizer)

    @classmethod
    def build_train_loader(cls, cfg: Any) -> Iterable[Any]:
        return recipe_of(cfg).build_train_loader()

    @classmethod
    def build_test_loader(cls, cfg: Any, dataset_name: str) -> Iterable[Any]:
        return recipe_of(cfg).build_test_loader(dataset_name)

    @classmethod
    def build_evaluator(cls, cfg: Any, dataset_name: str) -> DatasetEvaluator:
        return recipe_of(cfg).build_evaluator(dataset_name)

    @classmethod
    def test(cls, cfg: Any, model: nn.Module, evaluators: Any = None) -> dict[str, Any]:
        """Evaluate on the test sets. The loader's padding reaches no evaluator."""
        return evaluate(recipe_of(cfg), model, evaluators, cls)


def _with_scored_weights(trainer: Any) -> AbstractContextManager[Any]:
    """The context in which the model has its averaged weights, if the run keeps any."""
    averages = hooks_of(trainer, AverageWeights)
    return averages[0].applied() if averages else nullcontext()
