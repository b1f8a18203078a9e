"""Building a model with the layers and parts that our config keys ask for."""

from collections.abc import Callable

from detectron2 import modeling
from detectron2.config import CfgNode
from torch import nn
from torch.distributed import ProcessGroup

from ..compat import get_logger
from ..config import editable_copy
from ..core.batch_norm.convert import convert_layers
from ..core.batch_norm.kinds import is_synced, live_bn_layers
from ..core.batch_norm.layer import SyncBatchNorm
from .roi_heads import Res5ROIHeadsExtraNorm
from .sync_groups import build_sync_group

logger = get_logger(__name__)


def register_parts() -> None:
    """Register our ROI heads, if their name is free.

    This is not done on import, since users' scripts often register a class of that name.
    """
    if Res5ROIHeadsExtraNorm.__name__ not in modeling.ROI_HEADS_REGISTRY:
        modeling.ROI_HEADS_REGISTRY.register(Res5ROIHeadsExtraNorm)


def has_layers_to_update(model: nn.Module) -> bool:
    """Whether PreciseBN has work to do on the model. It warns if not."""
    layers = live_bn_layers(model)
    if not layers:
        logger.warning(
            "PreciseBN is enabled, but the model has no BN layer in training mode, so it does "
            "nothing. Set the NORM keys to 'SyncBN' or 'BN', or turn PreciseBN off."
        )
    return bool(layers)


def build_model(cfg: CfgNode) -> nn.Module:
    """Build detectron2's model and apply our keys to it. Every rank must call this."""
    register_parts()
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
