"""The hooks that keep a run's checkpoints and its metrics."""

import re
from collections.abc import Callable

from detectron2.engine import hooks
from detectron2.utils.events import EventWriter

from .schedule import is_due, long_pass_is_due


class SaveCheckpoints(hooks.PeriodicCheckpointer):
    """Writes detectron2's periodic and final checkpoints. It runs on every rank."""

    def after_step(self) -> None:
        trainer = self.trainer
        now = trainer.iter
        if long_pass_is_due(trainer):
            trainer.checkpoint_scheduler.record_buffers_at_save()
        if is_due(now, self.period):
            trainer.checkpoint_scheduler.save(
                f"{self.file_prefix}_{now:07d}", replaces=self._expired()
            )
        if now + 1 == trainer.max_iter:
            trainer.checkpoint_scheduler.save(f"{self.file_prefix}_final")

    def _expired(self) -> list[str]:
        """The checkpoints to delete. They are looked up, so those from before a resume count."""
        checkpointer = self.checkpointer
        if not (self.max_to_keep and checkpointer.save_dir and checkpointer.save_to_disk):
            return []
        older = []
        for file in self.path_manager.ls(checkpointer.save_dir):
            match = re.fullmatch(rf"{re.escape(self.file_prefix)}_(\d+)\.pth", file)
            if match and int(match[1]) < self.trainer.iter:
                older.append((int(match[1]), file.removesuffix(".pth")))
        newest_first = [name for _, name in sorted(older, reverse=True)]
        return newest_first[self.max_to_keep - 1 :]  # the one that is being written is kept too


class WriteMetrics(hooks.PeriodicWriter):
    """Opens its writers when training starts, so that a refused run leaves no file behind."""

    def __init__(self, build_writers: Callable[[], list[EventWriter]], period: int) -> None:
        self._writers: list[EventWriter]
        super().__init__([], period)
        self._build_writers = build_writers

    def before_train(self) -> None:
        self._writers += self._build_writers()
