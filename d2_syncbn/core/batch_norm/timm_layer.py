"""What timm's fused layers convert to. Only a model that has such layers imports this."""

from timm.layers import BatchNormAct2d

from .layer import SyncBatchNormAct


class TimmSyncBatchNormAct(SyncBatchNormAct, BatchNormAct2d):
    """timm's ``freeze`` and its converter keep the activation only of their own class."""
