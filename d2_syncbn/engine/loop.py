"""The training loop behind both kinds of config: exact resume, clean stops and no false results."""

import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from detectron2.engine import HookBase, TrainerBase, hooks
from detectron2.solver import LRMultiplier
from detectron2.utils.events import EventStorage, EventWriter

from ..compat import get_logger, saved_step_state
from ..core.batch_norm.kinds import live_bn_layers, unwrap
from ..core.comm.collectives import (
    all_gather_objects,
    failing_together,
    get_rank,
    get_world_size,
)
from ..core.errors import InputError, check_version
from ..core.sampling.seeds import derive_seed, seed_rng, shared_seed
from ..data.train_loader import TrainLoader
from ..launcher.failure import Preempted
from ..launcher.stop import StopRequest
from .checkpoint import SafeCheckpointer
from .hooks.standard import AuditBN, SaveBeforeLongPass, SaveCheckpoints
from .step import Step

logger = get_logger(__name__)

_STATE_VERSION = 1
_UNFINISHED = "model_unfinished"
# A checkpoint can be saved with work of its iteration pending: that of the hooks after this one.
_RESUME_AFTER = {"long_pass": SaveBeforeLongPass, "evaluation": SaveCheckpoints}


def seed_run(seed: int | None) -> int:
    """Settle the run's seed, and seed this rank for building the model."""
    drawn = shared_seed(seed)
    if drawn != seed:
        logger.info(f"Drew the shared seed {drawn}. Set the seed to it to repeat this run.")
    seed_rng(drawn + get_rank(), device=True)
    return drawn


class Loop(TrainerBase):
    """Each step reseeds the global generators from (seed, iteration, rank). So a checkpoint needs
    no generator state, and no hook can change the model's random sampling."""

    scheduler: Any
    iter: int

    def set_up(self, step: Step, *, seed: int, max_iter: int, output_dir: str) -> None:
        self._trainer, self.seed, self.max_iter = step, seed, max_iter
        self.checkpointer = SafeCheckpointer(step.model, output_dir, trainer=weakref.proxy(self))
        self._stop = StopRequest()
        self._pending: str | None = None  # a key of _RESUME_AFTER
        self._loss_normalizers: list[Any] = []
        self._resumed_from: str | None = None

    def standard_hooks(
        self,
        precise_bn: HookBase | None,
        evaluate: Callable[[], Any],
        build_writers: Callable[[], list[EventWriter]],
        *,
        eval_period: int,
        log_period: int,
        **checkpoint_options: Any,
    ) -> list[HookBase]:
        def evaluate_and_keep() -> Any:
            if precise_bn is None and get_world_size() > 1:
                self._share_running_stats()
            self._last_eval_results = evaluate()
            return self._last_eval_results

        period = None if precise_bn is None else getattr(precise_bn, "_period", eval_period)
        return [
            hooks.IterationTimer(),
            hooks.LRScheduler(),
            SaveBeforeLongPass(period, eval_period),
            *([] if period is None else [precise_bn, AuditBN(period)]),
            SaveCheckpoints(self.checkpointer, eval_period, **checkpoint_options),
            hooks.EvalHook(eval_period, evaluate_and_keep),
            *([hooks.PeriodicWriter(build_writers(), log_period)] if get_rank() == 0 else []),
        ]

    def _share_running_stats(self) -> None:
        """Local BN keeps running averages per rank. Evaluate those that get saved, rank 0's."""
        for layer in live_bn_layers(self._trainer.model).values():
            for buffer in layer.buffers():
                dist.broadcast(buffer, 0)

    def run(self) -> None:
        """Train to the end. After an error, no hook but the writers gets ``after_train``."""
        logger.info(f"Starting training from iteration {self.start_iter}")
        self.iter = self.start_iter - (self._pending is not None)
        with EventStorage(self.iter) as self.storage, self._stop.listening():
            try:
                self.before_train()
                self._finish_resumed_step()
                for self.iter in range(self.start_iter, self.max_iter):  # noqa: B020
                    self._reseed("step")
                    self.before_step()
                    self.run_step()
                    self._reseed("hooks")
                    self.after_step()
                    self._stop_if_asked()
            except BaseException as error:
                if isinstance(error, Exception):
                    logger.exception("Exception during training:")  # for this rank's log file
                for hook in self._hooks:
                    if isinstance(hook, hooks.PeriodicWriter):
                        with suppress(Exception):  # the first error is the one to show
                            hook.after_train()
                raise
            self.iter = max(self.start_iter, self.max_iter)
            self._stop.set_all_saved(True)
            self.after_train()

    def run_step(self) -> None:
        self._trainer.iter = self.iter
        self._trainer.run_step()

    def _reseed(self, purpose: str) -> None:
        seed_rng(derive_seed(self.seed, purpose, self.iter, get_rank()), device=True)

    def _finish_resumed_step(self) -> None:
        if self._pending is not None:
            kind, self._pending = _RESUME_AFTER[self._pending], None
            self._stop.set_all_saved(True)
            self._reseed("hooks")
            saver = [isinstance(hook, kind) for hook in self._hooks]
            for hook in self._hooks[saver.index(True) + 1 :] if any(saver) else []:
                hook.after_step()
            self._stop.set_all_saved(False)
        elif self.start_iter == self.max_iter and not str(self._resumed_from).endswith(
            "_final.pth"
        ):
            self.iter -= 1  # the run was killed between its last two checkpoints
            for hook in self._hooks:
                if isinstance(hook, SaveCheckpoints):
                    hook.save_final()

    def _stop_if_asked(self) -> None:
        self._stop.set_all_saved(False)
        if self.iter + 1 < self.max_iter and self._stop.agreed():
            name = f"model_{self.iter:07d}"
            self.save_checkpoint(name)
            raise Preempted(f"Stopped by a signal, and saved {name}.pth. Continue with --resume.")

    def save_checkpoint(self, name: str, *, pending: str | None = None) -> None:
        """Every rank must call this. It returns when the file is on disk."""
        # detectron2's dense detectors keep this moving average per rank, outside their buffers.
        normalizer = getattr(unwrap(self._trainer.model), "loss_normalizer", None)
        self._loss_normalizers = all_gather_objects(normalizer and float(normalizer))
        self._pending = pending
        with failing_together():
            self.checkpointer.save(name, iteration=self.iter)
            if name != _UNFINISHED:
                self.remove_checkpoint(_UNFINISHED)
        self._pending = None

    def save_unfinished_step(self) -> None:
        self.save_checkpoint(_UNFINISHED, pending="long_pass")
        self._stop.set_all_saved(True)
        self._reseed("hooks")

    def remove_checkpoint(self, name: str) -> None:
        path = os.path.join(self.checkpointer.save_dir, f"{name}.pth")
        if self.checkpointer.save_to_disk and self.checkpointer.path_manager.exists(path):
            self.checkpointer.path_manager.rm(path)

    def restore(self, weights: str, *, resume: bool) -> None:
        """With ``resume``, continue from the newest whole checkpoint if there is one."""
        self._resumed_from = self.checkpointer.find_resume_file() if resume else None
        if self._resumed_from is None:
            self.checkpointer.load(weights, checkpointables=[])
            return
        self.iter = -1
        self.checkpointer.load(self._resumed_from)
        if self.iter < 0:
            raise InputError(
                f"{self._resumed_from} holds no training state. To start from its weights, give "
                "it as MODEL.WEIGHTS and leave out --resume."
            )
        self.start_iter = self.iter + 1

    def state_dict(self) -> dict[str, Any]:
        ours = {
            "version": _STATE_VERSION,
            "seed": self.seed,
            "world_size": get_world_size(),
            "pending": self._pending,
            "loss_normalizers": self._loss_normalizers,
        }
        if hasattr(self._trainer.data_loader, "state_dict"):
            ours["data_loader"] = self._trainer.data_loader.state_dict()
        step = self._trainer.state_dict()
        return {**TrainerBase.state_dict(self), "_trainer": step, "d2_syncbn": ours}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        ours, step = state_dict.get("d2_syncbn"), saved_step_state(state_dict)
        if ours is not None:
            check_version(ours, _STATE_VERSION, "the trainer")
        TrainerBase.load_state_dict(self, state_dict)
        self._trainer.iter = self.iter
        lacking = []
        if "optimizer" in step:
            self._trainer.load_state_dict(step)
        else:
            lacking.append("the optimizer state (momentum starts again from zero)")
        if isinstance(self.scheduler, LRMultiplier):  # the schedule, or MAX_ITER, may have changed
            self.scheduler.last_epoch = min(self.iter + 1, self.max_iter)
            for group, rate in zip(self._trainer.optimizer.param_groups, self.scheduler.get_lr()):
                group["lr"] = rate
        loader = self._trainer.data_loader
        if ours is not None:
            self._load_own_state(ours)
        else:
            lacking.append("the random state")
        if ours is not None and "data_loader" in ours and hasattr(loader, "load_state_dict"):
            loader.load_state_dict(ours["data_loader"])
        else:
            lacking.append("the place in the data stream")
            if isinstance(loader, TrainLoader):
                loader.seek(self.iter + 1)
        if lacking:
            logger.warning(f"The resume is not exact: the checkpoint lacks {', '.join(lacking)}.")

    def _load_own_state(self, ours: Mapping[str, Any]) -> None:
        if ours["seed"] != self.seed:
            logger.info(f"Continuing with the saved run's seed, {ours['seed']}.")
        if ours["world_size"] != get_world_size():
            logger.info(f"The run was saved on {ours['world_size']} ranks. Its data continues.")
        self.seed, self._pending = ours["seed"], ours["pending"]
        normalizers = ours["loss_normalizers"] or [None]
        if (normalizer := normalizers[get_rank() % len(normalizers)]) is not None:
            unwrap(self._trainer.model).loss_normalizer = normalizer
