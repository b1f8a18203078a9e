"""SOLVER.DETERMINISTIC: making a detector's GPU kernels give the same bits in every run."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.deterministic
from detectron2.layers import ROIAlign
from detectron2.modeling.roi_heads import BaseMaskRCNNHead
from detectron2.structures import BitMasks, Instances
from torch import Tensor, nn
from torchvision.ops import RoIAlign

from ..core.batch_norm.kinds import has_base
from ..core.errors import InputError, some
from .deterministic_roi_align import roi_align


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Set torch's switches for a while. Enter this before the first CUDA operator runs."""
    # The workspace's size affects which algorithm cuBLAS picks, so an inherited value is replaced.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    with ExitStack() as stack:
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True)
        for owner, name, value in (
            (torch.backends.cudnn, "deterministic", True),
            (torch.backends.cudnn, "benchmark", False),
            # Filling each new tensor costs a launch, and only helps code that reads it unwritten.
            (torch.utils.deterministic, "fill_uninitialized_memory", False),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def make_deterministic(model: nn.Module) -> None:
    """Give ``model`` a repeatable ROIAlign, in place. Its state dict does not change.

    Raises:
        InputError: a module has no repeatable CUDA form. The answer is the same on every device.
    """
    check_deterministic_model(model)
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) in (ROIAlign, RoIAlign):
                setattr(module, name, DeterministicROIAlign.like(child))
        hooks = module._forward_pre_hooks.values()
        if isinstance(module, BaseMaskRCNNHead) and _use_direct_crops not in hooks:
            module.register_forward_pre_hook(_use_direct_crops)


class DeterministicROIAlign(ROIAlign):
    """detectron2's ``ROIAlign``, with a backward that makes no atomic adds."""

    @classmethod
    def like(cls, layer: Any) -> "DeterministicROIAlign":
        new = cls(layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned)
        return new.train(layer.training)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        options = self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        return roi_align(input, rois.to(input.dtype), *options)  # the cast is detectron2's too


class _DirectBitMasks(BitMasks):
    """Bit masks that are cropped by torchvision's kernel in deterministic mode too.

    The stock crop would take torchvision's compiled version, which visits the whole image for
    every output value.
    """

    def crop_and_resize(self, boxes: Tensor, mask_size: int) -> Tensor:
        own_mask = torch.arange(len(boxes), dtype=torch.float32, device=self.device)
        rois = torch.column_stack([own_mask, boxes.to(own_mask)])
        crops = roi_align(self.tensor[:, None].float(), rois, mask_size, 1.0, 0, aligned=True)
        return crops[:, 0] >= 0.5


def _use_direct_crops(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A mask head's pre-hook. It leaves the caller's instances as they are."""
    if not head.training or len(args) < 2:
        return None
    features, images, *others = args
    return features, [_with_direct_crops(instances) for instances in images], *others


def _with_direct_crops(instances: Instances) -> Instances:
    fields = instances.get_fields()
    masks = fields.get("gt_masks")
    if type(masks) is not BitMasks:
        return instances
    return Instances(instances.image_size, **{**fields, "gt_masks": _DirectBitMasks(masks.tensor)})


_ATOMIC = "its backward makes atomic adds."
_REPLACE = f"{_ATOMIC} Replace it."
_PIXEL_LOSS = "torch's mean cross-entropy over pixels makes atomic adds."

# Classes are matched by name, since importing detectron2's projects would register their parts.
_ALWAYS = {
    ("DeformConv", "ModulatedDeformConv", "DeformConv2d"): (
        f"{_ATOMIC} Set every entry of MODEL.RESNETS.DEFORM_ON_PER_STAGE to False."
    ),
    ("RoIPool", "PSRoIPool", "PSRoIAlign"): f"{_ATOMIC} Set POOLER_TYPE to 'ROIAlignV2'.",
    ("ROIAlignRotated",): f"{_ATOMIC} Use upright boxes and POOLER_TYPE 'ROIAlignV2'.",
    ("SemSegFPNHead",): f"{_PIXEL_LOSS} Train without this head.",
    ("PointRendMaskHead", "PointRendSemSegHead"): (
        "the backward of grid_sample makes atomic adds. Use a head without PointRend."
    ),
    # From the documentation of torch.use_deterministic_algorithms.
    ("AvgPool3d", "MaxPool3d", "AdaptiveMaxPool2d"): _REPLACE,
    ("FractionalMaxPool2d", "FractionalMaxPool3d", "_ReflectionPadNd", "CTCLoss"): _REPLACE,
    ("_MaxUnpoolNd",): "its writes can collide. Replace it.",
}


def check_deterministic_model(model: nn.Module) -> None:
    found = defaultdict(list)
    for name, module in model.named_modules():
        problem = _problem_of(module)
        if problem:
            found[type(module).__name__, problem].append(name or "the model")
    if found:
        listed = " ".join(
            f"{kind} ({some(names, 3)}): {problem}" for (kind, problem), names in found.items()
        )
        raise InputError(
            f"SOLVER.DETERMINISTIC is set, but some modules have no repeatable CUDA form. {listed} "
            "Or unset SOLVER.DETERMINISTIC."
        )


def _problem_of(module: nn.Module) -> str | None:
    if isinstance(module, nn.AdaptiveAvgPool2d | nn.AdaptiveAvgPool3d):
        sizes = module.output_size
        is_global = sizes == 1 or (isinstance(sizes, tuple | list) and set(sizes) == {1})
        # torch computes global pooling as a mean.
        return None if is_global else f"{_ATOMIC} Use an output size of 1, or a fixed kernel."
    if isinstance(module, nn.Upsample) and module.mode in ("linear", "bicubic", "trilinear"):
        return f"{_ATOMIC} Use the mode 'nearest' or 'bilinear'."
    if getattr(module, "padding_mode", None) == "reflect":
        return "the backward of reflection padding makes atomic adds. Pad with zeros."
    is_deeplab = has_base(module, "DeepLabV3Head", "DeepLabV3PlusHead")
    if is_deeplab and isinstance(getattr(module, "loss", None), nn.CrossEntropyLoss):
        return f"{_PIXEL_LOSS} Set MODEL.SEM_SEG_HEAD.LOSS_TYPE to 'hard_pixel_mining'."
    return next((text for names, text in _ALWAYS.items() if has_base(module, *names)), None)
