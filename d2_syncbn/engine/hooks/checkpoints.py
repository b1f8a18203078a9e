"""The hooks that decide which checkpoints are kept. The trainer writes them after all hooks."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from detectron2.engine import HookBase, hooks

from ...compat import get_logger
from ...core.comm.collectives import failing_together, get_rank
from ...core.errors import InputError, some
from ..saving.checkpoint import SafeCheckpointer, SaveRequest
from .schedule import evaluation_is_due, is_due

logger = get_logger(__name__)

_BEST = "model_best"


class SaveCheckpoints(hooks.PeriodicCheckpointer):
    """Asks for detectron2's periodic and final checkpoints."""

    def after_step(self) -> None:
        now, requests = self.trainer.iter, self.checkpointer.requests
        if is_due(now, self.period, max_iter=0):
            requests.append(SaveRequest(f"{self.file_prefix}_{now:07d}", replaces=self._expired()))
        if now + 1 == self.trainer.max_iter:
            requests.append(SaveRequest(f"{self.file_prefix}_final"))

    def _expired(self) -> list[str]:
        """Found in the folder, so that files from before a resume are deleted too."""
        checkpointer = self.checkpointer
        if not (self.max_to_keep and checkpointer.save_dir and checkpointer.save_to_disk):
            return []
        pattern = re.compile(rf"({re.escape(self.file_prefix)}_(\d+))\.pth")
        matches = map(pattern.fullmatch, self.path_manager.ls(checkpointer.save_dir))
        newest = self.trainer.iter - self.max_to_keep * self.period
        return [match[1] for match in matches if match and int(match[2]) <= newest]


class KeepBest(HookBase):
    """Asks for model_best.pth after each evaluation that raises ``metric``.

    Unlike detectron2's ``BestCheckpointer``, it remembers its best across a resume.
    """

    def __init__(self, checkpointer: SafeCheckpointer, period: int, metric: str, key: str) -> None:
        self._checkpointer, self._period = checkpointer, period
        self._metric, self._key = metric, key
        self._best: dict[str, Any] = {}

    def before_train(self) -> None:
        """A run's last evaluation follows its last checkpoint, so only model_best.pth knows it."""
        checkpointer = self._checkpointer
        if self.trainer.start_iter and checkpointer.save_to_disk and checkpointer.exists(_BEST):
            with suppress(Exception):  # such as a file that another hook wrote
                path = checkpointer.path_manager.get_local_path(checkpointer.path_of(_BEST))
                saved = torch.load(path, "cpu", mmap=True, weights_only=True)["trainer"]
                if saved["iteration"] < self.trainer.start_iter:
                    self.load_state_dict(saved["hooks"][type(self).__qualname__])

    def after_step(self) -> None:
        if evaluation_is_due(self.trainer.iter, self._period, self.trainer.max_iter):
            self._compare(self.trainer.iter)

    def after_train(self) -> None:
        self._compare(self.trainer.max_iter - 1)

    def _compare(self, iteration: int) -> None:
        with failing_together():
            value = self._latest() if get_rank() == 0 else math.nan
        if value > self._best.get("value", -math.inf):
            self._best = {"metric": self._metric, "value": value, "iteration": iteration}
            self._checkpointer.requests.append(SaveRequest(_BEST, resume_from=False))
            logger.info(f"{self._metric} is {value:.2f}, the best so far.")

    def _latest(self) -> float:
        latest = self.trainer.storage.latest()
        if self._metric not in latest:
            known = [name for name in latest if re.search("AP|IoU|PQ", name) and "-" not in name]
            raise InputError(
                f"{self._key} is {self._metric!r}, which the evaluation did not give. Use one of "
                f"{some(known, 12) or 'its metrics'}, and continue with --resume."
            )
        return float(latest[self._metric][0])

    def state_dict(self) -> dict[str, Any]:
        return self._best

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._best = dict(state_dict) if state_dict["metric"] == self._metric else {}
