"""Running only as much of a detector as PreciseBN needs to reach all its BN layers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from detectron2 import modeling
from detectron2.layers import DeformConv, ModulatedDeformConv
from detectron2.modeling.roi_heads import Res5ROIHeads
from torch import Tensor, nn

from ..core.batch_norm.kinds import is_sharded, live_bn_layers, unwrap
from ..core.origin import module_of, own_type
from ..core.precise_bn.estimator import Forward
from .roi_heads import may_pool_lazily

# Each of these runs its backbone once, on ``preprocess_image(batch).tensor``. Types are compared
# exactly, since a subclass may do otherwise.
_KNOWN_ARCHITECTURES = (modeling.GeneralizedRCNN, modeling.PanopticFPN, modeling.RetinaNet)


def choose_forward(model: nn.Module) -> Forward | None:
    """A ``forward`` for `update_bn_stats`, chosen from the model's structure alone.

    It stops after the ResNet or the backbone if no BN layer comes later.
    """
    detector: Any = unwrap(model)
    if own_type(detector) not in _KNOWN_ARCHITECTURES:
        return None
    layers = set(live_bn_layers(detector).values())
    backbone = detector.backbone
    trunk = backbone.bottom_up if type(backbone) is modeling.FPN else backbone
    last = next((part for part in (trunk, backbone) if layers <= set(part.modules())), None)
    if is_sharded(model):
        last = None  # FSDP gathers its parameters only in the model's own forward

    def forward(_: nn.Module, batch: Any) -> None:
        with fast_cpu_kernels(detector, trunk, stops_early=last is not None):
            if last is None:
                detector(batch)
            else:
                last(detector.preprocess_image(batch).tensor)

    return forward


@contextmanager
def fast_cpu_kernels(detector: Any, trunk: nn.Module, *, stops_early: bool) -> Iterator[None]:
    """Run ``trunk`` and a C4 head in channels_last. Only the rounding changes.

    Args:
        stops_early: the forward ends with the backbone, so no RPN will read its features.
    """
    with ExitStack() as stack:
        if detector.device.type == "cpu" and type(trunk) is modeling.ResNet and _is_plain(trunk):
            stack.enter_context(trunk.register_forward_pre_hook(_input_to_channels_last))
            if trunk is detector.backbone and not stops_early:
                stack.enter_context(trunk.register_forward_hook(_features_to_contiguous))
            heads: Any = getattr(detector, "roi_heads", None)
            is_c4 = isinstance(heads, Res5ROIHeads) and _is_plain(heads)
            if is_c4 and not may_pool_lazily(heads, detector.device):
                # Not at res5's entrance, where the caller would keep the other layout alive.
                stack.enter_context(heads.pooler.register_forward_hook(_output_to_channels_last))
        yield


def _is_plain(part: nn.Module) -> bool:
    """Whether all its modules take any layout, which custom and deformable ones may not."""
    return all(
        module_of(own_type(m)).startswith(("torch.", "detectron2.", "d2_syncbn."))
        and not isinstance(m, DeformConv | ModulatedDeformConv)
        for m in part.modules()
    )


def _input_to_channels_last(module: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0].contiguous(memory_format=torch.channels_last)


def _output_to_channels_last(module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output.contiguous(memory_format=torch.channels_last)


def _features_to_contiguous(
    module: nn.Module, args: Any, features: dict[str, Tensor]
) -> dict[str, Tensor]:
    """ROIAlign needs this anyway, and the RPN would copy its large weights to the other layout."""
    return {name: feature.contiguous() for name, feature in features.items()}
