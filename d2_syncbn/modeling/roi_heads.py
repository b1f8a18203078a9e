"""The ROI heads of MoCo's detection recipe."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, get_norm
from detectron2.modeling.roi_heads import ROI_HEADS_REGISTRY, Res5ROIHeads


class Res5ROIHeadsExtraNorm(Res5ROIHeads):
    """C4 heads with one more norm layer after res5, stored as ``res5.norm``.

    Args:
        norm: what ``get_norm`` takes. The other arguments are those of ``Res5ROIHeads``.
    """

    @configurable
    def __init__(self, *, norm: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        layer = get_norm(norm, self.res5[-1].out_channels)
        if layer is not None:
            self.res5.add_module("norm", layer)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return {**super().from_config(cfg, input_shape), "norm": cfg.MODEL.RESNETS.NORM}


def register_roi_heads() -> None:
    """Register our ROI heads, if their name is free.

    This is not done on import, since users' scripts often register a class of that name.
    """
    if Res5ROIHeadsExtraNorm.__name__ not in ROI_HEADS_REGISTRY:
        ROI_HEADS_REGISTRY.register(Res5ROIHeadsExtraNorm)
