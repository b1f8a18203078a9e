"""The ROI heads of MoCo's detection recipe."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ROIAlign, ShapeSpec, get_norm
from detectron2.modeling.backbone.resnet import BottleneckBlock
from detectron2.modeling.poolers import ROIPooler, convert_boxes_to_pooler_format
from detectron2.modeling.roi_heads import ROI_HEADS_REGISTRY, Res5ROIHeads
from detectron2.structures import Boxes
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from ..core.batch_norm.kinds import BatchNorm, has_known_forward
from ..core.batch_norm.layer import SyncBatchNorm
from ..core.origin import has_base, own_type
from .lazy_rois import LazyROIs

_STOCK_PARTS = (ROIPooler, ROIAlign, nn.ModuleList, nn.Sequential, BottleneckBlock, Conv2d)
_ROIS_AT_ONCE = 64  # in inference, so that the next ROIs can use the same memory
# Measured: lazy pooling has a fixed cost, and convolves every pixel. These are in ROIs' savings.
_FIXED_COST = 16
_COST_OF_PIXEL = 1 / 128


class Res5ROIHeadsExtraNorm(Res5ROIHeads):
    """C4 heads with one more norm layer after res5, stored as ``res5.norm``.

    On the CPU they do less work than detectron2's for the same mathematics. They run detectron2's
    path for few ROIs, and if they have been subclassed, hooked or set up in another way.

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

    def _shared_roi_transform(self, features: list[Tensor], boxes: list[Boxes]) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript must not see the rest
            if pools_lazily(self, features[0], boxes):
                return transform_lazily(self, features[0], boxes)
        return self.res5(self.pooler(features, boxes))


def pools_lazily(head: Any, features: Tensor, boxes: list[Boxes]) -> bool:
    """Whether `transform_lazily` is the faster way for these ROIs, and may be used."""
    if torch.jit.is_tracing() or torch.compiler.is_compiling():
        return False
    if torch.is_grad_enabled():  # FSDP's backward hangs unless all ranks take the same path
        saves_work = head.batch_size_per_image >= _FIXED_COST
    else:
        pixels = len(features) * features.shape[2:].numel()
        saves_work = sum(map(len, boxes)) >= _FIXED_COST + _COST_OF_PIXEL * pixels
    return saves_work and may_pool_lazily(head, features.device)


def may_pool_lazily(head: Any, device: torch.device) -> bool:
    """Whether the head runs on the CPU without AMP, and no user's code can see the difference."""
    if device.type != "cpu" or torch.is_autocast_enabled("cpu"):
        return False
    if _built_type(head) is not Res5ROIHeadsExtraNorm:
        return False
    if not all(map(_is_stock, (*head.pooler.modules(), *head.res5.modules()))):
        return False
    first = head.res5[0]
    readers = first.conv1, first.shortcut
    are_pointwise = all(conv is not None and _is_pointwise(conv) for conv in readers)
    return are_pointwise and len(head.pooler.level_poolers) == 1


def _built_type(module: nn.Module) -> type:
    """Its class before FSDP or SOLVER.RECOMPUTE gave it a subclass."""
    return vars(own_type(module)).get("_block_class", own_type(module))


def _is_pointwise(conv: Conv2d) -> bool:
    return (conv.kernel_size, conv.padding, conv.groups) == ((1, 1), (0, 0), 1)


def _is_stock(module: nn.Module) -> bool:
    hooks = [module._forward_pre_hooks, module._forward_hooks]
    of_fsdp = 2 * has_base(module, "FSDPModule")
    hooks += [module._backward_pre_hooks, module._backward_hooks]
    if sum(map(len, hooks)) > of_fsdp or "forward" in vars(module):
        return False
    if isinstance(module, SyncBatchNorm):
        return has_known_forward(module)
    if isinstance(module, BatchNorm):  # torch's own sums are inaccurate in channels_last
        return has_known_forward(module) and not module.training
    return _built_type(module) in (*_STOCK_PARTS, FrozenBatchNorm2d)


def transform_lazily(head: Any, features: Tensor, boxes: list[Boxes]) -> Tensor:
    """``head.res5(head.pooler([features], boxes))``, by way of `LazyROIs`."""
    rois = lazy_rois_of(head, features, boxes)
    modules = list(head.res5.modules())
    is_inference = not torch.is_grad_enabled() and not any(m.training for m in modules)
    if is_inference and not any(has_base(module, "FSDPModule") for module in modules):
        x = torch.cat([head.res5(part) for part in rois.split(_ROIS_AT_ONCE)])
    else:
        x = head.res5(rois)
    return with_usual_layout(head, x)


def lazy_rois_of(head: Any, features: Tensor, boxes: list[Boxes]) -> LazyROIs:
    """What stands for ``head.pooler([features], boxes)`` as the input of res5."""
    _keep_gradient_strides(head.res5)
    [roi_align] = head.pooler.level_poolers
    return LazyROIs(features, convert_boxes_to_pooler_format(boxes), roi_align)


def with_usual_layout(head: Any, output: Tensor) -> Tensor:
    """res5's output for `LazyROIs` is in channels_last, which a user's mask head may not take."""
    return output.contiguous() if head.mask_on else output


@unserializable_hook
def _with_usual_strides(gradient: Tensor) -> Tensor:
    return gradient.flatten(1)[..., None, None]


def _keep_gradient_strides(blocks: nn.Module) -> None:
    """In channels_last, a 1x1 kernel's gradient has strides of which DDP would warn."""
    for weight in blocks.parameters() if torch.is_grad_enabled() else ():
        is_pointwise = type(weight) is nn.Parameter and weight.shape[2:] == (1, 1)
        has_hook = _with_usual_strides in (weight._backward_hooks or {}).values()
        if is_pointwise and weight.requires_grad and not has_hook:
            weight.register_hook(_with_usual_strides)


def register_roi_heads() -> None:
    """Register our ROI heads, if their name is free.

    This is not done on import, since users' scripts often register a class of that name.
    """
    if Res5ROIHeadsExtraNorm.__name__ not in ROI_HEADS_REGISTRY:
        ROI_HEADS_REGISTRY.register(Res5ROIHeadsExtraNorm)
