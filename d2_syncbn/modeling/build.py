"""Building a model with the layers and parts that our config keys ask for."""

from collections.abc import Callable

from detectron2 import modeling
from detectron2.config import CfgNode
from torch import nn
from torch.distributed import ProcessGroup

from ..compat import get_logger
from ..config import editable_copy
from ..core.batch_norm.convert import convert_layers
from ..core.batch_norm.kinds import is_synced
from ..core.batch_norm.layer import SyncBatchNorm
from ..sync_groups import build_sync_group
from .roi_heads import register_roi_heads

logger = get_logger(__name__)


def build_model(cfg: CfgNode) -> nn.Module:
    """Build detectron2's model and apply our keys to it. Every rank must call this."""
    register_roi_heads()
    cfg = editable_copy(cfg)
    if not cfg.MODEL.SYNC_BN.ENABLED and cfg.MODEL.SYNC_BN.GROUP != "World":
        logger.warning("MODEL.SYNC_BN.GROUP is ignored, because MODEL.SYNC_BN.ENABLED is False.")
    return apply_sync_bn_config(cfg, modeling.build_model(cfg))


def apply_sync_bn_config(cfg: CfgNode, model: nn.Module) -> nn.Module:
    """Apply MODEL.SYNC_BN to the synced layers that are not ours yet."""
    if cfg.MODEL.SYNC_BN.ENABLED:
        model = use_our_sync_bn(model, lambda: build_sync_group(cfg))
    return model


def _is_foreign(module: nn.Module) -> bool:
    return is_synced(module) and not isinstance(module, SyncBatchNorm)


def use_our_sync_bn(model: nn.Module, build_group: Callable[[], ProcessGroup | None]) -> nn.Module:
    has_foreign = any(map(_is_foreign, model.modules()))
    return convert_layers(model, build_group(), _is_foreign) if has_foreign else model
