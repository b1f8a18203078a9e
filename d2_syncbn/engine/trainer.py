"""The trainer, which puts a run together from a `Recipe`."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, default_writers, hooks
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils.events import EventWriter
from detectron2.utils.logger import setup_logger
from torch import nn

from ..compat import get_logger, period_of
from ..core.batch_norm.debug import debug_sync_batchnorm
from ..core.batch_norm.kinds import unwrap
from ..core.comm.collectives import broadcast_object, get_rank
from ..core.comm.context import USE_PROCESSES, current
from ..core.errors import Check, InputError
from ..core.sampling.seeds import seed_rng, shared_seed
from ..core.state.definition import own_state
from ..core.virtual.scheduler import build_on_ranks
from ..data.test_loader import build_test_loader
from ..data.train_loader import build_for_ranks
from ..evaluation.build import build_evaluator
from ..evaluation.run import keeping_modes
from ..modeling.recompute import recompute_blocks
from ..recipe import Recipe, recipe_of
from .hooks.average import AverageWeights
from .hooks.checkpoints import KeepBest, SaveCheckpoints, WriteMetrics
from .hooks.precise_bn import AuditBN, DistributedPreciseBN
from .hooks.schedule import hooks_of, precise_bn_hooks
from .hooks.validation import ProgressPrinter, ValidationLoss
from .loop import Loop
from .parallel import device_of, parallelize, use_device
from .saving.checkpoint import SafeCheckpointer
from .saving.folder import RunFolder, differences, software
from .saving.rank_state import changes, digests, load_own_state, with_buffers_of_rank_0
from .saving.saver import Saver
from .saving.state import RunState, check_class_order, our_entry
from .saving.weights import load_weights
from .step import Step, VirtualStep

logger = get_logger(__name__)


def with_shared_seed(recipe: Recipe) -> Recipe:
    """Settle the run's seed, and seed this rank for building the model."""
    seed = shared_seed(recipe.settings.seed)
    if seed != recipe.settings.seed:
        logger.info(f"The config has no seed, so this run uses {seed}. Set that to repeat it.")
    use_device(torch.device(recipe.settings.device))
    seed_rng(seed + (0 if recipe.settings.virtual_ranks else get_rank()), device=True)
    return recipe.changed(seed=seed)


class SyncBNTrainer(Loop, DefaultTrainer):
    """detectron2's ``DefaultTrainer``, made of d2_syncbn's pieces. Build it on every rank.

    It takes a YAML config or a LazyConfig, runs on GPUs or CPU ranks under DDP, FSDP or virtual
    ranks, resumes exactly, and saves before it stops on SIGTERM. Its ``build_*`` methods can be
    overridden as usual.
    """

    run_files: ClassVar[tuple[str, ...]] = ()  # patterns of more files that belong to a run

    def __init__(self, cfg: Any) -> None:
        TrainerBase.__init__(self)  # DefaultTrainer's would insist on CUDA
        if not logger.parent or not logger.parent.hasHandlers():
            setup_logger(distributed_rank=get_rank())
        self._given = recipe_of(cfg).with_values({})
        recipe = self._given.for_training()
        overridden = self._overridden()
        data = recipe.check(training=True, more=self.more_checks(recipe), overridden=overridden)
        self.recipe = recipe = with_shared_seed(recipe)
        self.cfg, self.settings = recipe.cfg, recipe.settings
        self.seed, self.max_iter = self.settings.seed, self.settings.max_iter
        self._folder, self._precise_bn = RunFolder(self.settings.output_dir), None
        self._warn_of_settings()
        with recipe.applied():
            self._trainer = self._step = self._build_step("build_model" in overridden)
            with recipe.building("schedule"):
                self.scheduler = self.build_lr_scheduler(self.cfg, self.optimizer)
            proxy = weakref.proxy(self)
            self.checkpointer = SafeCheckpointer(
                self.model, self.settings.output_dir, trainer=proxy
            )
            self.checkpointer.while_writing = partial(_with_scored_weights, proxy)
            self._state = RunState(proxy, broadcast_object(data))
            self._saver = Saver(proxy, self._state)
            self.register_hooks(self.build_hooks())

    @classmethod
    def _overridden(cls) -> set[str]:
        own = cls.__mro__[: cls.__mro__.index(SyncBNTrainer)]
        names = {name for base in own for name in vars(base)}
        return names | {"test_with_TTA"} if hasattr(cls, "test_with_TTA") else names

    def more_checks(self, recipe: Recipe) -> Iterable[Check]:
        """Checks whose errors are listed with those of the config."""
        return ()

    def _warn_of_settings(self) -> None:
        settings, key = self.settings, self.recipe.key
        if settings.virtual_ranks and (settings.ddp or {}).get("fp16_compression"):
            logger.warning("fp16_compression is ignored: virtual ranks never compress gradients.")
        is_timed = settings.cudnn_benchmark and not settings.deterministic
        for name in ("recompute", "virtual_ranks"):
            if is_timed and getattr(settings, name):
                logger.warning(
                    f"With {key('cudnn_benchmark')}, cuDNN picks its algorithms by their timings, "
                    f"so {key(name)} can change the result. Set {key('deterministic')} instead."
                )

    def _build_step(self, has_own_model: bool) -> Step:
        recipe, settings, count = self.recipe, self.settings, self.settings.virtual_ranks
        build = partial(recipe.complete_model, self.build_model if has_own_model else None)
        model, states = (
            _build_for_virtual_ranks(count, self.seed, build) if count else (build(), [])
        )
        logger.debug(f"Model:\n{model}")
        if settings.recompute:
            recompute_blocks(model)
        if settings.sync_bn_debug and not count:  # virtual ranks always make that check
            debug_sync_batchnorm(model)
        use_device(device_of(model))
        wrapped = model if count else parallelize(model, settings.parallel, **(settings.ddp or {}))
        with recipe.building("optimizer"):
            optimizer = self.build_optimizer(self.cfg, model)
        with recipe.building("loader"):
            loader = build_for_ranks(count, self.seed, partial(self.build_train_loader, self.cfg))
        parts = wrapped, loader, optimizer, settings.amp_dtype if settings.amp else None
        if not count:
            return Step(*parts)
        step, remaining = VirtualStep(*parts, count=count), iter(states)
        step.on_each_rank(lambda model: load_own_state(model, next(remaining, {})))
        return step

    def build_hooks(self) -> list[HookBase]:
        settings, trainer = self.settings, weakref.proxy(self)
        precise_bn = self._precise_bn = self.recipe.build_precise_bn_hook(self.model)
        needs_audit = precise_bn is not None and not isinstance(precise_bn, DistributedPreciseBN)
        test_data = " ".join(digest for what, digest in self._state.data.items() if "test" in what)
        has_own_tta = "test_with_TTA" in self._overridden()
        augments = self.recipe.get(self.recipe.key("test_augmentation")) and not has_own_tta
        listed = [
            hooks.IterationTimer(),
            hooks.LRScheduler(),
            settings.ema_decay and AverageWeights(settings.ema_decay),
            precise_bn,
            needs_audit and AuditBN(period_of(precise_bn, settings.eval_period)),
            SaveCheckpoints(
                self.checkpointer,
                settings.checkpoint_period,
                max_to_keep=settings.max_checkpoints or None,
                file_prefix=settings.checkpoint_prefix,
            ),
            hooks.EvalHook(settings.eval_period, self._evaluate),
            settings.val_loss and ValidationLoss(self.cfg),
            settings.best_metric and KeepBest(test_data),
            augments and hooks.EvalHook(0, self._evaluate_with_augmentation),
            get_rank() == 0 and WriteMetrics(lambda: trainer.build_writers(), settings.log_period),
        ]
        return [hook for hook in listed if isinstance(hook, HookBase)]

    def build_writers(self) -> list[EventWriter]:
        printer, *files = default_writers(self.settings.output_dir, self.max_iter)
        return [ProgressPrinter(self.max_iter) if self.settings.val_loss else printer, *files]

    def _scored(self, test: Callable[[], Any]) -> Any:
        """Run ``test``. Where BN buffers can differ between ranks, all use rank 0's, as saved."""
        as_saved = self._precise_bn is None or self.settings.virtual_ranks
        with (
            keeping_modes(self.model),
            with_buffers_of_rank_0(unwrap(self.model)) if as_saved else nullcontext(),
        ):
            return test()

    def _evaluate(self) -> Any:
        """Hooks on all ranks can read rank 0's results, and `train` returns this rank's own."""
        self._own_results = self._scored(lambda: self.test(self.cfg, self.model))
        self._last_eval_results = broadcast_object(self._own_results)
        return self._last_eval_results

    def _evaluate_with_augmentation(self) -> Any:
        return self._scored(lambda: self.recipe.test_with_augmentation(self.model, type(self)))

    def resume_or_load(self, resume: bool = True) -> None:
        """Continue from the newest intact checkpoint in OUTPUT_DIR, or else load MODEL.WEIGHTS."""
        self.restore(self.settings.weights, resume=resume)

    def restore(self, weights: str, *, resume: bool) -> None:
        """As `resume_or_load`, with other weights than the config's."""
        path = resume and self.checkpointer.find_resume_file(self.settings.checkpoint_prefix)
        if not path:
            rest = load_weights(self.model, weights, self.recipe.key("weights"), complete=False)
            check_class_order(
                our_entry(rest).get("class_names"), self.recipe.class_names("train"), None
            )
            return
        saved, now = self._folder.saved_record(), self._record()
        for part in ("config", "software"):
            if lines := differences(saved, now, part):
                logger.warning("\n  ".join([f"The {part} differs from the saved run's:", *lines]))
        key = "DATASETS.VOC.CLASS_NAMES"
        if (names := saved.get("config", {}).get(key)) not in (None, now["config"].get(key)):
            self._state.check_classes_of_config(names)
        self._saver.resume(path)
        self.start_iter = self.iter + 1

    def _record(self) -> dict[str, Any]:
        with self.recipe.applied():
            used = software(self.settings.device)
        return {"config": self._given.as_text(), "software": used, "data": self._state.data}

    def _take_over_folder(self) -> None:
        """Set an earlier run aside, unless this one continues it, and record this one."""
        if not isinstance(self.checkpointer, SafeCheckpointer):
            raise InputError(
                f"The trainer's checkpointer was replaced by a {type(self.checkpointer).__name__}, "
                "which cannot save the run's state. Use that one only to load MODEL.WEIGHTS."
            )
        self._folder.lock()
        for hook in precise_bn_hooks(self):  # checked before an earlier run's files are moved
            if isinstance(hook, DistributedPreciseBN):
                hook._check_set_up()
            elif self.settings.virtual_ranks:
                raise InputError(
                    f"The hook {type(hook).__name__} sees processes, not virtual ranks. Use "
                    f"DistributedPreciseBN. {USE_PROCESSES}"
                )
        own, weights = [f"{name}.pth" for name in self.checkpointer.written], self.settings.weights
        own += ["last_checkpoint"] if own else []
        if self.start_iter == 0 and (
            earlier := self._folder.set_aside_earlier_run(self.run_files, own)
        ):
            moved = earlier / os.path.basename(weights)
            weights = str(moved) if moved.is_file() and not os.path.exists(weights) else weights
        dumped = self._given.changed(weights=weights)
        self._folder.record(dumped, self._record(), replace_config=bool(self.run_files))

    def train(self) -> Any:
        """Train, and return the last evaluation's results, which only rank 0 has."""
        try:
            self._take_over_folder()
            with self.recipe.applied():
                self._iterate()
        finally:
            self._folder.unlock()
        results = getattr(self, "_own_results", getattr(self, "_last_eval_results", None))
        if get_rank() == 0 and results is not None:
            self.recipe.verify_results(results)
        return results

    run = train

    def save_checkpoint(self, name: str) -> None:
        """Save the run now. Every rank must call this. It returns when the file is on disk."""
        self._saver.save(name)

    def state_dict(self) -> dict[str, Any]:
        return self._state.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._state.load_state_dict(state_dict)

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
        return build_evaluator(cfg, dataset_name)

    @classmethod
    def test(cls, cfg: Any, model: nn.Module, evaluators: Any = None) -> dict[str, Any]:
        """Evaluate on the test sets. The loader's padding reaches no evaluator."""
        return recipe_of(cfg).test(model, evaluators, cls)


def _with_scored_weights(trainer: Any) -> AbstractContextManager[Any]:
    return next((hook.applied() for hook in hooks_of(trainer, AverageWeights)), nullcontext())


def _build_for_virtual_ranks(
    count: int, seed: int, build: Callable[[], nn.Module]
) -> tuple[nn.Module, list[dict[str, Any]]]:
    """The model, and the attributes in which each hosted rank's differs from it.

    The model is built inside the virtual world. If it asks for its rank there, each hosted rank
    builds one, and all but the first are then dropped.
    """
    first: list[nn.Module] = []

    def build_own() -> dict[str, Any]:
        seed_rng(seed, device=True)
        first.append(model := build())
        del first[1:]
        return own_state(model)[1]

    states = build_on_ranks(count, build_own, lambda _: not getattr(current.rank, "was_asked", 0))
    before = digests(states[0])
    return first[0], [changes(state, before, set()) for state in states]
