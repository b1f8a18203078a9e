"""Logging whether the ranks agree on their BN layers after a PreciseBN pass."""

from detectron2.engine import HookBase
from detectron2.utils.events import EventStorage
from torch import nn

from ...compat import get_logger
from ...core.precise_bn.audit import audit_bn
from .schedule import is_due

logger = get_logger(__name__)


def log_audit(model: nn.Module, storage: EventStorage | None) -> None:
    """Log the audit, and put its figures into ``storage``. Every rank must call this."""
    audit = audit_bn(model)
    if not audit.identical or audit.differing_parameters:
        logger.warning(audit)
    elif audit.world_size > 1:
        logger.info(audit)
    if storage is None:
        return
    mean_spread, var_spread = audit.max_spread
    scalars = {
        "bn_audit/differing_layers": len(audit.spread),
        "bn_audit/differing_parameters": len(audit.differing_parameters),
        "bn_audit/mean_spread": mean_spread,
        "bn_audit/var_spread": var_spread,
    }
    storage.put_scalars(**scalars, smoothing_hint=False)


class AuditBN(HookBase):
    """Logs the audit after each pass of a PreciseBN hook that does not log it itself."""

    _is_precise_bn = True

    def __init__(self, period: int) -> None:
        self._period = period

    def after_step(self) -> None:
        if is_due(self.trainer.iter, self._period, self.trainer.max_iter):
            log_audit(self.trainer.model, self.trainer.storage)
