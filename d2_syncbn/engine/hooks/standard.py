"""The hooks that our training loop adds around PreciseBN and evaluation."""

from typing import Any

from detectron2.engine import HookBase, TrainerBase, hooks

from ...compat import get_logger
from ...core.precise_bn.audit import audit_bn
from .precise_bn import is_due

logger = get_logger(__name__)


def _evaluation_follows(trainer: TrainerBase, period: int) -> bool:
    """In this step's hooks. The last evaluation comes after training, and any resume runs it."""
    return trainer.iter + 1 != trainer.max_iter and is_due(trainer.iter, period, trainer.max_iter)


class SaveBeforeLongPass(HookBase):
    """Puts the trained weights on disk before PreciseBN or a periodic evaluation starts.

    A run resumed from that file first runs the hooks that come after this one.
    """

    def __init__(self, precise_bn_period: int | None, eval_period: int) -> None:
        self._precise_bn_period, self._eval_period = precise_bn_period, eval_period

    def after_step(self) -> None:
        now, max_iter = self.trainer.iter, self.trainer.max_iter
        period = self._precise_bn_period
        precise_bn = period is not None and is_due(now, period, max_iter)
        if precise_bn or _evaluation_follows(self.trainer, self._eval_period):
            self.trainer.save_unfinished_step()


class AuditBN(HookBase):
    """Logs how the ranks' statistics differ after each PreciseBN pass."""

    def __init__(self, period: int) -> None:
        self._period = period

    def after_step(self) -> None:
        if not is_due(self.trainer.iter, self._period, self.trainer.max_iter):
            return
        audit = audit_bn(self.trainer.model)
        (logger.info if audit.identical else logger.warning)(audit)
        names = ("differing_layers", "mean_spread", "var_spread")
        for name, value in zip(names, (len(audit.spread), *audit.max_spread)):
            self.trainer.storage.put_scalar(f"bn_audit/{name}", value, smoothing_hint=False)


class SaveCheckpoints(hooks.PeriodicCheckpointer):
    """detectron2's periodic checkpoints, with all ranks taking part."""

    def __init__(self, checkpointer: Any, eval_period: int, **options: Any) -> None:
        super().__init__(checkpointer, **options)
        self._eval_period = eval_period

    def after_step(self) -> None:
        now = self.trainer.iter
        if is_due(now, self.period, max_iter=0):
            self.recent_checkpoints.append(f"{self.file_prefix}_{now:07d}")
            pending = "evaluation" if _evaluation_follows(self.trainer, self._eval_period) else None
            self.trainer.save_checkpoint(self.recent_checkpoints[-1], pending=pending)
            if self.max_to_keep is not None and len(self.recent_checkpoints) > self.max_to_keep:
                self.trainer.remove_checkpoint(self.recent_checkpoints.pop(0))
        if now + 1 == self.trainer.max_iter:
            self.save_final()

    def save_final(self) -> None:
        self.trainer.save_checkpoint(f"{self.file_prefix}_final")
