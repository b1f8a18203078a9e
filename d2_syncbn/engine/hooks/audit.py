"""Logging whether the ranks agree on their BN statistics."""

from detectron2.engine import HookBase
from detectron2.utils.events import EventStorage
from torch import nn

from ...compat import get_logger
from ...core.precise_bn.audit import audit_bn
from .schedule import is_due

logger = get_logger(__name__)


def log_audit(model: nn.Module, storage: EventStorage | None) -> None:
    """Every rank must call this."""
    audit = audit_bn(model)
    (logger.info if audit.identical else logger.warning)(audit)
    names = ("differing_layers", "mean_spread", "var_spread")
    for name, value in zip(names, (len(audit.spread), *audit.max_spread)):
        if storage is not None:
            storage.put_scalar(f"bn_audit/{name}", value, smoothing_hint=False)


class AuditBN(HookBase):
    """Logs the audit after each pass of a PreciseBN hook that does not log it itself."""

    def __init__(self, period: int) -> None:
        self._period = period

    def after_step(self) -> None:
        if is_due(self.trainer.iter, self._period, self.trainer.max_iter):
            log_audit(self.trainer.model, self.trainer.storage)
