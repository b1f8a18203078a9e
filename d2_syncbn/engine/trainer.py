"""The trainer, which puts a run together from a `Recipe`."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, default_writers, hooks
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils.events import EventWriter
from detectron2.utils.file_io import PathManager
from detectron2.utils.logger import setup_logger
from torch import nn

from ..compat import get_logger, period_of, registered_hooks
from ..core.batch_norm.debug import debug_sync_batchnorm
from ..core.batch_norm.kinds import unwrap
from ..core.comm.collectives import (
    broadcast_object,
    failing_together,
    get_rank,
    get_world_size,
    on_rank_0,
)
from ..core.errors import Check, InputError
from ..core.exact.install import require_virtual_ranks, use_exact_backend
from ..core.sampling.seeds import seed_rng, shared_seed
from ..data.checks import DataCheck, note_overlaps
from ..data.classes import check_class_order
from ..data.test_loader import build_test_loader
from ..data.train_loader import build_seeded
from ..evaluation.run import keeping_modes
from ..modeling.recompute import recompute_blocks
from ..recipe import Recipe, recipe_of
from ..recipe.settings import Settings
from ..recipe.yaml_config import evaluator_for
from .hooks.audit import AuditBN
from .hooks.average import AverageWeights
from .hooks.best import KeepBest
from .hooks.checkpoints import SaveCheckpoints, WriteMetrics
from .hooks.precise_bn import DistributedPreciseBN
from .hooks.schedule import hooks_of
from .hooks.validation import ProgressPrinter, ValidationLoss
from .loop import Loop
from .parallel import device_of, parallelize, use_device
from .saving.checkpoint import SafeCheckpointer
from .saving.folder import RunFolder
from .saving.packing import unpack
from .saving.rank_state import as_on_rank_0
from .saving.saver import Saver, read_checkpoint
from .saving.state import RunState
from .saving.takeover import Takeover
from .saving.upgrade import our_entry, upgrade
from .saving.weights import load_saved_model, load_weights
from .step import Step
from .virtual_step import VirtualStep

logger = get_logger(__name__)


def join_virtual_ranks(recipe: Recipe) -> None:
    """Make the job's processes the config's virtual ranks, or ask the launcher for those."""
    count = recipe.virtual_ranks()
    if count == get_world_size():
        use_exact_backend()
    require_virtual_ranks(count)


def prepare_rank(recipe: Recipe) -> Recipe:
    """Settle the run's seed and its GPU, and seed this rank for building the model."""
    seed = shared_seed(recipe.settings.seed)
    if seed != recipe.settings.seed:
        logger.info(f"The config has no seed, so this run uses {seed}. Set that to repeat it.")
    use_device(torch.device(recipe.settings.device))
    seed_rng(seed + (0 if recipe.settings.virtual_ranks else get_rank()), device=True)
    return recipe.changed(seed=seed)


class SyncBNTrainer(Loop, DefaultTrainer):
    """detectron2's ``DefaultTrainer``, made of d2_syncbn's pieces. Build it on every rank.

    It takes a YAML config or a LazyConfig, runs on GPUs or CPU ranks under DDP or FSDP,
    resumes exactly, and saves before it stops on SIGTERM. Its ``build_*`` methods can be
    overridden as usual.
    """

    run_files: ClassVar[tuple[str, ...]] = ()  # patterns of more files that belong to a run

    def __init__(self, cfg: Any) -> None:
        TrainerBase.__init__(self)  # DefaultTrainer's would insist on CUDA
        if not logger.parent or not logger.parent.hasHandlers():
            setup_logger(distributed_rank=get_rank())
        given = recipe_of(cfg).with_values({})
        join_virtual_ranks(given)
        recipe = given.for_training()
        overridden = self._overridden()
        data = recipe.check(training=True, more=self.more_checks(recipe), overridden=overridden)
        given = given.with_class_counts()
        recipe = prepare_rank(recipe.with_class_counts())
        self.recipe = recipe
        self.cfg = recipe.cfg
        self.settings = recipe.settings
        self.seed = self.settings.seed
        self.max_iter = self.settings.max_iter
        self._folder = RunFolder(self.settings.output_dir)
        self._precise_bn = None
        self._evaluation: HookBase | None = None
        self._warn_of_settings()
        with recipe.applied():
            self._step = self._build_step(overridden)
            self._trainer = self._step  # detectron2's name for it, which scripts may reassign
            with recipe.building("schedule"):
                self.scheduler = self.build_lr_scheduler(self.cfg, self.optimizer)
            proxy = weakref.proxy(self)
            self.checkpointer = SafeCheckpointer(
                self.model, self.settings.output_dir, trainer=proxy
            )
            self.checkpointer.while_writing = partial(_with_scored_weights, proxy)
            self._state = RunState(
                self._step,
                recipe,
                broadcast_object(data),
                hooks=lambda: registered_hooks(proxy),
                scheduler=lambda: proxy.scheduler,
                runner=lambda: proxy._trainer,
            )
            self._saver = Saver(self.checkpointer, self._state, self.settings)
            self._takeover = Takeover(
                self._folder, self._state, given=given, recipe=recipe, run_files=self.run_files
            )
            self.register_hooks(self.build_hooks())

    @classmethod
    def _overridden(cls) -> set[str]:
        """The names that the user's subclasses define."""
        subclasses = cls.__mro__[: cls.__mro__.index(SyncBNTrainer)]
        names = {name for subclass in subclasses for name in vars(subclass)}
        if hasattr(cls, "test_with_TTA"):  # a mixin later in the MRO may have it
            names.add("test_with_TTA")
        return names

    def more_checks(self, recipe: Recipe) -> Iterable[Check]:
        """Checks whose errors are listed with those of the config."""
        return ()

    def _warn_of_settings(self) -> None:
        settings = self.settings
        key = self.recipe.key
        if settings.virtual_ranks and (settings.ddp or {}).get("fp16_compression"):
            logger.warning("fp16_compression is ignored: virtual ranks never compress gradients.")
        is_timed = settings.cudnn_benchmark and not settings.deterministic
        for name in ("recompute", "virtual_ranks"):
            if is_timed and getattr(settings, name):
                logger.warning(
                    f"With {key('cudnn_benchmark')}, cuDNN picks its algorithms by their timings, "
                    f"so {key(name)} can change the result. Set {key('deterministic')} instead."
                )

    def _build_step(self, overridden: set[str]) -> Step:
        recipe = self.recipe
        settings = self.settings
        own_build = self.build_model if "build_model" in overridden else None
        model = recipe.complete_model(own_build)
        _prepare_model(recipe, model)
        wrap = partial(_wrap, settings)
        wrapped = wrap(model)
        with recipe.building("optimizer"):
            optimizer = self.build_optimizer(self.cfg, model)
        loader = self._build_loader(recipe)
        amp_dtype = settings.amp_dtype if settings.amp else None
        if not settings.virtual_ranks:
            return Step(wrapped, loader, optimizer, amp_dtype)
        seed_rng(self.seed + get_rank(), device=True)  # a loop of one's own does not reseed
        return VirtualStep(wrapped, loader, optimizer, amp_dtype, seed=self.seed, wrap=wrap)

    def _build_loader(self, recipe: Recipe) -> Any:
        build = partial(self.build_train_loader, recipe.cfg)
        with recipe.building("loader"):
            return build_seeded(build, recipe.settings.seed)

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
        augments = self.recipe.get(self.recipe.key("test_augmentation"))
        if augments and "test_with_TTA" not in self._overridden():
            listed.append(hooks.EvalHook(0, self._evaluate_with_augmentation))
        return listed

    def _build_precise_bn_hook(self) -> HookBase | None:
        has_own_loader = "build_train_loader" in self._overridden()
        build = self.build_train_loader if has_own_loader else None
        return self.recipe.build_precise_bn_hook(self.model, build)

    def build_writers(self) -> list[EventWriter]:
        printer, *files = default_writers(self.settings.output_dir, self.max_iter)
        return [ProgressPrinter(self.max_iter) if self.settings.val_loss else printer, *files]

    def _scored(self, test: Callable[[], Any]) -> Any:
        """Run ``test`` on the model that is saved, apart from what PreciseBN leaves in it."""
        buffers = self._precise_bn is None or bool(self.settings.virtual_ranks)
        with keeping_modes(self.model), as_on_rank_0(unwrap(self.model), buffers=buffers):
            return test()

    def _evaluate(self) -> Any:
        """Hooks on all ranks can read rank 0's results, and `train` returns this rank's own."""
        self._own_results = self._scored(lambda: self.test(self.cfg, self.model))
        self._last_eval_results = broadcast_object(self._own_results)
        return self._last_eval_results

    def _evaluate_with_augmentation(self) -> Any:
        return self._scored(lambda: self.recipe.test_with_augmentation(self.model, type(self)))

    def resume_or_load(
        self, resume: bool = True, *, resume_from: str | None = None, trust: bool = False
    ) -> None:
        """Continue from the newest intact checkpoint in OUTPUT_DIR, or else load MODEL.WEIGHTS.

        Args:
            resume_from: continue from this checkpoint instead.
            trust: let the files run code that they hold, as a hook's pickled objects need.
        """
        self.checkpointer.trust = trust
        path = resume_from
        if resume and not path:
            path = self.checkpointer.find_resume_file(self.settings.checkpoint_prefix)
        if path:
            self._resume(str(path), trust)
            return
        key = self.recipe.key("weights")
        rest = load_weights(self.model, self.settings.weights, key, complete=False, trust=trust)
        classes = self.recipe.class_names("train")
        check_class_order(our_entry(rest).get("class_names"), classes, None)

    def _resume(self, path: str, trust: bool) -> None:
        with failing_together():
            checkpoint = read_checkpoint(PathManager.get_local_path(path), trust=trust)
        self._takeover.note_resume(path, trust=trust)
        with failing_together():
            load_saved_model(self.checkpointer.model, checkpoint, path)
        for key, part in self.checkpointer.checkpointables.items():
            if key in checkpoint:
                part.load_state_dict(checkpoint[key])
        self._saver.note_resumed(path)
        self._has_resumed = True
        self.start_iter = self.iter + 1
        logger.info(f"Resuming from {path}.")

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
                self.recipe.check_scoring(self.model, type(self))
        for hook in hooks_of(self, DistributedPreciseBN):
            hook._check_set_up()
        self._takeover.carry_out(self.start_iter, self.checkpointer.written)

    def train(self) -> Any:
        """Train, and return the last evaluation's results, which only rank 0 has."""
        try:
            self._take_over_folder()
            with self.recipe.applied():
                self._iterate()
        finally:
            self._folder.unlock()
        of_users_hook = getattr(self, "_last_eval_results", None)
        results = getattr(self, "_own_results", of_users_hook)
        if get_rank() == 0 and results is not None:
            self.recipe.verify_results(results)
        return results

    def save_checkpoint(self, name: str) -> None:
        """Save the run now. Every rank must call this. It returns when the file is on disk."""
        self._saver.save(name)

    def state_dict(self) -> dict[str, Any]:
        return self._state.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = upgrade(unpack(state_dict, "The state", trust=self.checkpointer.trust))
        is_redivided = state["d2_syncbn"]["holdout_by_name"] and self.recipe.datasets().holdout
        if is_redivided:
            self._divide_by_name()
        self._state.check_resumable(state, self.max_iter)
        self.iter = state["iteration"]
        self._trainer.iter = self.iter
        seed = state["d2_syncbn"].get("seed", self.seed)
        if is_redivided or seed != self.seed:  # its sampler may have drawn from the other seed
            with self.recipe.applied():
                self._step.data_loader = self._build_loader(self.recipe.changed(seed=seed))
            if isinstance(self._step, VirtualStep):
                self._step.loader_seed = seed
        self._state.load_state_dict(state)
        self.seed = seed

    def _divide_by_name(self) -> None:
        datasets = self.recipe.datasets()
        datasets.divide_by_name()
        self._state.holdout_by_name = True
        self._state.data = on_rank_0(DataCheck(datasets, {}, ("train", "test")).only_hash)
        on_rank_0(partial(note_overlaps, datasets))
        listed = registered_hooks(self)
        if self._precise_bn in listed and not isinstance(self.cfg, CfgNode):  # it has its loader
            place = listed.index(self._precise_bn)
            self._precise_bn = self._build_precise_bn_hook()
            self.register_hooks([self._precise_bn])
            listed[place] = listed.pop()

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
        return build_test_loader(cfg, dataset_name)

    @classmethod
    def build_evaluator(cls, cfg: Any, dataset_name: str) -> DatasetEvaluator:
        return evaluator_for(cfg, dataset_name)

    @classmethod
    def test(cls, cfg: Any, model: nn.Module, evaluators: Any = None) -> dict[str, Any]:
        """Evaluate on the test sets. The loader's padding reaches no evaluator."""
        return recipe_of(cfg).test(model, evaluators, cls)


def _prepare_model(recipe: Recipe, model: nn.Module) -> None:
    settings = recipe.settings
    logger.debug(f"Model:\n{model}")
    if settings.recompute:
        recompute_blocks(model)
    if settings.sync_bn_debug:
        debug_sync_batchnorm(model)
    use_device(device_of(model))


def _wrap(settings: Settings, model: nn.Module) -> nn.Module:
    virtual = bool(settings.virtual_ranks)
    return parallelize(model, settings.parallel, virtual=virtual, **(settings.ddp or {}))


def _with_scored_weights(trainer: Any) -> AbstractContextManager[Any]:
    """The context in which the model has its averaged weights, if the run keeps any."""
    averages = hooks_of(trainer, AverageWeights)
    return averages[0].applied() if averages else nullcontext()
