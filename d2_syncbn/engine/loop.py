"""The training loop."""

import hashlib
from collections.abc import Iterable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from typing import Any

from detectron2.engine import HookBase, TrainerBase, hooks
from detectron2.utils.events import EventStorage

from ..compat import get_logger, period_of, registered_hooks, write_now
from ..core.batch_norm.debug import HookCheck
from ..core.comm.collectives import ActiveHook
from ..core.errors import InputError
from ..core.memory.out_of_memory import check_caught_out_of_memory
from ..recipe import Recipe
from ..recipe.settings import Settings
from .hooks.average import AverageWeights
from .hooks.best import KeepBest
from .hooks.checkpoints import SaveCheckpoints
from .hooks.schedule import checkpoint_is_due, hooks_of, is_due, long_pass_is_due, precise_bn_hooks
from .saving.checkpoint import SafeCheckpointer
from .saving.folder import METRICS, STEPS, RunFolder
from .saving.plan import ResumePlan, Schedule, plan_resume
from .saving.scheduler import CheckpointScheduler, NextIteration
from .saving.state import RunState
from .step import Step

logger = get_logger(__name__)


class Loop(TrainerBase):
    """Runs the steps and the hooks.

    It reseeds the global generators from (seed, iteration, rank) before each step and after it. So
    a checkpoint needs no generator state, and no hook can change the model's random sampling.
    """

    seed: int
    iter: int
    max_iter: int
    recipe: Recipe
    settings: Settings
    checkpointer: SafeCheckpointer
    _step: Step
    run_state: RunState
    checkpoint_scheduler: CheckpointScheduler
    _folder: RunFolder
    evaluates_at_end = True
    _has_resumed = False
    _check: HookCheck | None = None  # None unless our own loop is running

    def request_stop(self) -> None:
        """Make this iteration the run's last. A hook on any rank may call this.

        PreciseBN, the final checkpoint and the evaluation follow, and `train` returns.
        """
        if self._check is None:
            raise InputError("request_stop works only while SyncBNTrainer's own train is running.")
        self.checkpoint_scheduler.stop_early("request")

    def as_own_rank(self) -> AbstractContextManager[object]:
        """The context of a hook's work on this rank's own data, such as a PreciseBN pass."""
        return self._step.as_own_rank()

    def _iterate(self) -> None:
        """Train to the end. After an error, no hook but the writers gets ``after_train``."""
        logger.info(f"Starting training from iteration {self.start_iter}")
        state = self.run_state
        self.iter = self.start_iter
        with (
            EventStorage(self.iter) as self.storage,
            self.checkpoint_scheduler.signals.listening(),
            closing(HookCheck(self.model)) as self._check,
        ):
            try:
                plan = self._plan_start()
                self.before_train()
                self._run_pending_work(plan)
                if self._has_resumed and self.start_iter < self.max_iter:
                    self.checkpoint_scheduler.save_resume_point()
                while state.progress.iteration + 1 < self.max_iter:
                    self._iteration(state.progress.iteration + 1)
            except BaseException as error:
                if isinstance(error, Exception):
                    logger.exception("Exception during training:")  # for this rank's log file
                for writer in hooks_of(self, hooks.PeriodicWriter):
                    with suppress(Exception):  # the first error is the one to show
                        writer.after_train()
                raise
            self.iter = self.max_iter
            self._step.reseed(self.seed, "hooks", self.iter)
            state.gather()  # so that a hook can save on one rank alone
            state.update_progress(phase="ended")
            self.checkpoint_scheduler.signals.set_all_saved(True)
            self.after_train()

    def _iteration(self, number: int) -> None:
        state = self.run_state
        checkpoints = self.checkpoint_scheduler
        self.iter = number
        checkpoints.before_iteration(is_last=number + 1 == self.max_iter)
        self._step.reseed(self.seed, "step", number)
        self.before_step()
        with self._step.stepping():
            self.run_step()
        check_caught_out_of_memory()
        self._record_loss(number)
        state.update_progress(iteration=number, phase="hooks")
        state.kernels.warn_of_change()
        checkpoints.signals.set_all_saved(long_pass_is_due(self))
        self._step.reseed(self.seed, "hooks", number)
        self.after_step()
        self._end_iteration()

    def _record_loss(self, number: int) -> None:
        """Add the step to steps.jsonl, with a hash that depends on every loss so far."""
        state = self.run_state
        loss, _ = self.storage.latest().get("total_loss", (None, None))
        chained = f"{state.loss_hash} {loss!r}".encode()
        state.loss_hash = hashlib.blake2b(chained, digest_size=8).hexdigest()
        self._folder.add_step(iteration=number, total_loss=loss, hash=state.loss_hash)

    def _end_iteration(self) -> None:
        state = self.run_state
        end = state.progress.max_iter or 0
        if long_pass_is_due(self):  # its scores must be on disk before its checkpoint counts
            self._write_metrics()
        if self.max_iter <= self.iter + 1 < end:  # a hook has lowered max_iter
            self.request_stop()
        upcoming = NextIteration(long_pass_is_due(self, ahead=1), checkpoint_is_due(self, ahead=1))
        self.checkpoint_scheduler.end_iteration(upcoming, self.max_iter)
        if state.progress.stopped:
            logger.info(f"The run stops early, after {self.iter + 1} iterations.")
            self.checkpoint_scheduler.save_unfinished()
            self._run_pending_work(plan_resume(state.progress, self._schedule(end)))
        elif self.max_iter > end:  # a hook has raised max_iter
            state.update_progress(max_iter=self.max_iter)

    def _write_metrics(self) -> None:
        for hook in hooks_of(self, hooks.PeriodicWriter):
            if not is_due(self.iter, period_of(hook, 1), self.max_iter):
                write_now(hook)

    def _schedule(self, max_iter: int) -> Schedule:
        period = self.settings.eval_period
        periods = [period_of(hook, period) for hook in precise_bn_hooks(self)]
        return Schedule(max_iter, period, periods[0] if periods else None, self.settings.patience)

    def _plan_start(self) -> ResumePlan:
        """Decide what is left of a resumed run, and drop the records of what it will repeat."""
        state = self.run_state
        done = self.start_iter
        if state.progress.iteration + 1 != done:  # a script has set start_iter
            state.progress = replace(state.progress, iteration=done - 1)
        state.hooks.load_into_hooks()
        plan = plan_resume(state.progress, self._schedule(self.max_iter))
        self._end_averaging(is_training=plan.end > done)
        state.hooks.drop_unused_states()
        if plan.end < self.max_iter:
            more = "patience" if state.progress.stopped == "patience" else "number of iterations"
            logger.info(f"This run has stopped early, and goes on only if its {more} is raised.")
        else:
            state.update_progress(
                stopped="", max_iter=self.max_iter, patience=self.settings.patience
            )

        def is_repeated(row: dict[str, Any]) -> bool:
            is_final_evaluation = row["iteration"] == done and "total_loss" not in row
            if is_final_evaluation and plan.end > done:  # a run that is extended keeps it
                return False
            return row["iteration"] >= done

        self._folder.drop_rows(METRICS, is_repeated)
        self._folder.drop_rows(STEPS, lambda row: row["iteration"] >= done)
        return plan

    def _end_averaging(self, *, is_training: bool) -> None:
        """Deal with the average of a saved run, if this run keeps none."""
        saved = self.run_state.hooks.unused_states.pop(AverageWeights.__name__, None)
        if not saved:
            return
        average = AverageWeights(0.0)
        average.trainer = self
        average.load_state_dict(saved)
        if is_training:
            average.apply(False)
        else:  # what is scored must be the model in the file
            self.register_hooks([average])

    def _run_pending_work(self, plan: ResumePlan) -> None:
        state = self.run_state
        checkpoints = self.checkpoint_scheduler
        self.max_iter = plan.end
        self.evaluates_at_end = plan.evaluates_at_end
        if not plan.work:
            return
        self.iter = state.progress.iteration
        self.storage.iter = self.iter
        self._step.reseed(self.seed, "hooks", self.iter)
        checkpoints.signals.set_all_saved(True)
        state.update_progress(phase="between", work_left=())
        hooks_by_work = {
            "precise_bn": precise_bn_hooks(self),
            "checkpoint": hooks_of(self, SaveCheckpoints),
            "evaluation": hooks_of(self, hooks.EvalHook),
        }
        chosen = [hook for work in plan.work for hook in hooks_by_work.get(work, ())]
        with self.checkpointer.while_writing():
            self._call(chosen, "after_step")
            if "final checkpoint" in plan.work:
                checkpoints.save(f"{self.settings.checkpoint_prefix}_final")
        checkpoints.signals.set_all_saved(False)

    def _call(self, chosen: Iterable[HookBase], method: str) -> None:
        """Call a method of each hook. Writers go last, or they would miss what later hooks log."""
        with self._check.watching() if self._check else nullcontext():
            for hook in sorted(chosen, key=lambda hook: isinstance(hook, hooks.PeriodicWriter)):
                ActiveHook.name = type(hook).__name__
                try:
                    getattr(hook, method)()
                    check_caught_out_of_memory()
                except BaseException as error:
                    vars(error).setdefault("d2_syncbn_hook", ActiveHook.name)  # for the launcher
                    raise
                finally:
                    ActiveHook.name = ""

    def before_train(self) -> None:
        if self._check is None:
            self._check_own_loop()
        self._call(registered_hooks(self), "before_train")

    def _check_own_loop(self) -> None:
        name = type(self).__name__
        if hooks_of(self, SaveCheckpoints, KeepBest):
            raise InputError(
                f"{name} has a training loop of its own, which would not complete our checkpoints. "
                "Move that loop's work into hooks, or give it detectron2's PeriodicCheckpointer."
            )

    def before_step(self) -> None:
        self.storage.iter = self.iter
        self._call(registered_hooks(self), "before_step")

    def run_step(self) -> None:
        self._trainer.iter = self.iter
        self._trainer.run_step()

    def after_step(self) -> None:
        self._call(registered_hooks(self), "after_step")

    def after_train(self) -> None:
        self.storage.iter = self.iter
        scored = [] if self.evaluates_at_end else hooks_of(self, hooks.EvalHook)
        repeats = [hook for hook in scored if is_due(self.iter - 1, period_of(hook))]
        self._call([hook for hook in registered_hooks(self) if hook not in repeats], "after_train")
