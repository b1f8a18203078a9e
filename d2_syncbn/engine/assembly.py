"""Putting a run together, in the same way for both kinds of config."""

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from detectron2.data import MetadataCatalog
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase, default_writers, hooks
from detectron2.utils.events import EventWriter
from detectron2.utils.logger import setup_logger
from torch import nn

from ..compat import fix_openmp_thread_count, get_logger, period_of, registered_hooks
from ..core.batch_norm.debug import debug_sync_batchnorm
from ..core.comm.collectives import failing_together, get_rank
from ..core.errors import Check, InputError
from ..core.sampling.seeds import seed_rng, shared_seed
from ..modeling.deterministic import make_deterministic, use_deterministic_kernels
from ..modeling.recompute import recompute_blocks
from ..recipe.base import Settings, as_text, with_value
from ..recipe.yaml_config import blaming_config, run_checks, settings_checks
from .hooks.checkpoints import KeepBest, SaveCheckpoints
from .hooks.precise_bn import AuditBN, DistributedPreciseBN
from .hooks.writers import WriteMetrics
from .loop import Loop
from .parallel import parallelize, use_device_of
from .saving.checkpoint import SafeCheckpointer
from .saving.folder import RunFolder
from .saving.rank_state import with_buffers_of_rank_0
from .saving.saver import Saver
from .saving.state import RunState
from .saving.weights import load_weights
from .step import Step, VirtualStep

logger = get_logger(__name__)


def seed_run(seed: int | None) -> int:
    """Settle the run's seed, and seed this rank for building the model."""
    drawn = shared_seed(seed)
    if drawn != seed:
        logger.info(f"Drew the shared seed {drawn}. Set the seed to it to repeat this run.")
    seed_rng(drawn + get_rank(), device=True)
    return drawn


class Trainer(Loop):
    """A run, built from the parts that a subclass makes of its kind of config.

    A subclass has ``DefaultTrainer``'s methods ``build_model``, ``build_optimizer``,
    ``build_lr_scheduler``, ``build_train_loader`` and ``test``, and those that are abstract here.
    """

    model, optimizer = DefaultTrainer.model, DefaultTrainer.optimizer
    data_loader = DefaultTrainer.data_loader

    def __init__(self, cfg: Any, *, _more_checks: Iterable[Check] = ()) -> None:
        TrainerBase.__init__(self)  # DefaultTrainer's would insist on CUDA
        if not logger.parent or not logger.parent.hasHandlers():
            setup_logger(distributed_rank=get_rank())
        self._given_cfg = cfg = self._prepare_config(cfg, training=True)
        run_checks([*self._all_checks(cfg, training=True), *_more_checks])
        self.settings = settings = Settings.of(cfg)
        self._folder = RunFolder(settings.output_dir)
        self._owns_folder = False
        self.seed, self.max_iter = seed_run(settings.seed), settings.max_iter
        self.cfg = cfg = self._divide_data(with_value(cfg, settings.key("seed"), self.seed))

        self._trainer = self._build_step(cfg)
        with blaming_config("the schedule", cfg, "lr_" if settings.is_lazy else "SOLVER"):
            self.scheduler = self.build_lr_scheduler(cfg, self.optimizer)
        proxy = weakref.proxy(self)
        self.checkpointer = SafeCheckpointer(self.model, settings.output_dir, trainer=proxy)
        self._state = RunState(proxy, self._class_names(cfg))
        self._saver = Saver(proxy, self._state)
        self.register_hooks(self.build_hooks())

    @classmethod
    def _prepare_config(cls, cfg: Any, *, training: bool) -> Any:
        """A copy of ``cfg`` that is complete, and fits the ranks of this job."""
        raise NotImplementedError

    @classmethod
    def _config_checks(cls, cfg: Any, *, training: bool) -> list[Check]:
        raise NotImplementedError

    @classmethod
    def _divide_data(cls, cfg: Any) -> Any:
        """``cfg`` with the names of its training and held-out parts. A LazyConfig has them."""
        return cfg

    @classmethod
    def _dataset_names(cls, cfg: Any, use: str) -> Sequence[str]:
        """The catalog names of the "train" or the "test" sets."""
        raise NotImplementedError

    @classmethod
    def _class_names(cls, cfg: Any, use: str = "train") -> Sequence[str] | None:
        names = cls._dataset_names(cfg, use)
        return MetadataCatalog.get(names[0]).get("thing_classes") if names else None

    def _build_precise_bn_hook(self) -> HookBase | None:
        raise NotImplementedError

    @classmethod
    def _all_checks(cls, cfg: Any, *, training: bool) -> list[Check]:
        shared = settings_checks(Settings.of(cfg), training=training)
        return [*shared, *cls._config_checks(cfg, training=training)]

    @classmethod
    def _build_checked_model(cls, cfg: Any, build: Any = None) -> nn.Module:
        """Build the model, with the kernels that the config asks for.

        Args:
            build: a trainer's ``build_model``, which a subclass may have made an instance method.
        """
        settings = Settings.of(cfg)
        if settings.deterministic:
            use_deterministic_kernels()
        fix_openmp_thread_count()
        if (
            settings.virtual_ranks
            and settings.device == "cpu"
            and "OMP_NUM_THREADS" not in os.environ
        ):
            torch.set_num_threads(1)  # a convolution's bits depend on it, and it on the processes
        with blaming_config("the model", cfg, "model" if settings.is_lazy else "MODEL"):
            model = cls._convert_model(cfg, (build or cls.build_model)(cfg))
        if settings.deterministic:
            make_deterministic(model)
        return model

    @classmethod
    def _convert_model(cls, cfg: Any, model: nn.Module) -> nn.Module:
        return model

    def _build_step(self, cfg: Any) -> Step:
        settings, count = self.settings, self.settings.virtual_ranks
        model = self._build_checked_model(cfg, self.build_model)
        if settings.recompute:
            recompute_blocks(model)
        if settings.sync_bn_debug and not count:  # virtual ranks always make that check
            debug_sync_batchnorm(model)
        use_device_of(model)
        wrapped = model if count else parallelize(model, settings.parallel, **(settings.ddp or {}))
        with blaming_config("the optimizer", cfg, "optimizer" if settings.is_lazy else "SOLVER"):
            optimizer = self.build_optimizer(cfg, model)
        with blaming_config("the loader", cfg, "dataloader" if settings.is_lazy else "INPUT"):
            loader = self.build_train_loader(cfg)
        parts = wrapped, loader, optimizer, settings.amp_dtype if settings.amp else None
        return VirtualStep(*parts, count) if count else Step(*parts)

    def build_hooks(self) -> list[HookBase]:
        settings = self.settings
        precise_bn = self._saver.precise_bn = self._build_precise_bn_hook()
        listed = [hooks.IterationTimer(), hooks.LRScheduler()]
        if precise_bn is not None:
            listed.append(precise_bn)
            if not isinstance(precise_bn, DistributedPreciseBN):
                listed.append(AuditBN(period_of(precise_bn, settings.eval_period)))
        listed += [
            SaveCheckpoints(
                self.checkpointer,
                settings.checkpoint_period,
                max_to_keep=settings.max_checkpoints or None,
                file_prefix=settings.checkpoint_prefix,
            ),
            hooks.EvalHook(settings.eval_period, self._evaluate),
        ]
        if settings.best_metric:
            metric, key = settings.best_metric, settings.key("best_metric")
            listed.append(KeepBest(self.checkpointer, settings.eval_period, metric, key))
        if get_rank() == 0:
            trainer = weakref.proxy(self)
            listed.append(WriteMetrics(lambda: trainer.build_writers(), settings.log_period))
        return listed

    def build_writers(self) -> list[EventWriter]:
        return default_writers(self.settings.output_dir, self.max_iter)

    def _evaluate(self) -> Any:
        """Without PreciseBN, local BN layers differ between ranks. Score those that get saved."""
        as_saved = self._saver.precise_bn is None or self.settings.virtual_ranks
        with with_buffers_of_rank_0(self._trainer.module) if as_saved else nullcontext():
            self._last_eval_results = self.test(self.cfg, self.model)
        return self._last_eval_results

    def resume_or_load(self, resume: bool = True) -> None:
        """Continue from the newest intact checkpoint in OUTPUT_DIR, or else load MODEL.WEIGHTS."""
        self.restore(self.settings.weights, resume=resume)

    def restore(self, weights: str, *, resume: bool) -> None:
        """As `resume_or_load`, with other weights than the config's."""
        path = (
            self.checkpointer.find_resume_file(self.settings.checkpoint_prefix) if resume else None
        )
        if path is None:
            load_weights(self.model, weights, self.settings.key("weights"), complete=False)
            return
        self._compare_with_saved_config()
        self._saver.resume(path)
        self.start_iter = self.iter + 1

    def _compare_with_saved_config(self) -> None:
        saved, now = self._folder.saved_config(), as_text(self._given_cfg)
        keys = [key for key in now if saved.get(key, now[key]) != now[key]]
        if lines := [f"{k}: {saved[k]} -> {now[k]}" for k in keys if k != "OUTPUT_DIR"]:
            logger.warning("\n  ".join(["The config differs from the saved run's:", *lines]))
        if "DATASETS.VOC.CLASS_NAMES" in keys:
            self._state.check_classes_of_config(saved["DATASETS.VOC.CLASS_NAMES"])

    def _take_over_folder(self, also: Sequence[str] = ()) -> str:
        """Set an earlier run aside, unless this one continues it.

        Args:
            also: patterns of more files that belong to a run.

        Returns:
            The path of the initial weights, which have moved if they were the earlier run's.
        """
        self._folder.lock()
        weights = self.settings.weights
        if self._owns_folder:
            return weights
        self._check_precise_bn_hooks()
        self._owns_folder = True
        own = [f"{saved.name}.pth" for saved in self.checkpointer.saved_directly]
        own += ["last_checkpoint"] if own else []
        if self.start_iter == 0 and (earlier := self._folder.set_aside_earlier_run(also, own)):
            moved = earlier / os.path.basename(weights)
            weights = str(moved) if moved.is_file() and not os.path.exists(weights) else weights
        self._folder.record_config(self._given_cfg)
        return weights

    def _check_precise_bn_hooks(self) -> None:
        """A run that these hooks would refuse must not move an earlier one."""
        for hook in registered_hooks(self):
            is_precise_bn = hook is self._saver.precise_bn or isinstance(hook, hooks.PreciseBN)
            if isinstance(hook, DistributedPreciseBN):
                hook._check_set_up()
            elif is_precise_bn and self.settings.virtual_ranks:
                raise InputError(
                    f"The hook {type(hook).__name__} sees processes, not virtual ranks. Use "
                    "DistributedPreciseBN."
                )

    def run(self) -> None:
        """Train to the end, as the only run in OUTPUT_DIR."""
        try:
            self._take_over_folder()
            self.iterate()
        finally:
            self._folder.unlock()

    def train(self) -> Any:
        """Train, and return the last evaluation's results, which only rank 0 has."""
        self.run()
        return getattr(self, "_last_eval_results", None)

    def save_checkpoint(self, name: str) -> None:
        """Save the run now. Every rank must call this. It returns when the file is on disk."""
        self._state.ranks.gather()
        with failing_together():
            self.checkpointer.save(name, iteration=self._state.iteration)

    def state_dict(self) -> dict[str, Any]:
        return self._state.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._state.load_state_dict(state_dict)
