"""TEST.BEST_METRIC and TEST.PATIENCE: keeping the best model, and stopping when none comes."""

import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase

from ...compat import get_logger
from ...core.comm.collectives import on_rank_0
from ...core.errors import InputError, format_list
from ...recipe import Recipe
from ..saving.search import peek_trainer_state
from .schedule import evaluation_is_due

logger = get_logger(__name__)

BEST = "model_best"


def saved_best(path: str | Path) -> dict[str, Any]:
    """`KeepBest`'s state in a checkpoint. It is empty if another hook wrote the file."""
    state = peek_trainer_state(path)
    return {} if state is None else state["hooks"].get(KeepBest.__qualname__, {})


class KeepBest(HookBase):
    """Saves model_best.pth after each evaluation that improves the metric.

    It stops the run after TEST.PATIENCE evaluations that do not. Unlike detectron2's
    ``BestCheckpointer``, it remembers its best across a resume.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._metric = recipe.settings.best_metric
        self._mode = recipe.settings.mode_of_best()
        self.run_state: dict[str, Any] = {}

    @property
    def _terms(self) -> dict[str, Any]:
        """Scores are comparable only if all of these are the same."""
        data = self.trainer.run_state.setup.data
        digests = [digest for what, digest in data.items() if "test" in what]
        return {"metric": self._metric, "mode": self._mode, "test_data": " ".join(digests)}

    def _is_comparable(self, state: Mapping[str, Any]) -> bool:
        return all(state.get(name, now) == now for name, now in self._terms.items())

    def _is_better(self, value: float) -> bool:
        if self._mode == "min":
            return value < self.run_state.get("value", math.inf)
        return value > self.run_state.get("value", -math.inf)

    def before_train(self) -> None:
        """Read the best score from model_best.pth, which can be newer than the last checkpoint."""
        saved = on_rank_0(self._adopt_file) if self.trainer.start_iter else {}
        if saved and self._is_better(saved["value"]):
            self.run_state = saved

    def _adopt_file(self) -> dict[str, Any]:
        """A file whose score is not comparable is renamed, so that it is not overwritten."""
        checkpointer = self.trainer.checkpointer
        if not checkpointer.exists(BEST):
            return {}
        path = checkpointer.path_manager.get_local_path(checkpointer.path_of(BEST))
        saved = saved_best(path)
        if "value" in saved and self._is_comparable(saved):
            return saved if saved["iteration"] < self.trainer.start_iter else {}
        name = f"{BEST}_{saved.get('iteration', self.trainer.start_iter - 1):07d}"
        while checkpointer.exists(name):
            name += "_"
        with suppress(FileNotFoundError):
            os.replace(path, checkpointer.path_of(name))
            logger.warning(
                f"{BEST}.pth was chosen by another metric or data. It is now {name}.pth."
            )
        return {}

    def after_step(self) -> None:
        trainer = self.trainer
        settings = self._recipe.settings
        if not evaluation_is_due(trainer.iter, settings.eval_period, trainer.max_iter):
            return
        # A young model finds nothing, and scores NaN or 0. It has not begun to use up patience.
        best = self.run_state.get("value")
        has_begun = best is not None and (best != 0 or self._mode == "min")
        self.run_state.setdefault("misses", 0)
        if has_begun:
            self.run_state["misses"] += 1  # `_compare` resets it if this score is the best
        self._compare(trainer.iter)
        if 0 < settings.patience <= self.run_state["misses"]:
            logger.info(
                f"Stopping early: {self._metric} has not improved in {self.run_state['misses']} "
                f"evaluations. To go on, raise {self._recipe.key('patience')} and --resume."
            )
            trainer.checkpoint_scheduler.stop_early("patience")

    def after_train(self) -> None:
        if self.trainer.evaluates_at_end:
            self._compare(self.trainer.max_iter - 1)

    def _compare(self, iteration: int) -> None:
        value = on_rank_0(self._latest)
        if self._is_better(value):
            self.run_state = {"value": value, "iteration": iteration, "misses": 0}
            self.trainer.checkpoint_scheduler.save(BEST, resume_from=False)
            logger.info(f"{self._metric} is {value:.4g}, the best so far.")

    def _latest(self) -> float:
        latest = self.trainer.storage.latest()
        if self._metric not in latest:
            known = [key for key in latest if re.search("AP|IoU|PQ|^val/", key) and "-" not in key]
            raise InputError(
                f"{self._recipe.key('best_metric')} is {self._metric!r}, which the evaluation did "
                f"not give. Use one of {format_list(known, 12) or 'its metrics'}, and continue "
                "with --resume."
            )
        return float(latest[self._metric][0])

    def state_dict(self) -> dict[str, Any]:
        return dict(sorted((self.run_state | self._terms).items()))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.run_state = dict(state_dict) if self._is_comparable(state_dict) else {}
