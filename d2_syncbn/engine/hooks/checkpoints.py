"""The hooks that keep a run's checkpoints and its metrics."""

import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from detectron2.engine import HookBase, hooks
from detectron2.utils.events import EventWriter

from ...compat import get_logger
from ...core.comm.collectives import on_rank_0
from ...core.errors import InputError, some
from .schedule import evaluation_is_due, is_due

logger = get_logger(__name__)

BEST = "model_best"


def is_loss(metric: str) -> bool:
    """Whether lower is better. A class's name, as in bbox/AP-floss, does not count."""
    name = re.sub(r"\b(AP|IoU|BoundaryIoU|ACC)\w*-.*", "", metric)
    return "loss" in name.rpartition("/")[2]


class SaveCheckpoints(hooks.PeriodicCheckpointer):
    """Writes detectron2's periodic and final checkpoints. It runs on every rank."""

    def after_step(self) -> None:
        trainer, now = self.trainer, self.trainer.iter
        trainer._saver.note_scored_buffers()
        if is_due(now, self.period):
            trainer._saver.save(f"{self.file_prefix}_{now:07d}", self, replaces=self._expired())
        if now + 1 == trainer.max_iter:
            trainer._saver.save(f"{self.file_prefix}_final", self)

    def _expired(self) -> list[str]:
        """Found in the folder, so that files from before a resume are deleted too."""
        checkpointer = self.checkpointer
        if not (self.max_to_keep and checkpointer.save_dir and checkpointer.save_to_disk):
            return []
        pattern = re.compile(rf"({re.escape(self.file_prefix)}_(\d+))\.pth")
        matches = map(pattern.fullmatch, self.path_manager.ls(checkpointer.save_dir))
        found = sorted(((int(match[2]), match[1]) for match in matches if match), reverse=True)
        older = [name for number, name in found if number < self.trainer.iter]
        return older[self.max_to_keep - 1 :]


class KeepBest(HookBase):
    """Saves model_best.pth after each evaluation that improves the metric.

    It stops the run after TEST.PATIENCE evaluations that do not. Unlike detectron2's
    ``BestCheckpointer``, it remembers its best across a resume.
    """

    def __init__(self, test_data: str) -> None:
        self._state: dict[str, Any] = {}
        self._test_data = test_data  # a digest; scores on other data are not comparable

    @property
    def _metric(self) -> str:
        return self.trainer.settings.best_metric

    def _is_better(self, value: float) -> bool:
        if is_loss(self._metric):
            return value < self._state.get("value", math.inf)
        return value > self._state.get("value", -math.inf)

    def before_train(self) -> None:
        """Read the best score from model_best.pth, which can be newer than the last checkpoint."""
        saved = on_rank_0(self._state_in_file) if self.trainer.start_iter else {}
        if saved and self._is_better(saved["value"]):
            self._state = saved

    def _state_in_file(self) -> dict[str, Any]:
        checkpointer = self.trainer.checkpointer
        with suppress(Exception):  # there is none, or another hook wrote it
            path = checkpointer.path_manager.get_local_path(checkpointer.path_of(BEST))
            saved = torch.load(path, "cpu", mmap=True, weights_only=True)["trainer"]
            state = saved["hooks"][type(self).__qualname__]
            if state.get("test_data", self._test_data) != self._test_data:
                kept = checkpointer.path_of(f"{BEST}_{saved['iteration']:07d}")
                os.replace(path, kept)
                logger.warning(f"{BEST}.pth was scored on other test data, so it is now {kept}.")
            elif saved["iteration"] < self.trainer.start_iter and state["metric"] == self._metric:
                return state
        return {}

    def after_step(self) -> None:
        trainer, patience = self.trainer, self.trainer.settings.patience
        if not evaluation_is_due(trainer.iter, trainer.settings.eval_period, trainer.max_iter):
            return
        self._state |= {"misses": self._state.get("misses", 0) + 1}
        self._compare(trainer.iter)
        if 0 < patience <= self._state["misses"]:
            logger.info(
                f"Stopping early: {self._metric} has not improved in {self._state['misses']} "
                f"evaluations. To go on, raise {trainer.recipe.key('patience')} and --resume."
            )
            trainer._saver.stop_early("patience")

    def after_train(self) -> None:
        if self.trainer._scores_at_end:
            self._compare(self.trainer.max_iter - 1)

    def _compare(self, iteration: int) -> None:
        if self._is_better(value := on_rank_0(self._latest)):
            self._state = {"value": value, "iteration": iteration, "misses": 0}
            self.trainer._saver.save(BEST, self, resume_from=False)
            logger.info(f"{self._metric} is {value:.4g}, the best so far.")

    def _latest(self) -> float:
        latest = self.trainer.storage.latest()
        if self._metric not in latest:
            known = [key for key in latest if re.search("AP|IoU|PQ|^val/", key) and "-" not in key]
            raise InputError(
                f"{self.trainer.recipe.key('best_metric')} is {self._metric!r}, which the "
                f"evaluation did not give. Use one of {some(known, 12) or 'its metrics'}, and "
                "continue with --resume."
            )
        return float(latest[self._metric][0])

    def state_dict(self) -> dict[str, Any]:
        state = {**self._state, "metric": self._metric, "test_data": self._test_data}
        return dict(sorted(state.items()))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        is_same = state_dict.get("test_data", self._test_data) == self._test_data
        self._state = dict(state_dict) if is_same and state_dict["metric"] == self._metric else {}


class WriteMetrics(hooks.PeriodicWriter):
    """Opens its writers when training starts, so that a refused run leaves no file behind."""

    def __init__(self, build_writers: Callable[[], list[EventWriter]], period: int) -> None:
        self._writers: list[EventWriter]
        super().__init__([], period)
        self._build_writers = build_writers

    def before_train(self) -> None:
        self._writers += self._build_writers()
